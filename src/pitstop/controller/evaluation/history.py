"""Says when a run's evaluations are due, and records each. It needs no engine."""

import asyncio
import difflib
import time
from collections.abc import Sequence

from pitstop.config.schema import Config
from pitstop.controller.evaluation.best import BestModel, Save, best_of
from pitstop.controller.metrics import MetricsLogger
from pitstop.errors import InputError
from pitstop.run_folder import Row


class EvalHistory:
    """Knows which steps have been evaluated. It writes each evaluation's row and samples, and keeps the best model."""

    def __init__(self, config: Config, logger: MetricsLogger) -> None:
        self._config, self._logger = config, logger
        self._best = BestModel(logger.folder, config.eval.keep_best)
        self._steps = {row["step"] for row in logger.folder.rows("eval")}

    def is_due(self, step: int) -> bool:
        """Says whether the schedule has an evaluation after so many steps, and that step has no row yet."""
        every = self._config.eval.every
        return (step in (0, self._config.steps) or bool(every and step % every == 0)) and step not in self._steps

    async def record(self, step: int, began: float, metrics: Row, samples: Sequence[Row], save: Save | None) -> Row:
        """Writes an evaluation that `began` at that Unix time, and returns its row. Without `save` it cannot be best.

        The row is written after its model and its samples, so a run that is killed before that evaluates again.
        """
        row = {"step": step} | metrics | {"time/began": began, "time/eval": time.time() - began}
        metric, is_best = self._config.eval.keep_best, False
        if metric and save and (is_best := self._beats_the_best(row, metric)):
            await self._best.add(row, save)
        self._logger.evaluated(row, samples)
        self._steps.add(step)
        if metric:
            await asyncio.to_thread(self._best.settle)
        if metric and is_best:
            self._logger.progress.say(f"best/ now has the model of step {step}, with {metric} {row[metric]:.4g}")
        return row

    def _beats_the_best(self, row: Row, metric: str) -> bool:
        rivals = [*filter(None, [self._best.row()]), row]
        if not any(metric in each for each in rivals):  # such as a detail of a reward, which no plan can foresee
            nearest = ", ".join(difflib.get_close_matches(metric, row, n=3, cutoff=0))
            raise InputError(f"eval.keep_best = {metric!r} is not in the evaluation; the nearest are {nearest}")
        return best_of(rivals, metric) is row
