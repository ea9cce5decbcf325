"""Places a batch's rows in the decoder's cache, and moves their keys and values to and from the prefix cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from pitstop.engines.builtin.decoder import Decoder, Shape
from pitstop.engines.builtin.model import distinct, padded

_FEW_TOKENS = 16  # padding a row to this many costs less than a pass of its own


@dataclass
class _Row:
    """Says which tokens a slot holds the keys and values of."""

    slot: int
    context: np.ndarray
    shift: int  # of the positions that follow the context
    sampled: list[int] = field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.context) + len(self.sampled)

    @property
    def tokens(self) -> np.ndarray:
        return np.concatenate([self.context, np.array(self.sampled, self.context.dtype)])


class StaticBatch:
    """Implements `Batch` on the decoder's static cache, which has room for one batch at a time.

    Rows lie in the first slots, and end at the same column. One that joins is computed in the next slot, and one that
    leaves gives its slot to the last. All rows move only when they need another width, or another column to end at.

    The batch and the prefix cache trade memory, so each move reads all that it needs of a part before it writes there.
    """

    def __init__(self, decoder: Decoder, contexts: Sequence[np.ndarray], sampled: Sequence[int] = ()) -> None:
        self._decoder, self._prefixes = decoder, decoder.prefixes
        self._rows: list[_Row] = []
        self._shape, self._end = Shape(0, 0), 0  # `_end` is the column after each row's last token
        self._parts = decoder.lay_out(self._shape)
        self.logits: torch.Tensor
        self.join(contexts, sampled)

    def join(self, contexts: Sequence[np.ndarray], sampled: Sequence[int] = ()) -> bool:
        """Computes each distinct context once, from where its cached prefix ends."""
        if self._decoder.budget:
            self._cache([context[:-count] for context, count in zip(contexts, sampled, strict=False) if count])
        unique, of_row = distinct(contexts)
        cached = [self._prefixes.load(context[:-1]) for context in unique]  # the last token is run for its logits
        new = [len(context) - len(places) for context, places in zip(unique, cached, strict=True)]
        order = sorted(range(len(unique)), key=lambda index: -new[index])
        unique, cached, new = [unique[i] for i in order], [cached[i] for i in order], [new[i] for i in order]
        computed_as = np.argsort(order)[of_row].tolist()
        first, longest = len(self._rows), max(map(len, unique))
        self._make_room(len(contexts), longest, cached, new)

        logits = []
        for rows in _passes(new):
            # A row with fewer new tokens computes some cached ones again, because padding would break a window.
            tokens, lengths = padded(unique[rows], new[rows.start]), [len(context) for context in unique[rows]]
            images = self._decoder.model.images_of(unique[rows], new[rows.start])
            logits.append(self._decoder.extend(first + rows.start, tokens, lengths, self._end, images))
        joined = torch.cat(logits)[computed_as]
        self.logits = torch.cat([self.logits, joined]) if first else joined
        self._add_rows(contexts, [first + index for index in computed_as])
        return True

    def advance(self, tokens: Sequence[int]) -> None:
        self._make_room()
        slots, lengths = [row.slot for row in self._rows], [row.length for row in self._rows]
        self.logits = self._decoder.advance(slots, tokens, lengths, [row.shift for row in self._rows], self._end)
        self._end += 1
        for row, token in zip(self._rows, tokens, strict=True):
            row.sampled.append(token)

    def keep(self, rows: Sequence[int], to_cache: Sequence[int] = ()) -> None:
        if len(rows) == len(self._rows):
            return
        finished = [self._rows[row] for row in to_cache]
        self._rows, self.logits = [self._rows[row] for row in rows], self.logits[list(rows)]
        shape = self._shape._replace(slots=self._decoder.shape_for(len(rows), 1).slots)
        self._resize_prefixes(shape)
        self._pack(shape.slots, finished)
        if shape != self._shape:
            self._shape, self._parts = shape, self._decoder.lay_out(shape)

    def routing(self, row: int) -> torch.Tensor:
        return self._parts[-1][self._rows[row].slot, :, self._end - self._rows[row].length : self._end].transpose(0, 1)

    def _cache(self, prompts: Sequence[np.ndarray]) -> None:
        """Computes prompts into the prefix cache, from which each sample of their groups then takes them."""
        if missing := [prompt for prompt in distinct(prompts)[0] if self._prefixes.length(prompt) < len(prompt)]:
            rows = len(self._rows)
            self.join(missing)
            self.keep(range(rows), to_cache=range(rows, len(self._rows)))

    def _add_rows(self, contexts: Sequence[np.ndarray], slots: list[int]) -> None:
        """Adds a row for each context that was computed in the given slot. Those that share one get copies of it."""
        unclaimed, spare = set(slots), max(slots) + 1
        sources: list[int] = []
        for context, slot in zip(contexts, slots, strict=True):
            shift = self._decoder.model.shift_after(context)
            if slot in unclaimed:
                unclaimed.remove(slot)
                self._rows.append(_Row(slot, context, shift))
            else:
                self._rows.append(_Row(spare + len(sources), context, shift))
                sources.append(slot)
        if sources:
            index, start = self._index(sources), self._end - max(map(len, contexts))
            for part in self._parts:
                window = part[:, :, start : self._end]
                window[spare : spare + len(sources)] = window[index]

    def _pack(self, slots: int, finished: Sequence[_Row] = ()) -> None:
        """Moves the rows into the first `slots` slots, and the `finished` ones into the prefix cache."""
        moving = [row for row in self._rows if row.slot >= slots]
        if not moving and not finished:
            return
        vacant = sorted(set(range(slots)) - {row.slot for row in self._rows})
        moves = list(zip(moving, vacant, strict=False))
        from_slots, from_columns, places = self._insert(finished)
        for part, by_token in zip(self._parts, self._decoder.by_token(), strict=True):
            leaving = part[from_slots, :, from_columns]
            for row, slot in moves:
                columns = slice(self._end - row.length, self._end)
                part[slot, :, columns] = part[row.slot, :, columns]
            by_token[places] = leaving
        for row, slot in moves:
            row.slot = slot

    def _insert(self, rows: Sequence[_Row]) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Enters rows in the prefix cache. Returns each new token's slot and column, and its index by token."""
        moves = [np.empty((3, 0), np.int64)]
        for row, (start, places) in zip(rows, self._prefixes.insert([row.tokens for row in rows]), strict=True):
            columns = self._end - row.length + start + np.arange(len(places))
            moves.append(np.stack([np.full_like(places, row.slot), columns, places]))
        slots, columns, places = np.concatenate(moves, axis=1)
        return self._index(slots), self._index(columns), self._decoder.index_of(places)

    def _make_room(
        self, joining: int = 0, longest: int = 0, cached: Sequence[np.ndarray] = (), new: Sequence[int] = ()
    ) -> None:
        """Makes room for one more token in each row, and for `joining` rows of up to `longest` tokens.

        The first of those get their prefixes from the places in `cached`, followed by room for their `new` tokens.
        """
        rows, held = len(self._rows), max((row.length for row in self._rows), default=0)
        needed = max(held, longest)
        shape, old_end = self._decoder.shape_for(rows + joining, needed + 1), self._end
        moves = shape.width != self._shape.width or not needed <= old_end < shape.width
        if not moves and not joining:
            return
        self._pack(rows)
        prefixes = self._prefix_index(cached, new, longest)
        if moves:  # an episode comes back longer than it left, so the next to come back may need room on the left
            self._end = needed if prefixes is None else (needed + shape.width) // 2
        end, old_parts = self._end, self._parts
        self._shape, self._parts = shape, self._decoder.lay_out(shape)
        sources, targets = map(self._decoder.index_of, self._resize_prefixes(shape))
        for old, part, by_token in zip(old_parts, self._parts, self._decoder.by_token(), strict=True):
            if prefixes is not None:
                loaded = by_token.index_select(0, prefixes).unflatten(0, (len(cached), longest))
            if len(sources):
                by_token[targets] = by_token[sources]
            if moves and rows:
                running = old[:rows, :, old_end - held : old_end].clone()
                part[:rows].zero_()[:, :, end - held : end] = running
            part[rows:].zero_()  # the mask hides padding, but would not hide a NaN
            if prefixes is not None:
                part[rows : rows + len(cached), :, end - longest : end] = loaded.transpose(1, 2)

    def _prefix_index(self, cached: Sequence[np.ndarray], new: Sequence[int], width: int) -> torch.Tensor | None:
        """Returns the index by token of what belongs in each column of each row, or None if no row has a prefix.

        Padding and new tokens get some cached token too, which the mask hides or the model overwrites.
        """
        filler = next((places[0] for places in cached if len(places)), None)
        if filler is None:
            return None
        table = np.full((len(cached), width), filler)
        for target, places, count in zip(table, cached, new, strict=True):
            target[width - count - len(places) : width - count] = places
        return self._decoder.index_of(table.ravel())

    def _resize_prefixes(self, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
        return self._prefixes.resize(max(0, self._decoder.budget - math.prod(shape)))

    def _index(self, values: Sequence[int] | np.ndarray) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.logits.device)


def _passes(new: list[int]) -> Iterator[slice]:
    """Splits rows, those with the most new tokens first, so that none is padded to more than twice its own."""
    start = 0
    for row, count in enumerate(new):
        if new[start] > max(2 * count, _FEW_TOKENS):
            yield slice(start, row)
            start = row
    yield slice(start, len(new))
