"""Keeps up to date the weights that an engine derives after loading, such as MLA's absorbed matrices.

The engine lists its own steps after loading. A dry run of each shows what it reads and writes, and those that matter
are repeated after every commit. Their results stay at the addresses they had, which CUDA graphs have recorded.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pitstop.refit.errors import RefitError, TornError, listing
from pitstop.refit.layout.shards import identity, storage_of
from pitstop.refit.model.trace import written_by

aten = torch.ops.aten
# These take no values from their first argument.
_OVERWRITING = (aten.copy_, aten.fill_, aten.zero_)
_SHAPED_LIKE = (
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
)


class Step(NamedTuple):
    """Describes one thing that an engine does after loading."""

    name: str
    layer: nn.Module  # holds the results, itself or in its submodules
    run: Callable[[], object]
    opaque: bool = False  # it may use kernels that a dry run cannot see, so it is repeated whatever that shows


class DerivedWeights:
    """Repeats an engine's steps after loading. Create it while the model has its memory; that changes no weight.

    Attributes:
        names: The tensors that the steps write. A publisher need not have them.
        idle: The opaque steps that did nothing in their dry run.
        rewrites: Whether a step changes weights that a commit writes. It must then follow a write of all of them, once.
    """

    def __init__(self, model: nn.Module, steps: Iterable[Step]) -> None:
        names, parameters = _names_by_storage(model), dict(model.named_parameters(remove_duplicate=False))
        self._repeated: list[tuple[Step, _TensorSlots, _DryRun]] = []
        self.idle: list[str] = []
        for step in steps:
            slots = _TensorSlots(step.layer)
            seen = _dry_run(step, slots, names)
            # Constants must be written again too if they are parameters, which an engine loses with its memory.
            if step.opaque or seen.reads or seen.writes & parameters.keys():
                self._repeated.append((step, slots, seen))
            if step.opaque and not (seen.reads or seen.writes):
                self.idle.append(step.name)
        self.names = frozenset().union(*(seen.writes for _, _, seen in self._repeated))
        self.rewrites = False

    def follow(self, filled: Set[str]) -> None:
        """Notes the tensors that each commit fills, and refuses a step that would be given its own output."""
        for step, _, seen in self._repeated:
            if circular := sorted((seen.reads & seen.writes) - filled):
                raise RefitError(
                    f"the engine's step after loading {step.name} changes {listing(circular)} in place, and the "
                    "publisher has no such tensor to start from, so a refit cannot repeat it"
                )
        self.rewrites = bool(self.names & filled)

    def refresh(self) -> None:
        """Derives the weights again, and returns when the device has finished. Call it once after each write."""
        with torch.no_grad():
            for step, slots, _ in self._repeated:
                try:
                    with slots.kept_in_place(lambda old, new: old.copy_(_apart_from(old, new))):
                        step.run()
                except Exception as error:
                    raise TornError(f"the engine's step after loading {step.name} failed: {error}") from error
        if self._repeated and torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()


class _TensorSlots:
    """Lists the places in which a layer keeps tensors: parameters, buffers, and attributes of it and of its helpers."""

    def __init__(self, layer: nn.Module) -> None:
        self.tables = [table for module in layer.modules() for _, table in _tables(module)]
        self._slots = [(table, key) for table in self.tables for key, value in table.items() if _tensors_in(value)]

    @contextmanager
    def kept_in_place(self, move: Callable[[torch.Tensor, torch.Tensor], object]) -> Iterator[None]:
        """Puts back each tensor that the block replaces, and calls `move` with it and with its replacement."""
        values = [table.get(key) for table, key in self._slots]
        before = [[(tensor, tensor.data) for tensor in _tensors_in(value)] for value in values]
        moves, misfits = [], []
        try:
            yield
        finally:
            for (table, key), value, held in zip(self._slots, values, before, strict=True):
                if not held:
                    continue
                results = [tensor.data for tensor in _tensors_in(table.get(key))]
                if list(map(_form, results)) != [_form(old) for _, old in held]:
                    misfits.append(key)
                else:
                    moves += [(old, new) for (_, old), new in zip(held, results, strict=True) if not _same(old, new)]
                table[key] = value
            for tensor, old in (pair for held in before for pair in held):  # last, as two slots may share a tensor
                if not _same(tensor, old):
                    tensor.data = old
        if misfits:
            raise RefitError(f"it gives {listing(misfits)} another shape or type")
        for old, new in moves:
            move(old, new)


class _DryRun(TorchDispatchMode):
    """Notes which of the model's tensors a step reads and writes, and leaves out the writes."""

    def __init__(self, names: Mapping[int, set[str]]) -> None:
        super().__init__()
        self._names = names
        self.reads: set[str] = set()  # those whose values from before the step it uses
        self.writes: set[str] = set()

    def note_write(self, target: torch.Tensor, source: torch.Tensor) -> None:
        self._read([source])
        self.writes |= self._named([target])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.copy_.default and _same(args[0], args[1]):
            return args[0]
        if func is aten._has_compatible_shallow_copy_type.default:  # which assigning to `.data` asks
            return func(*args)
        values = args[1:] if func.overloadpacket in (*_OVERWRITING, *_SHAPED_LIKE) else args
        inputs = _tensors_in([values, [value for key, value in kwargs.items() if key != "out"]])
        written = written_by(func, args, kwargs)
        if names := self._named(written):
            self._read(inputs)
            self.writes |= names
            return written[0] if len(written) == 1 else tuple(written)
        result = func(*args, **kwargs)
        # In inference mode, `to` and `reshape` arrive whole, and only their results tell whether they copied.
        if not (func.is_view and self._named(_tensors_in(result))):
            self._read(inputs)
        return result

    def _read(self, tensors: Iterable[torch.Tensor]) -> None:
        self.reads |= self._named(tensors) - self.writes

    def _named(self, tensors: Iterable[torch.Tensor]) -> set[str]:
        return set().union(*(self._names.get(storage_of(tensor), ()) for tensor in tensors))


