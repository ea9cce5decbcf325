"""Defines boxes: rectangular slices of checkpoint tensors, the one vocabulary that trainers and engines share."""

from __future__ import annotations

import itertools
import math
import operator
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import msgspec


class Box(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Selects the elements with `start[d] <= index[d] < stop[d]` in every dimension d."""

    start: tuple[int, ...]
    stop: tuple[int, ...]

    @staticmethod
    def whole(shape: Sequence[int]) -> Box:
        return Box((0,) * len(shape), tuple(shape))

    @staticmethod
    def at(start: Sequence[int], shape: Sequence[int]) -> Box:
        return Box(tuple(start), tuple(map(operator.add, start, shape)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(operator.sub, self.stop, self.start))

    @property
    def numel(self) -> int:
        return math.prod(map(operator.sub, self.stop, self.start))

    def __and__(self, other: Box) -> Box | None:
        """Returns the elements in both boxes, or None if there are none."""
        if self == other:
            return self if self.numel else None
        start, stop = tuple(map(max, self.start, other.start)), tuple(map(min, self.stop, other.stop))
        return Box(start, stop) if all(map(operator.lt, start, stop)) else None

    def along(self, dim: int, start: int, stop: int) -> Box:
        """Returns this box with another range in one dimension."""
        return Box((*self.start[:dim], start, *self.start[dim + 1 :]), (*self.stop[:dim], stop, *self.stop[dim + 1 :]))

    def without(self, other: Box) -> Iterator[Box]:
        """Yields disjoint boxes that cover the elements that are not in `other`."""
        if (inner := self & other) is None:
            yield self
            return
        rest = self
        for dim, (start, stop) in enumerate(zip(inner.start, inner.stop, strict=True)):
            if rest.start[dim] < start:
                yield rest.along(dim, rest.start[dim], start)
            if stop < rest.stop[dim]:
                yield rest.along(dim, stop, rest.stop[dim])
            rest = rest.along(dim, start, stop)

    def within(self, outer: Box) -> tuple[slice, ...]:
        """Returns the index that picks this box out of a tensor that holds `outer`."""
        return tuple(slice(a - o, b - o) for a, b, o in zip(self.start, self.stop, outer.start, strict=True))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{a}:{b}" for a, b in zip(self.start, self.stop, strict=True)) + "]"


class Part(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Names a box of a tensor."""

    name: str
    box: Box


class Held(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Describes a box that a trainer rank publishes, with the shape and dtype of the tensor it is cut from."""

    name: str
    box: Box
    shape: tuple[int, ...]
    dtype: str
    itemsize: int


def chunk_of(shape: Sequence[int], mesh: Sequence[int], dims: Sequence[int | None], place: int) -> Box:
    """Returns the box at `place` in a row-major mesh, whose axes split their `dims` in turn as `torch.chunk` does."""
    start, size = [0] * len(shape), list(shape)
    for axis, dim in enumerate(dims):
        if dim is not None:
            index, chunk = place // math.prod(mesh[axis + 1 :]) % mesh[axis], -(-size[dim] // mesh[axis])
            skipped = min(index * chunk, size[dim])
            start[dim], size[dim] = start[dim] + skipped, min(chunk, size[dim] - skipped)
    return Box.at(start, size)


def overlay(claims: Iterable[tuple[int, Box]]) -> dict[Box, set[int]]:
    """Cuts boxes of one tensor along each other's edges. Gives each cell of that grid, and whose boxes it lies in."""
    owners: dict[Box, set[int]] = defaultdict(set)
    for owner, box in claims:
        owners[box].add(owner)
    if len(owners) == 1:
        return {box: its_owners for box, its_owners in owners.items() if box.numel}
    corners = [corner for box in owners for corner in (box.start, box.stop)]
    edges = [sorted(set(along)) for along in zip(*corners, strict=True)]
    cells: dict[Box, set[int]] = defaultdict(set)
    for box, its_owners in owners.items():
        cuts = [
            along[bisect_left(along, start) : bisect_left(along, stop) + 1]
            for along, start, stop in zip(edges, box.start, box.stop, strict=True)
        ]
        starts, stops = itertools.product(*[cut[:-1] for cut in cuts]), itertools.product(*[cut[1:] for cut in cuts])
        for cell in map(Box, starts, stops):
            cells[cell] |= its_owners
    return dict(cells)
