"""Shards: boxes of checkpoint tensors together with the memory that holds them."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from pitstop.refit.boxes import Box
from pitstop.refit.buckets import Bucket
from pitstop.refit.errors import RefitError


class Shard(NamedTuple):
    name: str
    box: Box
    data: torch.Tensor  # has the box's shape

    def cut(self, box: Box) -> torch.Tensor:
        return self.data if box == self.box else self.data[box.within(self.box)]


Shards = Mapping[str, list[Shard]]  # by name


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_named(name: str) -> torch.dtype:
    dtype = getattr(torch, name, None)
    if not isinstance(dtype, torch.dtype):
        raise RefitError(f"torch {torch.__version__} has no dtype {name!r}")
    return dtype


def identity(view: torch.Tensor) -> Hashable:
    """Equal for tensors that are the same elements of the same memory."""
    return view.data_ptr(), view.device, view.dtype, view.shape, view.stride()


def unpack(buckets: Sequence[Bucket], contents: Sequence[torch.Tensor]) -> list[Shard]:
    """Views of the pieces in buckets whose bytes are `contents`."""
    shards = []
    for bucket, data in zip(buckets, contents, strict=True):
        typed = {name: data.view(dtype_named(name)) for name in {piece.dtype for piece in bucket.pieces}}
        for piece in bucket.pieces:
            flat = typed[piece.dtype]
            view = flat.narrow(0, piece.offset // flat.element_size(), piece.box.numel).view(piece.box.shape)
            shards.append(Shard(piece.name, piece.box, view))
    return shards


def by_name(shards: Iterable[Shard]) -> Shards:
    named: dict[str, list[Shard]] = {}
    for shard in shards:
        named.setdefault(shard.name, []).append(shard)
    return named
