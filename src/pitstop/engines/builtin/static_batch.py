"""Places a batch's rows in the decoder's cache, padded on the left, with room on the right."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from pitstop.engines.builtin.batch import Prefill
from pitstop.engines.builtin.decoder import Decoder, Shape


@dataclass(frozen=True)
class _Row:
    """Says where one sequence's keys and values lie."""

    parts: list[torch.Tensor]  # the cache that holds it, as in Prefill
    slot: int
    end: int  # the column after its last token
    length: int


class StaticBatch:
    """Implements `Batch` on the decoder's static cache.

    A row that leaves only vacates its slot. Rows move when others join, or when another shape is needed. The decoder
    has one cache, so only one batch may advance; the scheduler merges each new one into it.
    """

    def __init__(self, decoder: Decoder, prefill: Prefill) -> None:
        parts, width = prefill.parts, prefill.mask.shape[1]
        self._decoder, self.logits = decoder, prefill.logits[prefill.rows]
        self._rows = [_Row(parts, slot, width, prefill.lengths[slot]) for slot in prefill.rows]
        self._shape: Shape | None = None  # none while a row has no slot of its own in the decoder

    def advance(self, tokens: Sequence[int]) -> None:
        shape = self._decoder.shape_for(len(self._rows), max(row.length for row in self._rows) + 1)
        if self._shape is None or self._shape.slots != shape.slots or self._rows[0].end == self._shape.width:
            self._move_to(shape)
        slots, lengths = [row.slot for row in self._rows], [row.length for row in self._rows]
        self.logits = self._decoder.advance(slots, tokens, lengths, column=self._rows[0].end)
        self._rows = [_Row(row.parts, row.slot, row.end + 1, row.length + 1) for row in self._rows]

    def keep(self, rows: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._rows))):
            self._rows, self.logits = [self._rows[row] for row in rows], self.logits[list(rows)]
            if len(set(rows)) < len(rows):
                self._shape = None

    def merge(self, other: Self) -> None:
        self._rows += other._rows
        self._shape, self.logits = None, torch.cat([self.logits, other.logits])

    def _move_to(self, shape: Shape) -> None:
        end, device = max(row.length for row in self._rows), self.logits.device
        runs = [list(run) for _, run in itertools.groupby(self._rows, lambda row: id(row.parts))]
        sources = [(run[0], torch.tensor([row.slot for row in run], device=device)) for run in runs]
        parts = self._decoder.lay_out(shape)
        for index, part in enumerate(parts):
            # Copies first: the old layout and the new one may be the same memory.
            taken = [row.parts[index][slots, :, max(0, row.end - end) : row.end] for row, slots in sources]
            part.zero_()  # the mask hides the rest, but would not hide a NaN
            first = 0
            for rows in taken:
                part[first : first + len(rows), :, end - rows.shape[2] : end] = rows
                first += len(rows)
        self._shape, self._rows = shape, [_Row(parts, slot, end, row.length) for slot, row in enumerate(self._rows)]
