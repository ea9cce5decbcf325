"""Plans a run, and carries it out."""

import asyncio
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from pitstop.config import Config
from pitstop.report.folder import RunFolder
from pitstop.report.progress import Progress
from pitstop.run.event_loop import Run, event_loop
from pitstop.run.identity import identity
from pitstop.run.plan import Plan, make_plan
from pitstop.run.supervisor import Supervisor
from pitstop.run.workers import hired
from pitstop.tasks.reward_function import Source


def check(asked: Config, run: Run, rewards: Sequence[Source] = ()) -> Plan:
    plan = make_plan(asked, run, rewards)
    for label, text in plan.summary.items():
        print(f"{label:<9} {text}", flush=True)
    return plan


def train(asked: Config, rewards: Sequence[Source] = ()) -> Path:
    """Returns the folder of the trained model."""
    with event_loop() as run:
        plan = check(asked, run, rewards)
        config, names = plan.config, [reward.name for reward in plan.rewards]
        folder = RunFolder(config, identity(config, plan.tasks, names), plan.model.tokenizer)
        # A notebook gets plain lines. Its kernel sets FORCE_COLOR, which rich would take for a terminal.
        console = Console(highlight=False, force_jupyter=False, force_terminal=sys.stdout.isatty())
        with folder, Progress(config.steps, console) as progress:
            if folder.finished == config.steps:
                progress.say(f"this run has already taken its {config.steps} steps; raise steps=... to go on")
            else:
                run(_supervise(plan, folder, progress))
            progress.say(f"the trained model is in {folder.path / 'model'}")
    return folder.path / "model"


async def _supervise(plan: Plan, folder: RunFolder, progress: Progress) -> None:
    async with hired(plan, folder.logs) as workers:
        supervisor = Supervisor(plan, workers, folder, progress)
        if threading.current_thread() is threading.main_thread():
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, supervisor.terminate.set)
        await supervisor.run()