def _dry_run(step: Step, slots: _TensorSlots, names: Mapping[int, set[str]]) -> _DryRun:
    seen, originals = _DryRun(names), [dict(table) for table in slots.tables]
    try:
        with torch.no_grad(), slots.kept_in_place(seen.note_write), seen:
            step.run()
    except Exception as error:
        raise RefitError(f"a refit cannot repeat the engine's step after loading {step.name}: {error}") from error
    finally:  # it may have set flags too
        for table, original in zip(slots.tables, originals, strict=True):
            for key in table.keys() - original.keys():
                del table[key]
            table.update(original)
    return seen


def _names_by_storage(model: nn.Module) -> dict[int, set[str]]:
    """Names each storage after the parameters and buffers that lie in it or, if none does, after its attributes."""
    registered: dict[int, set[str]] = defaultdict(set)
    others: dict[int, set[str]] = defaultdict(set)
    for path, module in model.named_modules(remove_duplicate=False):
        for helper, table in _tables(module):
            names = registered if table is module._parameters or table is module._buffers else others
            for key, value in table.items():
                for tensor in _tensors_in(value):
                    names[storage_of(tensor)].add(".".join(filter(None, (path, helper, key))))
    return {**others, **registered}


def _tables(module: nn.Module) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields a module's tables of attributes, and by name those of the plain objects that it holds."""
    yield from (("", table) for table in (module._parameters, module._buffers, vars(module)))
    for name, helper in vars(module).items():
        table = getattr(helper, "__dict__", None)
        if type(table) is dict and not isinstance(helper, torch.Tensor | ModuleType):
            yield name, table


def _tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return (
        [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)] if type(value) in (tuple, list) else []
    )


def _form(tensor: torch.Tensor) -> tuple[torch.Size, torch.dtype]:
    return tensor.shape, tensor.dtype


def _same(a: torch.Tensor, b: torch.Tensor) -> bool:
    return identity(a) == identity(b)


def _apart_from(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    return source.clone() if storage_of(source) == storage_of(target) else source
