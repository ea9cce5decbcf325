"""Relates torch tensors to boxes.

A `Shard` is a box with the tensor that holds it. `locate` goes the other way: it reads from a view's strides which box
of its base the view is.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.buckets import Bucket


class Shard(NamedTuple):
    """Pairs a box of a checkpoint tensor with the memory that holds it."""

    name: str
    box: Box
    data: torch.Tensor  # has the box's shape

    def cut(self, box: Box) -> torch.Tensor:
        """Returns the view of `data` that holds `box`, which must lie inside this shard."""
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
    """Returns a key that is equal for tensors that are the same elements of the same memory."""
    return view.data_ptr(), view.device, view.dtype, view.shape, view.stride()


def storage_of(tensor: torch.Tensor) -> int:
    """Returns a number that identifies a tensor's storage for as long as that lives."""
    return tensor.untyped_storage()._cdata


def unpack(buckets: Sequence[Bucket], contents: Sequence[torch.Tensor]) -> list[Shard]:
    """Returns views of the pieces in buckets whose bytes are `contents`."""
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


@dataclass(frozen=True)
class Location:
    """Describes a view as a box of its base.

    `dims[i]` is the base's dimension that the view's dimension i runs along, or None if the view has length 1 there.
    """

    box: Box
    dims: tuple[int | None, ...]

    def as_base(self, tensor: torch.Tensor) -> torch.Tensor:
        """Takes a tensor shaped like the view, and arranges its dimensions as the box's."""
        strides = {dim: tensor.stride(i) for i, dim in enumerate(self.dims)}
        return tensor.as_strided(self.box.shape, [strides.get(dim, 1) for dim in range(len(self.box.start))])

    def as_view(self, tensor: torch.Tensor, box: Box) -> tuple[torch.Tensor, Box]:
        """Takes a tensor that holds `box`, a part of this location, and returns both in the view's coordinates."""
        start = [0 if dim is None else box.start[dim] - self.box.start[dim] for dim in self.dims]
        shape = [1 if dim is None else box.shape[dim] for dim in self.dims]
        strides = [1 if dim is None else tensor.stride(dim) for dim in self.dims]
        return tensor.as_strided(shape, strides), Box.at(start, shape)


def locate(view: torch.Tensor, base_shape: Sequence[int]) -> Location | None:
    """Finds where `view` lies in a contiguous base that starts its storage, or returns None if it is not one box.

    Slices, selections and transposes are boxes, while steps, broadcasts and most reshapes are not.
    """
    strides = [math.prod(base_shape[dim + 1 :]) for dim in range(len(base_shape))]
    by_stride = {stride: dim for dim, stride in enumerate(strides) if base_shape[dim] > 1}
    shape = [1] * len(base_shape)
    dims: list[int | None] = []
    for length, stride in zip(view.shape, view.stride(), strict=True):
        dim = by_stride.pop(stride, None) if length > 1 else None
        if dim is not None:
            shape[dim] = length
        elif length != 1:
            return None
        dims.append(dim)
    offset = int(view.storage_offset())
    box = Box.at([offset // stride % length for stride, length in zip(strides, base_shape, strict=True)], shape)
    return Location(box, tuple(dims)) if box & Box.whole(base_shape) == box else None


def runs(view: torch.Tensor) -> np.ndarray:
    """Returns the bytes of its storage that `view` covers, as rows of (start, stop)."""
    size = view.element_size()
    starts, run = np.array([view.storage_offset()]), 1
    for stride, length in sorted(zip(view.stride(), view.shape, strict=True)):
        if stride == run:
            run *= length
        elif length > 1:
            starts = (starts + stride * np.arange(length)[:, None]).ravel()
    return np.stack([starts, starts + run], axis=1) * size
