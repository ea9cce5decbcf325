"""Reads the shards of the model that a publisher publishes."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from operator import attrgetter
from typing import Protocol

import torch

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.blocks import SCALE_SUFFIX
from pitstop.refit.layout.boxes import Box, Held
from pitstop.refit.layout.shards import Shard, Shards, by_name, dtype_name
from pitstop.refit.model.inventory import Inventory, StateDictView, Weights
from pitstop.refit.ops.copies import Copies


class Prepared(Protocol):
    """Describes copies that have been worked out, and can be made many times."""

    def run(self) -> None: ...


Copier = Callable[[Iterable[Shard], Shards], Prepared]  # takes destinations, and the sources to fill them from


class PublishedModel:
    """Gives a model's shards as they lie now, and refuses a change to their names, shapes, dtypes or tying.

    It keeps no tensor of the model alive, so that a trainer that offloads does free its memory.
    """

    copies: Copier = Copies

    def __init__(self, model: Weights, dtype: torch.dtype | None) -> None:
        self._state_dict, self._dtype = StateDictView(model), dtype
        inventory = self._state_dict.inventory()
        if not inventory.shapes:
            raise RefitError("the model has no tensors to publish")
        self.held, self.aliases, self.spare = self._describe(inventory), inventory.aliases, inventory.spare
        self.device = next((shard.data.device for shard in inventory.shards if shard.data.is_cuda), torch.device("cpu"))
        self.nbytes = sum(shard.data.nbytes for shard in inventory.shards)  # as the model holds them
        self._seen: list[list[object]] | None = None
        self._shards: Shards = {}
        self._edits: dict[tuple[str, Box], tuple[weakref.ref, int]] = {}

    @contextmanager
    def shards(self) -> Iterator[Shards]:
        """Yields shards that are valid only in the block: the same object as last time, unless a tensor has moved."""
        tensors = dict(self._state_dict.tensors())
        if (seen := _fingerprint(tensors)) != self._seen:
            self._seen, shards = None, self._checked()
            storages = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
            if any(shard.data.untyped_storage().data_ptr() not in storages for shard in shards):
                # The model makes its tensors anew each time it is asked, and `shards` alone keeps these alive.
                yield by_name(map(_borrowed, shards))
                return
            self._seen, self._shards = seen, by_name(map(_borrowed, shards))
        yield self._shards

    def freeze(self) -> None:
        """Notes the model's state, which is to be streamed from where it lies."""
        self._edits = _edits_of(self._checked())

    def frozen(self) -> Shards:
        """Returns the shards to stream, or raises if they were edited since `freeze`.

        Tensors that have moved, as by offloading, are taken on trust.
        """
        shards = self._state_dict.inventory().shards
        changed = [
            key[0]
            for key, (storage, edits) in _edits_of(shards).items()
            if (then := self._edits.get(key)) and then[0]() is storage() and then[1] != edits
        ]
        if changed:
            raise RefitError(f"{listing(changed)} changed after it was published to be streamed")
        return by_name(shards)

    def _checked(self) -> list[Shard]:
        inventory = self._state_dict.inventory()
        held = self._describe(inventory)
        if held != self.held or inventory.aliases != self.aliases:
            changed = {entry.name for entry in set(held) ^ set(self.held)}
            changed |= {name for name, _ in inventory.aliases.items() ^ self.aliases.items()}
            if changed:
                raise RefitError(f"the name, shape, dtype or tying of {listing(sorted(changed))} has changed")
        return inventory.shards

    def _describe(self, inventory: Inventory) -> list[Held]:
        held = []
        for name, box, data in inventory.shards:
            quantised = name.endswith(SCALE_SUFFIX) or name + SCALE_SUFFIX in inventory.shapes
            cast = self._dtype if data.is_floating_point() and name not in inventory.buffers and not quantised else None
            dtype = cast or data.dtype
            held.append(Held(name, box, inventory.shapes[name], dtype_name(dtype), dtype.itemsize))
        empty = [(name, shape) for name, shape in inventory.shapes.items() if 0 in shape]
        return held + [Held(name, Box.whole(shape), shape, "float32", 4) for name, shape in empty]


def _fingerprint(tensors: Mapping[str, torch.Tensor]) -> list[list[object]]:
    """Returns a value that changes when a tensor moves or changes form.

    It holds no tuple for each tensor: so many new objects would set off the garbage collector.
    """
    values = tensors.values()
    forms = zip(
        map(torch.Tensor.size, values), map(torch.Tensor.stride, values), map(attrgetter("dtype"), values), strict=True
    )
    return [list(tensors), list(map(torch.Tensor.data_ptr, values)), list(map(hash, forms))]


def _borrowed(shard: Shard) -> Shard:
    """Returns a view of the same memory that does not own it."""
    data, storage = shard.data, shard.data.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), data.device, storage.nbytes())
    return shard._replace(data=data.new_empty(0).set_(unowned, data.storage_offset(), data.shape, data.stride()))


def _edits_of(shards: list[Shard]) -> dict[tuple[str, Box], tuple[weakref.ref, int]]:
    """Returns each shard's storage, and torch's count of the changes made to it in place."""
    counted = (shard for shard in shards if not shard.data.is_inference())
    return {(name, box): (weakref.ref(data.untyped_storage()), data._version) for name, box, data in counted}
