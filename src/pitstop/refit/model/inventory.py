"""Finds the shards in what users hand over: a module, or a mapping from names to tensors."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pitstop.refit.errors import RefitError
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard, identity
from pitstop.refit.model.huggingface import beside_text, checkpoint_tensors, names_among


@dataclass
class Inventory:
    """Lists what one rank has of a model, under the names of its checkpoint."""

    shards: list[Shard] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of whole tensors, held here or not
    aliases: dict[str, str] = field(default_factory=dict)  # a tied tensor's later names -> its first
    buffers: set[str] = field(default_factory=set)  # a module's tensors that are not parameters
    spare: set[str] = field(default_factory=set)  # those that an engine which serves only text need not take


@runtime_checkable
class Sharded(Protocol):
    """Describes weights that know their own boxes, for layouts that names and DTensors cannot express."""

    def inventory(self) -> Inventory:
        """Returns views of the tensors as they lie now. A name may have several shards. Padding is in none."""

    def tensors(self) -> Mapping[str, torch.Tensor]:
        """Returns the tensors that the shards are views of, under any names. While they stay put, so do the shards."""


Weights = nn.Module | Mapping[str, torch.Tensor] | Sharded


class StateDictView:
    """Presents a module, a mapping or `Sharded` weights as shards of checkpoint tensors.

    It looks at the weights afresh on every call, because offloading and FSDP both move parameters.
    """

    def __init__(self, weights: Weights, readable: Callable[[torch.Tensor], torch.Tensor] | None = None) -> None:
        """`readable` gives the memory to use for a local tensor, which may be a copy kept elsewhere."""
        self._readable = readable
        if not isinstance(weights, nn.Module | Mapping | Sharded):
            raise RefitError(f"expected a module or a mapping from names to tensors, got {type(weights).__name__}")
        self._weights = unwrapped(weights)
        self._addresses = Addresses(self._weights) if isinstance(self._weights, nn.Module) else None

    @functools.cached_property
    def _stored_as(self) -> Mapping[str, list]:
        return checkpoint_tensors(self._weights) if isinstance(self._weights, nn.Module) else {}

    @functools.cached_property
    def _beside_text(self) -> set[str]:
        return beside_text(self._weights)

    def _state(self) -> Mapping[str, torch.Tensor]:
        if isinstance(self._weights, Mapping):
            return self._weights
        assert isinstance(self._weights, nn.Module)
        state = self._weights.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}

    def inventory(self, offered: Collection[str] = ()) -> Inventory:
        """Lists the shards. A tensor that transformers would load from one of the `offered` names takes that name."""
        if isinstance(self._weights, Sharded):
            return self._weights.inventory()
        found, renamed = Inventory(), names_among(self._weights, offered) if offered else {}
        first: dict[Hashable, str] = {}
        for key, tensor in self._state().items():
            if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
                raise RefitError(f"{key} is not a tensor with data: {tensor!r:.80}")
            local = self._local(key, tensor)
            for name, shape, shard in self._checkpoint_shards(local, tuple(tensor.shape), renamed.get(key)):
                if shard and (earlier := first.setdefault(identity(shard.data), name)) != name:
                    found.aliases[name] = earlier
                    continue
                found.shapes[name] = shape
                if shard:
                    found.shards.append(shard)
                if isinstance(self._weights, nn.Module) and not isinstance(tensor, nn.Parameter):
                    found.buffers.add(name)
                if key in self._beside_text:
                    found.spare.add(name)
        return found

    def unreached(self, inventory: Inventory) -> list[str]:
        """Names a module's parameters that no shard is a view of, as when its `state_dict` makes copies."""
        if not isinstance(self._weights, nn.Module):
            return []
        reached = {shard.data.untyped_storage().data_ptr() for shard in inventory.shards}
        local = ((name, local_tensor(parameter)) for name, parameter in self._weights.named_parameters())
        return [name for name, data in local if data.numel() and data.untyped_storage().data_ptr() not in reached]

    def tensors(self) -> Mapping[str, torch.Tensor]:
        if not isinstance(self._weights, nn.Module | Mapping):
            return self._weights.tensors()
        state = self._state()
        if self._readable or not set(map(type, state.values())) <= {torch.Tensor, nn.Parameter}:
            return {name: self._memory(tensor) for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}
        return state

    def addresses(self) -> list[int]:
        """Returns the tensors' addresses, which is a cheap way to see that one has been replaced."""
        if self._addresses:
            return self._addresses()
        return list(map(torch.Tensor.data_ptr, self.tensors().values()))

    def _memory(self, tensor: torch.Tensor) -> torch.Tensor:
        return (self._readable or torch.detach)(local_tensor(tensor).detach())

    def _local(self, name: str, tensor: torch.Tensor) -> Shard:
        return Shard(name, local_box(name, tensor), self._memory(tensor))

    def _checkpoint_shards(
        self, local: Shard, shape: tuple[int, ...], renamed: str | None
    ) -> list[tuple[str, tuple, Shard | None]]:
        """Lists the checkpoint tensors that a tensor is stored as: name, shape, and what `local` holds of each."""
        if renamed or local.name not in self._stored_as:
            name = renamed or local.name
            return [(name, shape, local._replace(name=name) if local.box.numel else None)]
        found = []
        for name, stored_shape, location in self._stored_as[local.name]:
            shard = None
            if both := location.box & local.box:
                data, box = location.as_view(local.cut(both), both)
                shard = Shard(name, box, data)
            found.append((name, stored_shape, shard))
        return found


