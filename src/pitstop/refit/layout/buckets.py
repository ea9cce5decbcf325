"""Lays out a snapshot: a stamp, and then one rank's boxes, cut where receivers cut them and packed into buckets.

Each bucket has one audience, so a receiver fetches whole buckets, checks each against one digest, and gets nothing it
did not ask for. A column slice for a tensor-parallel rank is as contiguous as any other piece.

The stamp changes before any other byte does. A receiver that maps the region reads the stamp after it has copied, so
even one that outstayed its lease knows whether what it copied was whole.
"""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec
import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.layout.boxes import Box, Held, Part, overlay

HEADER_BYTES = 256  # at the start of a region, for its stamp
ALIGNMENT = 16  # enough for every dtype, and for a GPU's widest load
_HOLDER = -1  # claims all of a held box, so that the elements that nobody wants have a place too
_stamps = itertools.count(1)

Wants = tuple[Part, ...]  # the parts that one receiver takes from this rank


class Piece(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """Places a box, stored row-major, at `offset` bytes into its bucket."""

    name: str
    box: Box
    dtype: str
    offset: int


class Bucket(msgspec.Struct, array_like=True):
    """Groups the pieces that are fetched and verified as one unit, at `offset` bytes into a snapshot."""

    offset: int
    nbytes: int
    pieces: list[Piece]


@dataclass
class SnapshotLayout:
    """Lists a snapshot's buckets, and who takes each."""

    nbytes: int
    buckets: list[Bucket] = field(default_factory=list)
    audiences: list[frozenset[int]] = field(default_factory=list)  # per bucket: the indices of the wants it serves


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def lay_out(held: Sequence[Held], wants: Sequence[Sequence[Part]], bucket_bytes: int, start: int = 0) -> SnapshotLayout:
    """Places every held element once, from byte `start` on. `wants` has an entry for each kind of receiver."""
    asked: dict[str, list[tuple[int, Box]]] = defaultdict(list)
    for index, parts in enumerate(wants):
        for part in parts:
            asked[part.name].append((index, part.box))

    groups: dict[frozenset[int], list[tuple[Held, Box]]] = defaultdict(list)
    for entry in held:
        inside = [(index, both) for index, box in asked[entry.name] if (both := box & entry.box)]
        for cell, claimants in overlay([(_HOLDER, entry.box), *inside]).items():
            groups[frozenset(claimants - {_HOLDER})].append((entry, cell))

    capacity = max(ALIGNMENT, bucket_bytes // ALIGNMENT * ALIGNMENT)
    layout = SnapshotLayout(nbytes=start)
    for audience, cells in groups.items():
        bucket = None
        for entry, cell in cells:
            for box in _split(cell, capacity // entry.itemsize):
                nbytes = aligned(box.numel * entry.itemsize)
                if bucket is None or bucket.nbytes + nbytes > capacity:
                    bucket = Bucket(layout.nbytes, 0, [])
                    layout.buckets.append(bucket)
                    layout.audiences.append(audience)
                bucket.pieces.append(Piece(entry.name, box, entry.dtype, bucket.nbytes))
                bucket.nbytes += nbytes
                layout.nbytes += nbytes
    return layout


def _split(box: Box, most: int, dim: int = 0) -> Iterator[Box]:
    """Cuts `box` into runs of whole rows of at most `most` elements; a row that is longer is cut in turn."""
    if box.numel <= most:
        yield box
        return
    rows = max(1, most // (box.numel // box.shape[dim]))
    for first in range(box.start[dim], box.stop[dim], rows):
        yield from _split(box.along(dim, first, min(first + rows, box.stop[dim])), most, dim + 1)


class Subscriptions:
    """Tracks what a rank's receivers want, and the layout of snapshots that serves them all."""

    def __init__(self, held: Sequence[Held], bucket_bytes: int) -> None:
        self._held, self._bucket_bytes = held, bucket_bytes
        self._wants: dict[Hashable, Wants] = {}
        self._kinds: list[Wants] = []  # the distinct wants that the layout serves
        self._kind_of: dict[Hashable, int] = {}
        self._layout: SnapshotLayout | None = None
        self.layout_id = 0

    def add(self, receiver: Hashable, parts: Sequence[Part]) -> None:
        dimensions = {entry.name: len(entry.shape) for entry in self._held}
        if any(not len(part.box.start) == len(part.box.stop) == dimensions.get(part.name) for part in parts):
            raise RefitError("the receiver asked for a box that this rank does not hold")
        self.remove(receiver)
        self._wants[receiver] = tuple(parts)

    def remove(self, receiver: Hashable) -> None:
        self._wants.pop(receiver, None)
        self._kind_of.pop(receiver, None)

    def layout(self) -> SnapshotLayout:
        """Returns the layout, which changes only when a receiver wants something that no earlier one did."""
        newcomers = {receiver: wants for receiver, wants in self._wants.items() if receiver not in self._kind_of}
        if self._layout is None or any(wants not in self._kinds for wants in newcomers.values()):
            self._kinds, newcomers = list(dict.fromkeys(self._wants.values())), self._wants
            earlier, self._layout = self._layout, lay_out(self._held, self._kinds, self._bucket_bytes, HEADER_BYTES)
            if earlier is None or earlier.buckets != self._layout.buckets:
                self.layout_id += 1
        self._kind_of |= {receiver: self._kinds.index(wants) for receiver, wants in newcomers.items()}
        return self._layout

    def buckets_of(self, receiver: Hashable) -> list[int]:
        """Returns the indices of the buckets that this receiver takes."""
        if receiver not in self._wants:
            raise RefitError("a receiver must subscribe before it takes a lease")
        return [index for index, audience in enumerate(self.layout().audiences) if self._kind_of[receiver] in audience]


def restamp(region: torch.Tensor) -> int:
    """Gives a region a stamp that is higher than any before it in this process. Call it before writing the region."""
    stamp = next(_stamps)
    region[:8].view(torch.int64).fill_(stamp)
    return stamp


def stamp_in(region: torch.Tensor) -> int:
    return int(region[:8].view(torch.int64).item())
