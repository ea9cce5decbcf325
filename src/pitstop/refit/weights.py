"""Finds the shards in what users hand over: a module, or a mapping from names to tensors."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import torch
from torch import nn

from pitstop.refit.boxes import Box
from pitstop.refit.errors import RefitError
from pitstop.refit.huggingface import checkpoint_tensors
from pitstop.refit.shards import Shard, identity


@dataclass
class Inventory:
    """What one rank has of a model, under the names of its checkpoint."""

    shards: list[Shard] = field(default_factory=list)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of whole tensors, held here or not
    aliases: dict[str, str] = field(default_factory=dict)  # a tied tensor's later names -> its first
    buffers: set[str] = field(default_factory=set)  # a module's tensors that are not parameters


@runtime_checkable
class Sharded(Protocol):
    """Weights that know their own boxes, for layouts that names and DTensors cannot describe."""

    def inventory(self) -> Inventory:
        """Views of the tensors as they lie now. A name may have several shards. Padding is in none."""

    def addresses(self) -> list[int]:
        """Cheap, and different once a tensor has been replaced."""


Weights = nn.Module | Mapping[str, torch.Tensor] | Sharded


class Inspector:
    """Looks at the weights afresh on every call, because offloading and FSDP both move parameters."""

    def __init__(
        self, weights: Weights, readable: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.detach
    ) -> None:
        """`readable` gives the memory to use for a local tensor, which may be a copy kept elsewhere."""
        self._readable = readable
        if not isinstance(weights, nn.Module | Mapping | Sharded):
            raise RefitError(f"expected a module or a mapping from names to tensors, got {type(weights).__name__}")
        self._weights = weights

    @functools.cached_property
    def _stored_as(self) -> Mapping[str, list]:
        return checkpoint_tensors(self._weights) if isinstance(self._weights, nn.Module) else {}

    def _tensors(self) -> Mapping[str, torch.Tensor]:
        if isinstance(self._weights, Mapping):
            return self._weights
        assert isinstance(self._weights, nn.Module)
        state = self._weights.state_dict(keep_vars=True)
        return {name: tensor for name, tensor in state.items() if isinstance(tensor, torch.Tensor)}

    def inventory(self) -> Inventory:
        if isinstance(self._weights, Sharded):
            return self._weights.inventory()
        found = Inventory()
        first: dict[Hashable, str] = {}
        for key, tensor in self._tensors().items():
            if not isinstance(tensor, torch.Tensor) or tensor.is_meta:
                raise RefitError(f"{key} is not a tensor with data: {tensor!r:.80}")
            for name, shape, shard in self._checkpoint_shards(self._local(key, tensor), tuple(tensor.shape)):
                if shard and (earlier := first.setdefault(identity(shard.data), name)) != name:
                    found.aliases[name] = earlier
                    continue
                found.shapes[name] = shape
                if shard:
                    found.shards.append(shard)
                if isinstance(self._weights, nn.Module) and not isinstance(tensor, nn.Parameter):
                    found.buffers.add(name)
        return found

    def addresses(self) -> list[int]:
        if isinstance(self._weights, Sharded):
            return self._weights.addresses()
        if isinstance(self._weights, nn.Module):
            return addresses_of(self._weights, buffers=True)
        return [local_tensor(tensor).data_ptr() for tensor in self._weights.values()]

    def _local(self, name: str, tensor: torch.Tensor) -> Shard:
        return Shard(name, _local_box(name, tensor), self._readable(local_tensor(tensor).detach()))

    def _checkpoint_shards(self, local: Shard, shape: tuple[int, ...]) -> list[tuple[str, tuple, Shard | None]]:
        """Each checkpoint tensor that a tensor is stored as: its name, its shape, and what `local` holds of it."""
        if local.name not in self._stored_as:
            return [(local.name, shape, local if local.box.numel else None)]
        found = []
        for name, stored_shape, location in self._stored_as[local.name]:
            shard = None
            if both := location.box & local.box:
                data, box = location.as_view(local.cut(both), both)
                shard = Shard(name, box, data)
            found.append((name, stored_shape, shard))
        return found


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor: all of a plain one, the local shard of a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def _local_box(name: str, tensor: torch.Tensor) -> Box:
    if local_tensor(tensor) is tensor:
        return Box.whole(tensor.shape)
    from torch.distributed.tensor import DTensor, Replicate
    from torch.distributed.tensor import Shard as Sharded
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    assert isinstance(tensor, DTensor)
    if not all(type(placement) in (Replicate, Sharded) for placement in tensor.placements):
        raise RefitError(f"{name} is placed as {tensor.placements}, which does not leave one box on each rank")
    shape, start = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return Box.at(start, shape)


def addresses_of(module: nn.Module, buffers: bool = False) -> list[int]:
    """Where a module's tensors lie. It runs while generation is paused, so it builds no names."""
    found, pending = [], [module]
    seen = {id(module)}
    while pending:
        module = pending.pop()
        tensors = (*module._parameters.values(), *module._buffers.values()) if buffers else module._parameters.values()
        found += [local_tensor(tensor).data_ptr() for tensor in tensors if tensor is not None]
        for child in module._modules.values():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return found
