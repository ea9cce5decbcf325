"""Learns an engine's weight layout by running its own loader on placeholders and recording what it would write.

Fused projections, parallel slices and padding all show up as copies from a box to a view, with no code for any model.
Placeholders hold no data, so a recorded copy cannot depend on values: replaying it does what the loader does.
A tensor to which anything else happens goes whole through the loader at every commit.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.shards import Shard, identity, locate, runs, storage_of
from pitstop.refit.model.inventory import Addresses
from pitstop.refit.model.load_plan import Catalog, LoadPlan

Loader = Callable[[Iterable[tuple[str, torch.Tensor]]], object]
aten = torch.ops.aten
log = logging.getLogger("pitstop.refit")


class TracedDestination:
    """Plans the load of a module by tracing its own loader, such as an engine's `load_weights`."""

    def __init__(self, module: nn.Module, loader: Loader, derived: Set[str] = frozenset()) -> None:
        self._module, self._derived = module, derived
        self._loader = loader
        self.addresses = Addresses(module)

    def tensors(self) -> Iterable[torch.Tensor]:
        return [*self._module.parameters(), *self._module.buffers()]

    def load(self, tensors: Iterable[tuple[str, torch.Tensor]]) -> None:
        with torch.no_grad():
            self._loader(tensors)

    def plan_load(self, catalog: Catalog) -> LoadPlan:
        recorder = _trace(self._module, self._loader, catalog)
        load_plan = LoadPlan()
        native = recorder.native_names()
        load_plan.native = [name for name in catalog.shapes if name in native]
        for writes in recorder.writes.values():
            load_plan.copies += [write.copy for write in writes if write.copy and write.copy.name not in native]
            load_plan.fills += [
                (write.view, write.fill) for write in writes if write.fill is not None and write.replayed
            ]
            overwritten = (write for write in writes if write.fill is None and write.replayed)
            load_plan.loaded += [(name, write.view) for write in overwritten for name in sorted(write.names & native)]
        tensors = (*self._module.named_parameters(remove_duplicate=False), *self._module.named_buffers())
        load_plan.filled = {name for name, tensor in tensors if recorder.writes[storage_of(tensor)]}
        _check_coverage(self._module, recorder.writes, self._derived - load_plan.filled)
        if load_plan.native:
            log.warning("these go whole through the engine's loader, which is slower: %s", listing(load_plan.native))
        return load_plan


def traced_copies(module: nn.Module, loader: Loader, catalog: Catalog) -> list[Shard]:
    """Returns the views into which a loader would copy boxes of these tensors, which need not be all the model's.

    It raises if the loader would do more than copy.
    """
    recorder = _trace(module, loader, catalog)
    if native := recorder.native_names():
        raise RefitError(f"the engine's loader pads or changes {listing(sorted(native))}")
    return [write.copy for writes in recorder.writes.values() for write in writes if write.copy]


def _trace(module: nn.Module, loader: Loader, catalog: Catalog) -> "_Recorder":
    recorder = _Recorder(module, catalog)
    try:
        with recorder.undoing_assignments(), torch.no_grad(), recorder:
            loader(recorder.placeholders())
    except Exception as error:
        name = recorder.current
        at = f" at {name} {list(catalog.shapes[name])}" if name else ""
        raise RefitError(f"the engine's loader failed{at}: {type(error).__name__}: {error}") from error
    return recorder


@dataclass
class _Write:
    """Records one write that the loader would make to the module."""

    view: torch.Tensor
    names: frozenset[str]  # the tensors that the loader was handling
    copy: Shard | None = None  # set for a plain copy of a box
    fill: float | None = None  # set for a constant
    replayed: bool = True


