"""Compares the digests of a replica's live weights with a checkpoint's, and finds the weights that differ."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from pitstop.diagnosis.checkpoint import Expected
from pitstop.diagnosis.findings import Finding, Outcome, counted
from pitstop.inspection import RankReading, Rows, Slice, Suspect, row_sums
from pitstop.refit.errors import listing

_DETAILED = 5  # tensors whose weights are looked at
_UPDATE = 0.1  # the relative difference up to which one set of weights may well have been trained from the other


class WeightComparison:
    """Knows which slices of which ranks differ from the checkpoint. Making it reads the whole checkpoint."""

    def __init__(self, expected: Expected, ranks: Sequence[RankReading]) -> None:
        self._expected, self._ranks = expected, ranks
        held = [(rank, each, digest) for rank, reading in enumerate(ranks) for each, digest in reading.digests]
        digests = expected.digests({each for _, each, _ in held})
        self._wrong: dict[str, list[tuple[int, Slice]]] = {}
        for rank, each, digest in sorted(held, key=lambda entry: _in_order(entry[1].name)):
            if digest != digests[each]:
                self._wrong.setdefault(each.name, []).append((rank, each))
        self._transformed = sorted({name for reading in ranks for name in reading.transformed}, key=_in_order)
        self._compared = {each.name for each in digests}
        self._dtypes = sorted({each.dtype for each in digests})
        self._doubt = next((reading.doubt for reading in ranks if reading.doubt), None)
        self._detailed = [slices[0] for slices in list(self._wrong.values())[:_DETAILED]]

    def suspects(self) -> list[Suspect]:
        """Returns the question with which the replica can find the rows that differ, in a few of the wrong slices."""
        wrong = [] if self._doubt else self._detailed
        return [Suspect(each, row_sums(self._expected.values(each))) for _, each in wrong]

    def finding(self, answers: Sequence[RankReading] = ()) -> Finding:
        """Sums it up. `answers` has each rank's answer to `suspects`, if its weights were still the same."""
        stored = [name for name, shape in self._expected.request.shapes.items() if all(shape)]
        unused = [name for name in stored if name not in self._compared and name not in self._transformed]
        missing = [name for name in unused if name not in self._expected.spare]
        notes = []
        if missing:
            notes.append(f"the server has no place for {listing(missing, 4)}")
        if self._transformed:
            notes.append(f"not compared, because the engine's loader transforms them: {listing(self._transformed, 4)}")
        if derived := [name for reading in self._ranks for name in reading.derived]:
            notes.append(f"not compared, because the engine derives them after loading: {listing(derived, 2)}")
        if spare := [name for name in unused if name in self._expected.spare]:
            notes.append(f"not loaded, and not needed to generate text: {listing(spare, 3)}")

        some = f"{len(self._wrong):,} of {counted(len(self._compared), 'tensor')}"
        if self._doubt:
            text = f"{some} have other digests, but digests prove nothing here, because {self._doubt}"
            return Finding("weights", Outcome.UNKNOWN, text, [*(self._kinds() if self._wrong else ()), *notes])
        if self._wrong:
            details = [*self._details(answers), *(self._kinds() if len(self._wrong) > _DETAILED else ())]
            text = f"{some} {'differs' if len(self._wrong) == 1 else 'differ'}"
            return Finding("weights", Outcome.DIFFERS, text, [*details, *notes])
        whole = "" if missing or self._transformed else "all "
        text = f"{whole}{counted(len(self._compared), 'tensor')} equal the checkpoint's bit for bit"
        text += f", in {', '.join(self._dtypes)}" if self._dtypes else ""
        text += ", once it is quantised as a refit does" if self._expected.quantised else ""
        outcome = Outcome.DIFFERS if missing else Outcome.UNKNOWN if self._transformed else Outcome.SAME
        return Finding("weights", outcome, text, notes)

    def _details(self, answers: Sequence[RankReading]) -> Iterator[str]:
        sizes = []
        for rank, each in self._detailed:
            ranks = sorted({rank for rank, _ in self._wrong[each.name]})
            where = f" on rank{'s' if ranks[1:] else ''} {', '.join(map(str, ranks))}" if self._ranks[1:] else ""
            found = (rows for rows in answers[rank].rows if rows.slice == each and rows.first) if answers else ()
            if rows := next(iter(found), None):
                words, size = _described(rows, self._expected.values(each))
                sizes.append(size)
                yield f"{each.name}{where}: {f'on rank {rank}, ' if ranks[1:] else ''}{words}"
            else:
                yield f"{each.name}{where}"
        if sizes and 2 * len(self._wrong) > len(self._compared):
            if max(sizes) < _UPDATE:
                yield "they are close, like another step of the same training, or a copy in another precision"
            else:
                yield "they are far apart, like another model, or weights that were never loaded"

    def _kinds(self) -> Iterator[str]:
        """Groups the wrong tensors by their names without numbers. A pattern often shows the cause."""
        wrong, compared = Counter(map(_kind, self._wrong)), Counter(map(_kind, self._compared))
        if len(self._wrong) < len(self._compared):
            kinds = (f"{kind} ({count} of {compared[kind]})" for kind, count in wrong.items())
            yield f"those that differ: {listing(kinds, 16)}"
        if same := [kind for kind in sorted(compared) if kind not in wrong]:
            yield f"those that do not: {listing(same, 12)}"


def _described(rows: Rows, expected: torch.Tensor) -> tuple[str, float]:
    """Describes how the rows differ. It also returns the norm of the difference over the norm of the checkpoint's."""
    matrices, numbers = torch.atleast_2d(expected), list(rows.first)
    places = [np.unravel_index(number, matrices.shape[:-1]) for number in numbers]
    ours = torch.stack([matrices[place] for place in places])
    theirs = torch.frombuffer(bytearray(b"".join(rows.first.values())), dtype=ours.dtype).view(ours.shape)
    changed = (ours.view(torch.uint8) != theirs.view(torch.uint8)).view(*ours.shape, -1).any(-1).nonzero().tolist()
    row, column = changed[0]
    offsets = (*places[row], column)[-expected.ndim :] if expected.ndim else ()
    place = f"[{','.join(str(sum(pair)) for pair in zip(rows.slice.box.start, offsets, strict=True))}]"
    ours, theirs = ours.double(), theirs.double()
    size = float((theirs - ours).norm() / ours.norm())
    values = f"is {theirs[row, column]:.9g} on the server and {ours[row, column]:.9g} in the checkpoint"
    if rows.count == len(changed) == 1:
        return f"one weight differs: {place} {values}", size
    if rows.count == len(numbers):
        extent = f"{len(changed):,} of {expected.numel():,} weights differ"
    else:
        extent = f"{rows.count:,} of {matrices[..., 0].numel():,} rows differ"
    return f"{extent}, by about {100 * size:.3g}% of their norm; {place} {values}", size


def _kind(name: str) -> str:
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", name)


def _in_order(name: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(6), name)
