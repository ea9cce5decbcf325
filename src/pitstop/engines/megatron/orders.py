"""What rank 0 tells every rank of its replica to do. Batches go by number."""

import msgspec

from pitstop.protocols import Attach, Commit


class Prefill(msgspec.Struct, tag=True):
    batch: int
    contexts: list[list[int]]


class Advance(msgspec.Struct, tag=True):
    batch: int
    tokens: list[int]


class Read(msgspec.Struct, tag=True):
    batch: int
    rows: list[list[int]]


class Keep(msgspec.Struct, tag=True):
    batch: int
    rows: list[int]


class Absorb(msgspec.Struct, tag=True):
    batch: int
    other: int


class Release(msgspec.Struct, tag=True): ...


class Restore(msgspec.Struct, tag=True): ...


Order = Prefill | Advance | Read | Keep | Absorb | Attach | Commit | Release | Restore