def unwrapped(weights: Weights) -> Weights:
    """Returns the model inside torch.compile's and DDP's wrappers, which would each prefix its names."""
    inner = weights.module if isinstance(weights, DistributedDataParallel) else getattr(weights, "_orig_mod", None)
    return weights if inner is None else unwrapped(inner)


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's part of a tensor: all of a plain one, the local shard of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def local_box(name: str, tensor: torch.Tensor) -> Box:
    """Returns the box of the whole tensor that `local_tensor` holds."""
    if local_tensor(tensor) is tensor:
        return Box.whole(tensor.shape)
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    assert isinstance(tensor, DTensor)
    if not _leaves_boxes(tensor.placements, tensor.device_mesh.shape):
        raise RefitError(f"{name} is placed as {tensor.placements}, which does not leave one box on each rank")
    shape, start = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return Box.at(start, shape)


def _leaves_boxes(placements: Sequence[Any], mesh_shape: Sequence[int]) -> bool:
    """Says whether each rank has one box. A strided shard is one if it divides what the later placements leave."""
    from torch.distributed.tensor import placement_types as kinds

    for index, placement in enumerate(placements):
        if type(placement) is kinds._StridedShard:
            later = zip(placements[index + 1 :], mesh_shape[index + 1 :], strict=True)
            ways = math.prod(size for each, size in later if each == kinds.Shard(placement.dim))
            if placement.split_factor != ways:
                return False
        elif type(placement) not in (kinds.Replicate, kinds.Shard):
            return False
    return True


class Addresses:
    """Returns the addresses of a module's tensors when it is called.

    That happens while generation is paused, so it walks the module only when a submodule has been replaced.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._walk()

    def __call__(self) -> list[int]:
        if _values_in(self._tables_of_modules) != self._modules:
            self._walk()
        return [local_tensor(tensor).data_ptr() for tensor in _values_in(self._tables_of_tensors) if tensor is not None]

    def _walk(self) -> None:
        modules = list(self._module.modules())
        self._tables_of_modules = [module._modules for module in modules]
        self._tables_of_tensors = [table for module in modules for table in (module._parameters, module._buffers)]
        self._modules = _values_in(self._tables_of_modules)


def _values_in(tables: Iterable[Mapping[str, Any]]) -> list[Any]:
    return list(itertools.chain.from_iterable(map(operator.methodcaller("values"), filter(None, tables))))
