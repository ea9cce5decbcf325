"""Ends a run whose updates are skipped step after step."""

import math
from pathlib import Path

from pitstop.algorithms.registry import is_own
from pitstop.config.schema import Config
from pitstop.controller.train_step import TrainStep
from pitstop.errors import PitstopError
from pitstop.messages import Role

MAX_SKIPPED_STEPS = 3


class NotFiniteError(PitstopError):
    """Step after step, a model has had no update that was finite."""


class SkippedSteps:
    """Counts, for each model, the steps in a row whose updates were all skipped for not being finite."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._steps: dict[Role, int] = {"policy": 0, "value": 0}

    def check(self, step: TrainStep) -> None:
        """Counts a step that has ended, and raises NotFiniteError after several such steps."""
        for role, norms in step.norms.items():
            if any(0 < norm < math.inf for norm in norms):  # an update without a gradient does not end the row
                self._steps[role] = 0
            elif not all(map(math.isfinite, norms)):
                self._steps[role] += 1
        roles = [role for role, steps in self._steps.items() if steps >= MAX_SKIPPED_STEPS]
        if not roles:
            return
        models = " and the ".join(f"{role} model" for role in roles)
        keys = " or ".join("algorithm.value_lr" if role == "value" else "trainer.lr" for role in roles)
        advice = f"run the command again with a lower {keys}"
        if "policy" in roles and is_own(loss := self._config.algorithm.loss):
            advice = f"mend any division by zero, logarithm of zero or overflow in {loss}, or {advice}"
        if self._config.dtype == "float16":
            advice += ". If the model's activations are too large for float16, start a new run with dtype = bfloat16"
        raise NotFiniteError(
            f"for {MAX_SKIPPED_STEPS} steps in a row, the gradient, loss or outputs of the {models} were not finite. "
            f"None of those updates was applied. To go on with the next prompts, {advice}. If the weights had already "
            f"diverged, first remove the newest folders in {Path(self._config.out, 'checkpoints')} to go back further."
        )
