"""Defines the messages between the controller and a trainer rank."""

import msgspec

from pitstop.protocols import Example, Role, Trajectory


class Info(msgspec.Struct):
    """Describes a trainer that has started."""

    address: str  # the publisher's
    shares_prefix: bool


class Forward(msgspec.Struct):
    """Asks for the logprob or value of each sampled token, with no gradient."""

    micro_batches: list[list[Trajectory]]
    role: Role


class ForwardBackward(msgspec.Struct):
    """Asks for the gradient of the loss to be added to what has accumulated."""

    micro_batches: list[list[Example]]
    role: Role


class OptimStep(msgspec.Struct):
    """Asks for an optimizer step on the accumulated gradient."""

    lr: float
    role: Role


class Publish(msgspec.Struct):
    """Asks for the policy's weights to be published as this version."""

    version: int


class Folder(msgspec.Struct):
    """Names the folder to save to, or to restore from."""

    folder: str
