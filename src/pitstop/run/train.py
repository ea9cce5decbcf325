"""Carries out a plan."""

import asyncio
import os
import secrets
from collections.abc import Coroutine
from typing import Any

from rich.console import Console

from pitstop import rpc
from pitstop.errors import WorkerError
from pitstop.loop.controller import Controller
from pitstop.loop.rollouts import Sampler
from pitstop.models import download_model
from pitstop.protocols import Launcher
from pitstop.refit import RefitError
from pitstop.report.folder import RunFolder
from pitstop.report.progress import Progress
from pitstop.run.plan import Plan
from pitstop.run.workers import Workers


def train(plan: Plan, console: Console) -> None:
    model = download_model(plan.config.model)
    with RunFolder(plan.config, plan.model.tokenizer) as folder, Progress(plan.config.steps, console) as progress:
        progress.say(f"starting the trainer and the engine; logs are in {folder.logs}")
        asyncio.run(_launch(plan, model, folder, progress))
        progress.say(f"the trained model is in {folder.path / 'model'}")


async def _launch(plan: Plan, model: str, folder: RunFolder, progress: Progress) -> None:
    token = os.environ.get(rpc.TOKEN_VARIABLE) or secrets.token_hex(16)
    async with plan.launcher(folder.logs) as launcher, rpc.session() as session:
        workers = Workers(plan, model, launcher, session, token)
        await _supervised(_control(plan, workers, folder, progress), launcher, folder)


async def _control(plan: Plan, workers: Workers, folder: RunFolder, progress: Progress) -> None:
    config = plan.config
    rendezvous = folder.logs / "rendezvous"
    rendezvous.unlink(missing_ok=True)
    try:
        trainer, fleet = await workers.start(f"file://{rendezvous}")
        sampler = Sampler(fleet, plan.chat, plan.rewards, config.rollout, config.seed)
        await Controller(config, trainer, fleet, sampler, folder, progress).run(plan.tasks, plan.held_out)
    finally:
        rendezvous.unlink(missing_ok=True)


async def _supervised(work: Coroutine[Any, Any, None], launcher: Launcher, folder: RunFolder) -> None:
    """Runs `work` until it ends or a worker dies. A death is the better explanation of a call that failed with it."""
    working, watching = asyncio.create_task(work), asyncio.create_task(launcher.failure())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done() and isinstance(error := working.exception(), WorkerError | RefitError):
            await asyncio.wait([watching], timeout=3)
            if not watching.done():
                raise WorkerError(f"{error}\nThe workers' logs are in {folder.logs}.")
        await (watching if watching.done() else working)
    finally:
        working.cancel()
        watching.cancel()
        await asyncio.gather(working, watching, return_exceptions=True)
