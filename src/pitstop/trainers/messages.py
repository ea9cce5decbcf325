"""Defines the messages between the controller and a trainer rank.

A pass over a batch takes three kinds of message, which carry the number of their call. `Enqueue` brings a rank its
micro-batches, a few MiB at a time. Once every rank has all of its own, `Forward` or `ForwardBackward` runs them.
`Fetch` then reads the outputs, also a few MiB at a time.
"""

import msgspec

from pitstop.messages import LossSpec, Role
from pitstop.trainers.packing import Packing
from pitstop.trajectory import Example

OUT_OF_MEMORY = (
    "the trainer ran out of GPU memory. See whether another process has taken some, and compare with `pitstop check`. "
    "Lower cluster.gpu_memory_gib to plan with less, or lower trainer.micro_batch_tokens, set "
    "trainer.gradient_checkpointing = true or trainer.lora_rank, shorten rollout.max_tokens, or raise trainer.ranks"
)


class Place(msgspec.Struct, frozen=True):
    """Says where a rank stands in its backend's parallel layout."""

    data_rank: int  # which share of a batch it works on; the ranks with one share get the same micro-batches
    has_outputs: bool = True  # in a pipeline, only the last stage has


class Info(msgspec.Struct):
    """Describes a rank that has started."""

    address: str  # the publisher's
    packing: Packing
    place: Place
    scales_loss: bool = False  # as float16 needs


class Enqueue(msgspec.Struct):
    """Adds micro-batches to a call. A call's first message drops whatever an earlier call left."""

    call: int
    micro_batches: list[list[Example]]  # each example is one segment; an image has its data only once in a call


class Forward(msgspec.Struct):
    """Asks for the logprob or value of each sampled token, with no gradient."""

    call: int
    role: Role
    temperature: float


class ForwardBackward(msgspec.Struct):
    """Asks for the gradient of the loss to be added to what has accumulated."""

    call: int
    role: Role
    loss: LossSpec
    recompute: list[float]  # `MicroBatch.recompute` for each micro-batch in turn, which is the same on every rank
    loss_scale: float = 1.0  # multiplies the loss


class Passed(msgspec.Struct):
    """Answers `Forward` and `ForwardBackward`."""

    out_of_memory: bool = False  # if so, the rank has dropped the gradients of all its models, and can go on
    finite: bool = True  # the gradient of this rank's loss, where it enters the model


class Fetch(msgspec.Struct):
    """Asks for a range of a call's outputs, which has a value for each sampled token in the order of `Enqueue`."""

    call: int
    start: int
    stop: int


class OptimStep(msgspec.Struct):
    """Asks for an optimizer step on the accumulated gradient."""

    lr: float
    role: Role
    loss_scale: float = 1.0  # of the passes that made the gradient


class Publish(msgspec.Struct):
    """Asks for the policy's weights to be published as this version."""

    version: int


class Folder(msgspec.Struct):
    """Names the folder to save to, or to restore from."""

    folder: str
