"""Defines the commands that rank 0 sends to every rank of its replica. A batch is named by its number."""

import msgspec

from pitstop.inspection import Inspect
from pitstop.messages import Attach, Commit


class StartBatch(msgspec.Struct, tag=True):
    """Prefills contexts as a new batch."""

    batch: int
    contexts: list[list[int]]
    sampled: int = 0  # the most tokens by which a context goes beyond its prompt


class Advance(msgspec.Struct, tag=True):
    """Appends one token to each row."""

    batch: int
    tokens: list[int]


class Extend(msgspec.Struct, tag=True):
    """Appends several tokens to each row, to score them."""

    batch: int
    rows: list[list[int]]


class Keep(msgspec.Struct, tag=True):
    """Keeps only these rows. Keeping none ends the batch."""

    batch: int
    rows: list[int]


class Merge(msgspec.Struct, tag=True):
    """Appends the rows of another batch, which ends that one."""

    batch: int
    other: int


class ReleaseWeights(msgspec.Struct, tag=True):
    """Frees the weights' memory."""


class RestoreWeights(msgspec.Struct, tag=True):
    """Allocates the weights' memory again, for a commit to fill."""


Command = StartBatch | Advance | Extend | Keep | Merge | Attach | Commit | Inspect | ReleaseWeights | RestoreWeights
