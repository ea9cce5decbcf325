"""Plans which trainer rank sends which boxes to one engine rank."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.boxes import Box, Held, Part, overlay

SMALL_BYTES = 4 << 20  # cutting a box of this size would add a copy to every commit, and gain little balance
PIECES_PER_HOLDER = 8  # then no holder is more than an eighth above an even share of what they all hold

Senders = Mapping[str, Sequence[tuple[int, Box]]]  # for each tensor: disjoint boxes, each with the rank that sends it


class _Cell(msgspec.Struct, frozen=True, gc=False):
    """Names a box whose elements are all held by the same ranks."""

    name: str
    box: Box
    itemsize: int

    @property
    def nbytes(self) -> int:
        return self.box.numel * self.itemsize


def plan(held: Sequence[Sequence[Held]], needed: Iterable[Part]) -> list[list[Part]]:
    """Returns, for each sender, the parts to take from it. Every needed element is taken exactly once.

    An element's sender depends on `held` alone. So receivers agree on it without talking, and can share a bucket.
    """
    return take(choose_senders(held), needed, len(held))


def choose_senders(held: Sequence[Sequence[Held]]) -> Senders:
    """Gives every held element one sender: where there is a choice, the holder with the fewest bytes so far."""
    senders: dict[str, list[tuple[int, Box]]] = defaultdict(list)
    load = [0] * len(held)
    # What has the fewest holders goes first, and then what is largest, so that the rest can even out the load.
    for holders, cells in sorted(_by_holders(held).items(), key=lambda group: len(group[0])):
        for piece in cells if len(holders) == 1 else _pieces(cells, len(holders)):
            sender = min(holders, key=load.__getitem__)
            senders[piece.name].append((sender, piece.box))
            load[sender] += piece.nbytes
    return dict(senders)


def take(senders: Senders, needed: Iterable[Part], ranks: int) -> list[list[Part]]:
    """Returns, for each of the ranks, the needed parts that it is the sender of."""
    wanted: list[list[Part]] = [[] for _ in range(ranks)]
    gaps = []
    for name, boxes in _disjoint(needed).items():
        for box in boxes:
            found = [(sender, common) for sender, sent in senders.get(name, ()) if (common := box & sent)]
            for sender, common in found:
                wanted[sender].append(Part(name, common))
            if sum(common.numel for _, common in found) < box.numel:
                gaps += [f"{name}{gap}" for gap in _outside(box, [common for _, common in found])]
    if gaps:
        raise RefitError(f"no trainer rank publishes {listing(gaps)}; is there a Publisher on every rank?")
    return wanted


def _by_holders(held: Sequence[Sequence[Held]]) -> dict[tuple[int, ...], list[_Cell]]:
    """Groups all held elements, once each, under the ranks that hold them."""
    claims: dict[str, list[tuple[int, Box]]] = defaultdict(list)
    itemsizes = {entry.name: entry.itemsize for entries in held for entry in entries}
    for rank, entries in enumerate(held):
        for entry in entries:
            claims[entry.name].append((rank, entry.box))
    cells: dict[tuple[int, ...], list[_Cell]] = defaultdict(list)
    cells_of = functools.cache(overlay)  # layers are alike, so most tensors are cut as an earlier one was
    for name, boxes in claims.items():
        for box, holders in cells_of(tuple(boxes)).items():
            cells[tuple(sorted(holders))].append(_Cell(name, box, itemsizes[name]))
    return cells


def _pieces(cells: Sequence[_Cell], holders: int) -> list[_Cell]:
    """Cuts the cells that are too large to share out evenly, and sorts the result with the largest first."""
    most = max(SMALL_BYTES, sum(cell.nbytes for cell in cells) // (holders * PIECES_PER_HOLDER))
    pieces = [
        _Cell(cell.name, half, cell.itemsize) for cell in cells for half in _halves(cell.box, most // cell.itemsize)
    ]
    return sorted(pieces, key=lambda piece: -piece.nbytes)


def _halves(box: Box, most: int) -> Iterator[Box]:
    """Halves `box`, rows first, down to `most` elements. Unlike runs of a fixed length, halves leave no sliver."""
    if box.numel <= max(most, 1):
        yield box
        return
    dim = next(dim for dim, size in enumerate(box.shape) if size > 1)
    middle = (box.start[dim] + box.stop[dim]) // 2
    yield from _halves(box.along(dim, box.start[dim], middle), most)
    yield from _halves(box.along(dim, middle, box.stop[dim]), most)


def _disjoint(parts: Iterable[Part]) -> dict[str, list[Box]]:
    """Groups the parts by name and removes overlaps, so that a box that two parameters load travels once."""
    kept: dict[str, list[Box]] = defaultdict(list)
    for part in parts:
        if part.box.numel:
            kept[part.name] += _outside(part.box, kept[part.name])
    return kept


def _outside(box: Box, others: Iterable[Box]) -> list[Box]:
    """Returns disjoint boxes that cover the elements of `box` that are in none of the others."""
    left = [box]
    for other in others:
        left = [rest for piece in left for rest in piece.without(other)]
    return left
