"""Finds the tokens that sequences have in common at their starts."""

from collections.abc import Iterator, Sequence


def by_prefix(sequences: Sequence[Sequence[int]]) -> Iterator[tuple[int, int]]:
    """Each sequence's index, and how many leading tokens it has in common with the one given before it.

    They come in dictionary order, in which no earlier sequence has more in common with one than its neighbour has.
    """
    previous: Sequence[int] = ()
    for index in sorted(range(len(sequences)), key=lambda index: tuple(sequences[index])):
        yield index, _common(previous, sequences[index])
        previous = sequences[index]


def _common(first: Sequence[int], second: Sequence[int]) -> int:
    differences = (place for place, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))
