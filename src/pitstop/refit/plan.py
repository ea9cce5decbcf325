"""The planner: which trainer rank sends which boxes to one engine rank."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pitstop.refit.boxes import Held, Part
from pitstop.refit.errors import RefitError, listing


def plan(held: Sequence[Sequence[Held]], needed: Iterable[Part]) -> list[list[Part]]:
    """For each sender, the parts to take from it. Every needed element is taken exactly once.

    Where several senders hold the same elements, the one with the fewest bytes so far sends them.
    """
    holders: dict[str, list[tuple[int, Held]]] = defaultdict(list)
    for sender, entries in enumerate(held):
        for entry in entries:
            holders[entry.name].append((sender, entry))

    wanted: list[list[Part]] = [[] for _ in held]
    load = [0] * len(held)
    gaps = []
    for name, parts in _disjoint(needed).items():
        for part in parts:
            left = [part.box]
            for sender, entry in sorted(holders[name], key=lambda holder: load[holder[0]]):
                for box in left:
                    if common := box & entry.box:
                        wanted[sender].append(Part(name, common))
                        load[sender] += common.numel * entry.itemsize
                if not (left := [rest for box in left for rest in box.without(entry.box)]):
                    break
            gaps += [f"{name}{box}" for box in left]
    if gaps:
        raise RefitError(f"no trainer rank publishes {listing(gaps)}; is there a Publisher on every rank?")
    return wanted


def _disjoint(parts: Iterable[Part]) -> dict[str, list[Part]]:
    """The same elements by name, with overlaps removed: a box that two parameters load travels once."""
    kept: dict[str, list[Part]] = defaultdict(list)
    for part in parts:
        boxes = [part.box] if part.box.numel else []
        for other in kept[part.name]:
            boxes = [rest for box in boxes for rest in box.without(other.box)]
        kept[part.name] += [Part(part.name, box) for box in boxes]
    return kept
