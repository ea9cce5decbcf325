"""Defines an array whose rows differ in length."""

from collections.abc import Sequence
from typing import Self

import numpy as np
from numpy.typing import ArrayLike


class Ragged:
    """Holds rows of int32 end to end. It has a length and takes slices of rows, as an array does."""

    def __init__(self, values: ArrayLike, lengths: ArrayLike) -> None:
        self.values, self.lengths = np.asarray(values, np.int32), np.asarray(lengths, np.int32)
        if self.lengths.ndim != 1 or (self.lengths < 0).any() or self.values.shape != (self.lengths.sum(),):
            raise ValueError(f"the lengths of a ragged array's rows must add up to its {self.values.size} values")

    @classmethod
    def of(cls, rows: Sequence[np.ndarray]) -> Self:
        return cls(np.concatenate(rows) if rows else [], list(map(len, rows)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        return cls(np.concatenate([part.values for part in parts]), np.concatenate([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: slice) -> Self:
        start, lengths = self.lengths[: rows.start or 0].sum(), self.lengths[rows.start : rows.stop]
        return type(self)(self.values[start : start + lengths.sum()], lengths)