class _Recorder(TorchDispatchMode):
    """Follows placeholders through the loader, and records writes to the module's tensors instead of making them."""

    def __init__(self, module: nn.Module, catalog: Catalog) -> None:
        super().__init__()
        self._module, self._catalog = module, catalog
        self.current: str | None = None
        self.writes: dict[int, list[_Write]] = {storage_of(t): [] for t in (*module.parameters(), *module.buffers())}
        self._placeholders: dict[int, str] = {}
        self._derived: dict[int, frozenset[str]] = {}  # storages computed from placeholders
        self._clones: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # a clone, and the placeholder's view it copies
        self._alive: dict[int, torch.UntypedStorage] = {}  # a freed storage's id could be given to another
        self._computed_on: set[str] = set()
        self._used_late: set[str] = set()
        self._entangled: set[int] = set()  # the module's storages that were read, or changed by more than a copy

    def placeholders(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, shape in self._catalog.shapes.items():
            self.current = name
            placeholder = torch.empty(shape, dtype=self._catalog.dtypes[name], device="meta")
            self._placeholders[storage_of(placeholder)] = name
            self._alive[storage_of(placeholder)] = placeholder.untyped_storage()
            yield name, placeholder
        self.current = None

    @contextmanager
    def undoing_assignments(self) -> Iterator[None]:
        """Undoes a loader's assignments of placeholders to the module. It makes them again with real tensors."""
        tables: list[dict[str, Any]] = [
            table for m in self._module.modules() for table in (vars(m), m._parameters, m._buffers)
        ]
        originals = [dict(table) for table in tables]
        try:
            yield
        finally:
            for table, original in zip(tables, originals, strict=True):
                for key, value in list(table.items()):
                    if isinstance(value, torch.Tensor) and (names := self._names(value)):
                        self._computed_on |= names
                        self._used_late |= names
                        table[key] = original.get(key)

    def native_names(self) -> set[str]:
        """Names the tensors that a replay would get wrong, and marks the writes that only the loader may make."""
        native = set(self._computed_on)
        for storage, writes in self.writes.items():
            if storage in self._entangled or _fills_overlap_data(writes):
                for write in writes:
                    write.replayed = False
                    native |= write.names
        # A loader that holds tensors back may need them all to finish any.
        return native | self._used_late if native else native

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        names = frozenset().union(*map(self._names, tensors))
        own = {storage_of(tensor) for tensor in tensors} & self.writes.keys()
        self._used_late |= names - {self.current}
        if not (names or own):
            return func(*args, **kwargs)
        with self:  # in inference mode, operators such as `to` and `reshape` arrive whole and may or may not copy
            if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        if func.is_view:
            return func(*args, **kwargs)
        handling = names or frozenset([self.current] if self.current else [])

        if func is aten.clone.default and storage_of(args[0]) in self._placeholders:  # as `contiguous` makes
            clone = self._pretend(func, args, kwargs, handling)
            self._clones[storage_of(clone)] = clone.detach(), args[0]
            return clone
        if (
            own
            and own == {storage_of(tensors[0])}
            and func in (aten.copy_.default, aten.fill_.Scalar, aten.zero_.default)
        ):
            self._record(func, args, handling)
            return args[0]
        self._entangled |= own
        self._computed_on |= handling
        if not func._schema.is_mutable and not names:
            return func(*args, **kwargs)
        for written in written_by(func, args, kwargs):
            if storage_of(written) in self.writes:
                self.writes[storage_of(written)].append(_Write(written, handling))
        return self._pretend(func, args, kwargs, handling)

    def _names(self, tensor: torch.Tensor) -> frozenset[str]:
        storage = storage_of(tensor)
        if storage in self._placeholders:
            return frozenset([self._placeholders[storage]])
        return self._derived.get(storage, frozenset())

    def _original(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns the view of a placeholder of which `tensor` is the whole clone, or else `tensor`."""
        clone, view = self._clones.get(storage_of(tensor), (tensor, tensor))
        return view if identity(clone) == identity(tensor) else tensor

    def _record(self, func: Any, args: Any, handling: frozenset[str]) -> None:
        view = args[0].detach()
        if not view.numel():
            return
        write = _Write(view, handling)
        if func is not aten.copy_.default:
            write.fill = args[1] if func is aten.fill_.Scalar else 0
            if handling & self._computed_on:  # the constant may have been read from a placeholder
                self._entangled.add(storage_of(view))
        else:
            source = self._original(args[1])
            name = self._placeholders.get(storage_of(source))
            # copy_ broadcasts; a replay can follow that only as far as leading dimensions of length 1.
            source = source.expand(view.shape)
            if name and (location := locate(source, self._catalog.shapes[name])):
                write.copy = Shard(name, location.box, location.as_base(view))
            else:
                self._computed_on |= handling
                if storage_of(args[1]) == storage_of(view):
                    self._entangled.add(storage_of(view))
        writes = self.writes[storage_of(view)]
        if not (write.copy and any(_same_copy(write.copy, other.copy) for other in writes if other.copy)):
            writes.append(write)

    def _pretend(self, func: Any, args: Any, kwargs: dict[str, Any], names: frozenset[str]) -> Any:
        """Gives the loader a result of the right shape, so that it goes on to show which parameters it fills."""
        if func is aten._local_scalar_dense.default:
            return 1
        if func._schema.is_mutable and (written := written_by(func, args, kwargs)):
            results = written[0] if len(written) == 1 else tuple(written)
        else:
            args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
            results = func(*args, **(kwargs | {"device": "meta"} if "device" in kwargs else kwargs))
        for result in tree_leaves(results):
            if isinstance(result, torch.Tensor) and storage_of(result) not in self.writes:
                self._derived[storage_of(result)] = names | self._names(result)
                self._alive[storage_of(result)] = result.untyped_storage()
        return results


def written_by(func: Any, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """Returns the arguments that an operator changes in place."""
    given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False)) | kwargs
    changed = [given.get(a.name) for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    return [leaf for leaf in tree_leaves(changed) if isinstance(leaf, torch.Tensor)]


def _same_copy(a: Shard, b: Shard) -> bool:
    return a.name == b.name and a.box == b.box and identity(a.data) == identity(b.data)


def _covered(views: Iterable[torch.Tensor]) -> int:
    """Counts the bytes that views of one storage cover between them."""
    spans = np.concatenate([np.zeros((1, 2), np.int64), *map(runs, views)])
    spans = spans[spans[:, 0].argsort(kind="stable")]
    reached = np.maximum.accumulate(spans[:, 1])
    return int(np.maximum(0, spans[1:, 1] - np.maximum(spans[1:, 0], reached[:-1])).sum() + spans[0, 1] - spans[0, 0])


def _fills_overlap_data(writes: list[_Write]) -> bool:
    """Says whether constants and loaded data share bytes. Then their order matters, and a replay does not keep it."""
    loaded = [write.view for write in writes if write.fill is None]
    fills = [write.view for write in writes if write.fill is not None]
    return bool(fills) and _covered(loaded + fills) < _covered(loaded) + _covered(fills)


def _check_coverage(module: nn.Module, writes: dict[int, list[_Write]], derived: Set[str]) -> None:
    missing, doubled = [], []
    for name, parameter in module.named_parameters():
        if not parameter.numel() or name in derived:
            continue
        into = writes[storage_of(parameter)]
        views = [write.view for write in into]
        loaded = any(write.fill is None or not write.replayed for write in into)
        if not loaded or _covered([*views, parameter]) > _covered(views):
            missing.append(name)
        copies = [write for write in into if write.fill is None and write.replayed]
        if _covered(write.view for write in copies) < sum(write.view.nbytes for write in copies):
            doubled.append(f"{name} (from {listing(n for write in copies for n in sorted(write.names))})")
    if missing:
        raise RefitError(f"the published tensors do not fill the engine's {listing(missing)}")
    if doubled:
        raise RefitError(f"the engine's loader writes more than once to {listing(doubled)}")
