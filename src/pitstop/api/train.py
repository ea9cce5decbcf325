"""Carries out `pitstop.train`, `pitstop.start` and `pitstop check`, which all begin by planning the run."""

import sys
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from pitstop.concurrency import RunSync, event_loop
from pitstop.config.schema import Config
from pitstop.controller.checkpoint import Position
from pitstop.controller.evaluation.best import BestModel
from pitstop.controller.preflight.plan import Plan, make_plan
from pitstop.controller.preflight.summary import labelled
from pitstop.controller.resume.decide import check_folder, has_finished, marker_for, rewind
from pitstop.controller.resume.identity import Identity, identity
from pitstop.controller.run import Run
from pitstop.controller.signals import StopSignals
from pitstop.controller.supervisor import Supervisor
from pitstop.report.progress import Progress
from pitstop.report.streams import forgiving_streams
from pitstop.run_folder import BEST, RunFolder
from pitstop.tasks.rewards.function import Source


def check(asked: Config, run: RunSync, rewards: Sequence[Source] = (), gpus: int = 0) -> Plan:
    """Plans the run, and says what `train` would do with its folder."""
    with closing(make_plan(asked, run, rewards, gpus)) as plan:
        check_folder(_printed(plan), run, print)
    return plan


def train(asked: Config, rewards: Sequence[Source] = ()) -> Path:
    """Carries out or resumes the run with the built-in loop, and returns the folder of the trained model."""

    async def supervise(supervisor: Supervisor, at: Position) -> None:
        async with supervisor:
            await supervisor.train(at)

    with event_loop() as run, _opened(asked, run, rewards) as opened:
        if not has_finished(opened.plan.config, opened.folder.marker, opened.progress.say):
            with opened.supervised() as (supervisor, at):
                run(supervise(supervisor, at))
        opened.progress.say(f"the trained model is in {opened.folder.path / 'model'}")
        if best := BestModel(opened.folder, None).row():
            opened.progress.say(f"the best model, that of step {best['step']}, is in {opened.folder.path / BEST}")
    return opened.folder.path / "model"


@asynccontextmanager
async def start(asked: Config, rewards: Sequence[Source] = ()) -> AsyncIterator[Run]:
    """Starts or resumes the run on the caller's event loop, and gives its verbs."""
    with (
        event_loop() as run,
        _opened(asked, run, rewards) as opened,
        opened.supervised() as (supervisor, at),
    ):
        async with supervisor, supervisor.run(at, own_loop=True) as verbs:
            yield verbs


@dataclass(frozen=True)
class _OpenedRun:
    """Holds a planned run whose folder is locked, and is known to hold no other run."""

    plan: Plan
    identity: Identity
    folder: RunFolder
    progress: Progress

    @contextmanager
    def supervised(self) -> Iterator[tuple[Supervisor, Position]]:
        """Takes the folder back to its newest checkpoint. Until it is left, a signal asks the run to save and stop."""
        at = rewind(self.plan.config, self.folder, self.progress.warn)
        with StopSignals(self.progress.warn) as signals:
            yield Supervisor(self.plan, self.identity.models, self.folder, self.progress, signals), at


@contextmanager
def _opened(asked: Config, run: RunSync, rewards: Sequence[Source]) -> Iterator[_OpenedRun]:
    with forgiving_streams(), closing(make_plan(asked, run, rewards)) as plan:
        config, run_identity = _printed(plan).config, identity(plan)
        # A notebook gets plain lines. Its kernel sets FORCE_COLOR, which rich would take for a terminal.
        console = Console(highlight=False, force_jupyter=False, force_terminal=sys.stdout.isatty())
        with plan.run_folder() as folder, Progress(config.steps, console) as progress:
            folder.marker = marker_for(plan, run_identity, run, progress.warn)
            yield _OpenedRun(plan, run_identity, folder, progress)


def _printed(plan: Plan) -> Plan:
    for label, text in plan.summary.items():
        print(labelled(label, text), flush=True)
    return plan
