"""What the controller sends to a trainer rank."""

import msgspec

from pitstop.protocols import Example, Role, Trajectory


class Info(msgspec.Struct):
    address: str  # the publisher's
    shares_prefix: bool


class Forward(msgspec.Struct):
    micro_batches: list[list[Trajectory]]
    role: Role


class ForwardBackward(msgspec.Struct):
    micro_batches: list[list[Example]]
    role: Role


class OptimStep(msgspec.Struct):
    lr: float
    role: Role


class Publish(msgspec.Struct):
    version: int


class Folder(msgspec.Struct):
    folder: str
