"""Takes a rehearsal's steps with the built-in loop, and then checks that they proved what they were meant to."""

import sys
from pathlib import Path

import torch
from rich.console import Console

from pitstop.concurrency import RunSync
from pitstop.controller.checkpoint import Position
from pitstop.controller.preflight.plan import Plan
from pitstop.controller.resume.decide import marker_for, rewind
from pitstop.controller.resume.identity import identity
from pitstop.controller.signals import StopSignals
from pitstop.controller.supervisor import Supervisor
from pitstop.errors import PitstopError
from pitstop.models.storage import stored_tensors
from pitstop.report.progress import Progress
from pitstop.run_folder import is_finite

_PHASES = {
    "evaluate": "validation",
    "rollout": "generation and rewards",
    "train": "training",
    "checkpoint": "the checkpoint",
    "refit": "the refit",
}


class RehearsalError(PitstopError):
    """The steps ended, but something went wrong in them that a real run would put up with."""


class Observer(Progress):
    """Shows the steps as a run does, and remembers where they are and what went wrong on the way."""

    def __init__(self, steps: int) -> None:
        super().__init__(steps, Console(highlight=False, force_terminal=sys.stdout.isatty()))
        self.stage = "starting the trainer and the engines, and the first refit"
        self.setbacks: list[str] = []  # such as a lost replica, or a checkpoint that could not be written

    def doing(self, phase: str) -> None:
        super().doing(phase)
        if phase == "save" or self.step == self._steps:
            self.stage = "saving the model" if phase != "evaluate" else "the last validation"
        else:
            self.stage = f"{_PHASES.get(phase, phase)}, after {self.step} of {self._steps} steps"

    def warn(self, line: str) -> None:
        super().warn(line)
        if not line.startswith("warning: "):  # those are about single episodes and updates
            self.setbacks.append(line)


def take_steps(plan: Plan, run: RunSync, observer: Observer) -> None:
    """Carries out the plan as `pitstop train` would, and raises unless all went well."""

    async def supervise(supervisor: Supervisor, at: Position) -> None:
        async with supervisor:
            await supervisor.train(at)

    config, run_identity = plan.config, identity(plan)
    with plan.run_folder() as folder, observer:
        folder.marker = marker_for(plan, run_identity, run, observer.warn)
        at = rewind(config, folder, observer.warn)
        with StopSignals(observer.warn) as signals:
            run(supervise(Supervisor(plan, run_identity.models, folder, observer, signals), at))

    observer.stage = "checking what the steps did"
    if observer.setbacks:
        raise RehearsalError(f"a real run would have gone on, but {observer.setbacks[0]}")
    norms = [row.get("grad_norm") for row in folder.rows("metrics")]
    if not any(is_finite(norm) and norm > 0 for norm in norms):
        raise RehearsalError(
            "no step had a finite gradient other than zero, so nothing would be learned; check any algorithm.loss or "
            "algorithm.advantage of your own"
        )
    if not _differ(Path(config.model), folder.path / "model"):
        raise RehearsalError("there were gradients, but the saved model has the weights that it started with")


def _differ(one: Path, other: Path) -> bool:
    before, after = stored_tensors(one), stored_tensors(other)
    return any(
        not torch.equal(before[name], after[name].to(before[name].dtype)) for name in before.keys() & after.keys()
    )
