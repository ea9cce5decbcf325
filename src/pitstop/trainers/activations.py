"""Decides how large a micro-batch is, and how much of it is recomputed, from the memory that its activations take."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Self

from pitstop.config.schema import TrainerConfig

UNPLANNED_TOKENS = 4096  # of a micro-batch, where there is no memory plan


@dataclass(frozen=True)
class Activations:
    """Says how many bytes one rank needs for a micro-batch, between the start of its forward pass and its backward.

    A target is a sampled token, for which the head computes logits.
    """

    layers: int
    kept: int  # for each token, by a layer that is not recomputed
    checkpoint: int  # for each token, by a layer that is
    working: int  # for each token, by the one layer that is at work
    logits: int  # for each target, if nothing is recomputed
    chunk_targets: int  # that the head works on at once
    chunk_logits: int  # for each of those
    least: int = 0  # for what else a pass needs, at a time when it has no activations
    margin: float = 1.0  # a factor on the whole

    def nbytes(self, tokens: int, targets: int, recomputed: int) -> int:
        """Returns the peak with so many layers recomputed. If any is, so is the head."""
        layers = tokens * ((self.layers - recomputed) * self.kept + recomputed * self.checkpoint)
        chunk = min(targets, self.chunk_targets)
        head = chunk * self.chunk_logits + (chunk if recomputed else targets) * self.logits
        # The head has finished before a layer's backward pass starts, and the recomputed layers come last in that.
        last = tokens * (recomputed * self.checkpoint + self.kept + self.working)
        return int(self.margin * max(layers + max(head, tokens * self.working), last, self.least))

    def recomputed(self, tokens: int, targets: int, room: int) -> int:
        """Returns the fewest layers to recompute with which the micro-batch fits in `room`, or else all."""
        return bisect_left(range(self.layers), True, key=lambda count: self.nbytes(tokens, targets, count) <= room)


@dataclass(frozen=True)
class Budget:
    """Limits a rank's micro-batches."""

    tokens: int  # of a micro-batch, unless it is one longer sequence
    checkpointing: bool | None = None  # whether layers are recomputed; None is as few as will fit
    activations: Activations | None = None  # None without a memory plan
    room: int = 0  # the bytes that they may take

    @classmethod
    def of(cls, config: TrainerConfig) -> Self:
        return cls(config.micro_batch_tokens or UNPLANNED_TOKENS, config.gradient_checkpointing)

    def recompute(self, tokens: int, targets: int) -> float:
        """Returns the share of the layers that a micro-batch of that size recomputes."""
        if self.checkpointing is not None or not self.activations:
            return float(bool(self.checkpointing))
        return self.activations.recomputed(tokens, targets, self.room) / self.activations.layers

    def halved(self, tokens: int, targets: int) -> Self:
        """Returns a budget for half of what a micro-batch of that size took."""
        room = min(self.room, self.activations.nbytes(tokens, targets, 0)) if self.activations else 0
        return replace(self, tokens=max(1, min(self.tokens, tokens) // 2), room=room // 2)
