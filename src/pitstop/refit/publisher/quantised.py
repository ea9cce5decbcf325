"""Presents a model as its FP8 checkpoint. Its weights are quantised as they are copied, so they need no room."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from msgspec.structs import replace

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.blocks import SCALE_SUFFIX, blocks_starting_in, is_projection, scales_shape, splits_a_block
from pitstop.refit.layout.boxes import Box, Held
from pitstop.refit.layout.shards import Shard, Shards, dtype_name, dtype_named
from pitstop.refit.ops.fp8 import E4M3, BlockPeaks, BlockSpan, QuantisingCopies, half_precision, peaks_to_scales
from pitstop.refit.publisher.source import PublishedModel


class QuantisedModel:
    """Stands in for a `PublishedModel`, and adds to its shards the scales of their blocks.

    A rank publishes the scales of the blocks whose first weight it holds. Where a block lies on several ranks, they
    combine their peaks, so the bits do not depend on the layout. That makes `shards` and `freeze` collectives.
    """

    def __init__(self, model: PublishedModel, group: "dist.ProcessGroup | None") -> None:
        self._model, self._group = model, group
        self.device, self.nbytes = model.device, model.nbytes
        chosen = [entry for entry in model.held if _needs_quantising(entry)]
        self._dtype = half_precision(dtype_named(entry.dtype) for entry in chosen)
        own = {entry.name: entry.shape for entry in chosen}
        self.held = [_in_fp8(entry) if entry.name in own else entry for entry in model.held]
        self.held += [scales for scales in map(_scales_of, chosen) if scales.box.numel]
        self.aliases = model.aliases | {
            alias + SCALE_SUFFIX: name + SCALE_SUFFIX for alias, name in model.aliases.items() if name in own
        }

        shared = _shared_between_ranks(model.held, group)
        shapes = {name: scales_shape(shape) for name, shape in (shared | own).items()}
        sizes = list(map(math.prod, shapes.values()))
        self._table = torch.zeros(sum(sizes), device=self.device)
        self._shared = self._table[: sum(sizes[: len(shared)])].view(torch.int32)
        parts = zip(shapes.items(), self._table.split(sizes), strict=True)
        self._scales = {name: part.view(shape) for (name, shape), part in parts if name in own}
        self._scale_shards = {
            name + SCALE_SUFFIX: [Shard(name + SCALE_SUFFIX, Box.whole(scales.shape), scales)]
            for name, scales in self._scales.items()
        }
        self._weights: Shards | None = None
        self._shards: Shards = {}
        self._peaks = BlockPeaks([])

    @contextmanager
    def shards(self) -> Iterator[Shards]:
        """Computes the scales, and yields them with the model's shards: the same object, unless a tensor has moved."""
        with self._model.shards() as weights:
            if weights is not self._weights:
                self._peaks = BlockPeaks(
                    BlockSpan(box, data, scales)
                    for name, scales in self._scales.items()
                    for _, box, data in weights[name]
                )
                self._weights, self._shards = weights, {**weights, **self._scale_shards}
            self._measure()
            yield self._shards

    def freeze(self) -> None:
        with self.shards():
            self._model.freeze()

    def frozen(self) -> Shards:
        return {**self._model.frozen(), **self._scale_shards}

    def copies(self, destinations: Iterable[Shard], sources: Shards) -> QuantisingCopies:
        return QuantisingCopies(destinations, sources, self._dtype)

    def _measure(self) -> None:
        self._table.zero_()
        self._peaks.run()
        if len(self._shared):
            peaks = self._shared.to("cpu" if "gloo" in dist.get_backend_config(self._group) else "cuda")
            dist.all_reduce(peaks, dist.ReduceOp.MAX, self._group)
            self._shared.copy_(peaks)
        peaks_to_scales(self._table, self._dtype)
        if self._table.is_cuda:  # a receiver's thread may stream from them, on a stream of its own
            torch.cuda.current_stream(self.device).synchronize()


def _needs_quantising(entry: Held) -> bool:
    return entry.itemsize > 1 and is_projection(entry.name, entry.shape)


def _in_fp8(entry: Held) -> Held:
    return replace(entry, dtype=dtype_name(E4M3), itemsize=1)


def _scales_of(entry: Held) -> Held:
    box, shape = blocks_starting_in(entry.box), scales_shape(entry.shape)
    return replace(entry, name=entry.name + SCALE_SUFFIX, box=box, shape=shape, dtype="float32", itemsize=4)


def _shared_between_ranks(held: list[Held], group: "dist.ProcessGroup | None") -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the tensors that have a block on several ranks, in the same order on every rank.

    It is a collective, and all ranks raise if none of them has a projection.
    """
    split = {
        entry.name: entry.shape for entry in held if _needs_quantising(entry) and splits_a_block(entry.box, entry.shape)
    }
    everyone = [(any(is_projection(entry.name, entry.shape) for entry in held), split)]
    if dist.is_available() and dist.is_initialized() and dist.get_world_size(group) > 1:
        everyone *= dist.get_world_size(group)
        dist.all_gather_object(everyone, everyone[0], group)
    if not any(found for found, _ in everyone):
        raise RefitError(
            "FP8 is for a decoder's projections, such as model.layers.0.mlp.up_proj.weight, and this model has none; "
            f"it has {listing([entry.name for entry in held], 3)}"
        )
    return {name: shape for _, some in everyone for name, shape in some.items()} if len(everyone) > 1 else {}
