"""Chooses the size of a micro-batch, by a rough model of how long a step's passes take."""

import math
from dataclasses import dataclass

from pitstop.config.schema import Config
from pitstop.controller.preflight.memory.workload import Demand, Workload
from pitstop.trainers.activations import UNPLANNED_TOKENS, Budget
from pitstop.trainers.footprint import Footprint

_MOST_TOKENS = 32_768  # of several sequences; more gain nothing
# A pass costs as much as so many more tokens would: for adding up gradients, and between ranks for moving weights.
_OVERHEAD, _OVERHEAD_OF_RANKS = 1024, 4096
_RECOMPUTING = 1 / 3  # of a pass, for all layers
_AS_GOOD = 1.02


@dataclass(frozen=True)
class Row:
    """Describes one rank's part of the fullest micro-batch, under some limit on its tokens."""

    limit: int
    tokens: int
    targets: int
    work: float  # what the step computes, as a multiple of the least, where a prompt is computed in several rows


@dataclass(frozen=True)
class Passes:
    """Holds the rows that a run could have, from the smallest."""

    config: Config
    footprint: Footprint
    rows: list[Row]

    def demand(self) -> Demand:
        """Returns the bytes that the activations need."""
        activations, checkpointing = self.footprint.activations, self.config.trainer.gradient_checkpointing
        first, ideal = self.rows[0], self.best(room=2**62)
        least = activations.nbytes(first.tokens, first.targets, 0 if checkpointing is False else activations.layers)
        wanted = max(least, self.nbytes(ideal, room=2**62))
        return Demand(least, wanted, wanted)

    def best(self, room: int) -> Row:
        """Returns the smallest row that is as fast as any that fits. The first must fit."""
        fitting = [row for row in self.rows if self.nbytes(row, room) <= room] or self.rows[:1]
        least = min(self.cost(row, room) for row in fitting)
        return next(row for row in fitting if self.cost(row, room) <= _AS_GOOD * least)

    def budget(self, room: int) -> Budget:
        """Returns the limits for the trainer. Short sequences are not packed so long that they must be recomputed."""
        row = self.best(room)
        budget = self._budget(row, room)
        if self.config.trainer.micro_batch_tokens or row != self.rows[0] or self.config.trainer.gradient_checkpointing:
            return budget
        limits = (row.limit, *range(row.limit // 1024 * 1024, UNPLANNED_TOKENS, -1024))
        limit = next((each for each in limits if not budget.recompute(each, each)), min(row.limit, UNPLANNED_TOKENS))
        return Budget(limit, budget.checkpointing, budget.activations, room)

    def recomputed(self, row: Row, room: int) -> int:
        return round(self._budget(row, room).recompute(row.tokens, row.targets) * self.footprint.activations.layers)

    def nbytes(self, row: Row, room: int) -> int:
        return self.footprint.activations.nbytes(row.tokens, row.targets, self.recomputed(row, room))

    def cost(self, row: Row, room: int) -> float:
        """Returns the time of a step's passes, as a multiple of the least that they could take."""
        overhead = _OVERHEAD if self.config.trainer.ranks == 1 else _OVERHEAD_OF_RANKS
        recomputing = _RECOMPUTING * self.recomputed(row, room) / self.footprint.activations.layers
        return row.work * (1 + recomputing + overhead / row.tokens)

    def _budget(self, row: Row, room: int) -> Budget:
        return Budget(row.limit, self.config.trainer.gradient_checkpointing, self.footprint.activations, room)


def rows_of(config: Config, work: Workload, footprint: Footprint, shared: bool) -> list[Row]:
    """Returns the rows that hold whole episodes of the greatest length, or the one that the config asks for."""
    samples, asked = config.rollout.samples if shared else 1, config.trainer.micro_batch_tokens
    cp, in_flight = config.trainer.cp, 1 if footprint.stages == 1 else 2 * footprint.stages
    parts = config.algorithm.mini_batches * (footprint.data_ranks // cp) * in_flight
    episodes = math.ceil(config.rollout.prompts * config.rollout.samples / parts)
    rows: list[Row] = []
    group = work.prompt + samples * work.reply
    for count in range(1, episodes + 1):
        tokens = math.ceil((math.ceil(count / samples) * work.prompt + count * work.reply) / cp)
        if rows and tokens > (asked or max(_MOST_TOKENS, min(group, 2 * work.longest) // cp)):
            break
        prompts = math.ceil(samples / count) * work.prompt
        if count < samples or count % samples == 0 or count == episodes:  # rows end between groups where they can
            targets = math.ceil(count * work.reply / cp)
            rows.append(Row(asked or tokens, tokens, targets, (prompts + samples * work.reply) / group))
    return rows[-1:] if asked else rows
