"""Holds what supervised fine-tuning does otherwise than RL. The loop, the verbs and the supervisor are the same.

Its episodes come from the data, so a step ends without a refit, and a validation is a forward pass.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pitstop.concurrency import together
from pitstop.controller.buffer import Schedule
from pitstop.controller.evaluation.sets import by_set
from pitstop.controller.metrics import MetricsLogger
from pitstop.controller.steps import OpenStep, Steps
from pitstop.controller.train_step import TrainStep
from pitstop.run_folder import Row
from pitstop.tasks.task import Task

_VALIDATED_AT_ONCE = 1024  # rows

Tally = tuple[float, int]  # a row's summed loss, and its learned tokens


class SupervisedSteps(Steps):
    """Takes the steps of a run that has no engines."""

    async def begin(self) -> None:
        await self._restore()
        self.served, self.current = self.at.step, self._new_step()

    async def validation_loss(self, tasks: Sequence[Task]) -> Row:
        """Returns the policy's loss on the rows, all together and by set."""
        tallies: list[Tally] = []
        for start in range(0, len(tasks), _VALIDATED_AT_ONCE):
            some = tasks[start : start + _VALIDATED_AT_ONCE]
            groups = await self._watchdog.engines(together(self._pool.play(task, task.id) for task in some))
            examples = [group[0].example() for group in groups if group]
            logprobs = iter(await self._watchdog.trainer(self._trainer.forward(examples)) if examples else ())
            tallies += [_tally(next(logprobs)) if group else (0.0, 0) for group in groups]
        await self._watchdog.trainer(self._trainer.usage())  # or the next step's throughput would count these passes
        return by_set(tallies, tasks, _validated)

    def _schedule(self) -> Schedule:
        """Has the next batch rendered while this one trains. No row can be stale, since no model has sampled it."""
        return replace(super()._schedule(), max_staleness=1)

    async def _refit(self, step: OpenStep, wait: bool) -> None:
        self.served = self.at.step
        self._log()

    def _counts(self) -> Row:
        return {"epoch": self.at.prompts / len(self._tasks)}


class SupervisedLogger(MetricsLogger):
    """Logs a step's loss where RL logs its rewards and its episodes."""

    def stepped(self, step: TrainStep, metrics: dict[str, Any]) -> None:
        examples = step.counted().values()
        row = {"step": step.number, "samples": len(examples)}
        row |= _loss([_tally(example.old) for example in examples if example.old is not None])
        self._log_step(row | step.update_metrics() | {key: v for key, v in metrics.items() if key != "episode/failed"})


def _tally(logprobs: np.ndarray) -> Tally:
    return -float(logprobs.sum(dtype=float)), len(logprobs)


def _loss(tallies: Sequence[Tally]) -> Row:
    """Returns the tokens and their mean loss, which is left out if it is not finite."""
    total, tokens = sum(loss for loss, _ in tallies), sum(count for _, count in tallies)
    return {"tokens": tokens} | ({"loss": total / tokens} if tokens and np.isfinite(total) else {})


def _validated(tallies: Sequence[Tally]) -> Row:
    rendered = sum(count > 0 for _, count in tallies)
    return {"tasks": rendered, "left_out": len(tallies) - rendered} | _loss(tallies)
