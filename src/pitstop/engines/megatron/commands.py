"""What rank 0 tells every rank of its replica to do. Batches go by number."""

import msgspec

from pitstop.protocols import Attach, Commit


class StartBatch(msgspec.Struct, tag=True):
    batch: int
    contexts: list[list[int]]


class Advance(msgspec.Struct, tag=True):
    batch: int
    tokens: list[int]


class Extend(msgspec.Struct, tag=True):
    batch: int
    rows: list[list[int]]


class Keep(msgspec.Struct, tag=True):
    batch: int
    rows: list[int]


class Merge(msgspec.Struct, tag=True):
    batch: int
    other: int


class ReleaseWeights(msgspec.Struct, tag=True): ...


class RestoreWeights(msgspec.Struct, tag=True): ...


Command = StartBatch | Advance | Extend | Keep | Merge | Attach | Commit | ReleaseWeights | RestoreWeights
