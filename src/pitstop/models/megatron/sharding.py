"""Works out which boxes of checkpoint tensors one tensor-parallel rank's parameter holds."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.families import Split
from pitstop.refit.layout.boxes import Box


class RowRange(NamedTuple):
    """Maps consecutive rows of a parameter, from `row` on, to one box of a checkpoint tensor."""

    row: int
    name: str
    shape: tuple[int, ...]  # of the whole checkpoint tensor
    box: Box


def row_ranges(
    split: Split, names: Sequence[str], local: tuple[int, ...], model: Architecture, rank: int, ranks: int
) -> Iterator[RowRange]:
    """Yields a parameter's ranges. `local` is its shape on this rank, and rows that are in no range are padding."""
    rows, *rest = local
    if split is Split.WHOLE:
        yield RowRange(0, names[0], local, Box.whole(local))
    elif split is Split.COLUMNS:
        yield RowRange(0, names[0], (rows, local[1] * ranks), Box.at((0, rank * local[1]), local))
    else:
        # Each rank has an equal stretch of the rows that all have between them. `at` counts from this rank's first.
        at = -rank * rows
        for source, height, start, length in _stacking(split, len(names), rows, model, ranks):
            first, last = max(at, 0), min(at + length, rows)
            if first < last:
                shape = (height, *rest)
                yield RowRange(
                    first, names[source], shape, Box.whole(shape).along(0, start + first - at, start + last - at)
                )
            at += length


def _stacking(
    split: Split, sources: int, rows: int, model: Architecture, ranks: int
) -> list[tuple[int, int, int, int]]:
    """Lists the rows of all ranks from top to bottom, as (index of the source, its height, first row in it, rows)."""
    if split is Split.VOCABULARY:
        heights, turns = [model.vocabulary], 1
    elif split is Split.ROWS:
        heights, turns = [rows * ranks // sources] * sources, ranks
    else:
        heights, turns = [n * model.head_size for n in (model.heads, model.kv_heads, model.kv_heads)], model.kv_heads
    return [
        (source, height, turn * height // turns, height // turns)
        for turn in range(turns)
        for source, height in enumerate(heights)
    ]
