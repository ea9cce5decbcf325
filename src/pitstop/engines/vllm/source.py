"""Presents the `WeightSource` of a trainer that is built on vLLM's factory as shards that a publisher can take."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from vllm.distributed.weight_transfer import base

from pitstop.errors import InputError
from pitstop.refit.errors import listing
from pitstop.refit.layout.boxes import Box, chunk_of
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory

_HEAD = "lm_head.weight"


class SourceShards:
    """Holds one rank's pieces of a source's parameters, within `read`. No tensor is gathered for it.

    Of a source that yields only whole tensors, each owner keeps some of the rows.
    """

    def __init__(self, source: base.WeightSource, rank: int, ranks: int) -> None:
        self._source, self._local = source, source.implements_iter_local()
        if strangers := [meta.name for meta in source.metadata if max(meta.owners or [0]) >= ranks]:
            raise InputError(
                f"{listing(strangers, 3)} lie on more ranks than the {ranks} that publish; initialise "
                "torch.distributed on all of them first"
            )
        owned = [meta for meta in source.metadata if meta.owners is None or rank in meta.owners]
        self._owned = {meta.name: (meta, self._box(meta, rank, ranks)) for meta in owned}
        self._shards: list[Shard] = []

    @contextmanager
    def read(self) -> Iterator[None]:
        """Takes a pass over the source, which may be a collective."""
        # Any source but vLLM's own may overwrite a tensor once it has yielded the next.
        copy = type(self._source).iter_local is not base.ModuleSource.iter_local
        pairs = self._source.iter_local() if self._local else self._source.iter_full()
        shards = [self._shard(name, tensor.detach(), copy) for name, tensor in pairs]
        if missing := sorted(self._owned.keys() - {shard.name for shard in shards}):
            raise InputError(f"the weight source did not yield {listing(missing)}")
        self._shards = [shard for shard in shards if shard.box.numel]
        try:
            yield
        finally:
            self._shards = []

    def inventory(self) -> Inventory:
        return Inventory(self._shards, {meta.name: meta.shape for meta in self._source.metadata})

    def tensors(self) -> Mapping[str, torch.Tensor]:
        return {shard.name: shard.data for shard in self._shards}

    def tied_head(self) -> list[str]:
        """Names the output layer if it repeats another tensor, as when a source lists both names of a tied pair."""
        others = self.tensors()
        head = others.get(_HEAD)
        tied = head is not None and any(name != _HEAD and torch.equal(head, other) for name, other in others.items())
        return [_HEAD] if tied else []

    def _box(self, meta: base.ParamMeta, rank: int, ranks: int) -> Box:
        owners = meta.owners or tuple(range(ranks))
        if self._local:
            dims = [each.dim if isinstance(each, base.Shard) else None for each in meta.placements or ()]
            return chunk_of(meta.shape, meta.mesh_shape or (), dims, owners.index(rank))
        return chunk_of(meta.shape, [len(owners)], [0] if meta.shape else [], owners.index(rank))

    def _shard(self, name: str, tensor: torch.Tensor, copy: bool) -> Shard:
        if name not in self._owned:
            raise InputError(f"the weight source yielded {name}, which its metadata does not give to this rank")
        meta, box = self._owned[name]
        expected = box.shape if self._local else meta.shape
        if tuple(tensor.shape) != tuple(expected) and (tensor.numel() or math.prod(expected)):
            raise InputError(
                f"the weight source yielded {name} as {list(tensor.shape)}, and its metadata says {list(expected)}"
            )
        piece = tensor if self._local else Shard(name, Box.whole(meta.shape), tensor).cut(box)
        return Shard(name, box, piece.to(meta.dtype, copy=copy))
