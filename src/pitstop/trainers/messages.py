"""What the controller sends to a trainer rank."""

import msgspec

from pitstop.protocols import Example


class Accumulate(msgspec.Struct):
    micro_batches: list[list[Example]]
    batch_tokens: int  # sampled tokens on all ranks
    version: int


class Update(msgspec.Struct):
    lr: float


class Publish(msgspec.Struct):
    version: int


class Save(msgspec.Struct):
    folder: str
