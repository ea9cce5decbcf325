"""Plans a run, and carries it out."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from rich.console import Console

from pitstop.concurrency import RunSync, event_loop, first
from pitstop.config.schema import Config
from pitstop.controller.checkpoint import Position
from pitstop.controller.deployment import deploy
from pitstop.controller.preflight.plan import Plan, make_plan
from pitstop.controller.resume.decide import check_folder, has_finished, marker_for, rewind
from pitstop.controller.resume.identity import Identity, identity
from pitstop.controller.signals import StopSignals
from pitstop.controller.supervisor import Supervisor
from pitstop.report.progress import Progress
from pitstop.report.streams import forgiving_streams
from pitstop.run_folder import RunFolder
from pitstop.tasks.rewards.function import Source


def check(asked: Config, run: RunSync, rewards: Sequence[Source] = ()) -> Plan:
    """Does what `pitstop check` does: plans the run, and says what `train` would do with its folder."""
    with closing(make_plan(asked, run, rewards)) as plan:
        check_folder(_printed(plan), run, print)
    return plan


def train(asked: Config, rewards: Sequence[Source] = ()) -> Path:
    """Plans the run, carries it out or resumes it, and returns the folder of the trained model."""
    with forgiving_streams(), event_loop() as run, closing(make_plan(asked, run, rewards)) as plan:
        config = _printed(plan).config
        # A notebook gets plain lines. Its kernel sets FORCE_COLOR, which rich would take for a terminal.
        console = Console(highlight=False, force_jupyter=False, force_terminal=sys.stdout.isatty())
        run_identity = identity(plan)
        with RunFolder(config, plan.model.tokenizer) as folder, Progress(config.steps, console) as progress:
            folder.marker = marker_for(plan, run_identity, run, progress.warn)
            if not has_finished(config, folder.marker, progress.say):
                at = rewind(config, folder, progress.warn)
                with StopSignals(progress.warn) as signals:
                    run(_supervise(plan, run_identity, folder, progress, signals, at))
            progress.say(f"the trained model is in {folder.path / 'model'}")
    return folder.path / "model"


def _printed(plan: Plan) -> Plan:
    for label, text in plan.summary.items():
        print(f"{label:<9} {text}", flush=True)
    return plan


async def _supervise(
    plan: Plan, run_identity: Identity, folder: RunFolder, progress: Progress, signals: StopSignals, at: Position
) -> None:
    async def supervise() -> None:
        async with deploy(plan, folder.logs) as deployment:
            await Supervisor(plan, run_identity.models, deployment, folder, progress, signals).run(at)

    await first([supervise(), signals.forced_stop()])
