"""Sees a run through: starts its workers, goes back to a checkpoint when the trainer is lost, saves when it ends."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any, NoReturn

from pitstop.errors import InputError, PitstopError, TerminatedError, UnreachableError, WorkerError
from pitstop.loop.checkpoints import Checkpoints, newest_whole
from pitstop.loop.controller import Controller
from pitstop.loop.fleet import Fleet
from pitstop.loop.journal import Journal
from pitstop.loop.manifest import Position
from pitstop.loop.sampler import Sampler
from pitstop.loop.squad import Squad, TrainerLostError
from pitstop.loop.warden import Warden
from pitstop.report.folder import RunFolder
from pitstop.report.progress import Progress
from pitstop.report.trackers import Trackers
from pitstop.rpc import first, together
from pitstop.run.door import open_door
from pitstop.run.plan import Plan
from pitstop.run.workers import Workers


class Supervisor:
    def __init__(self, plan: Plan, workers: Workers, folder: RunFolder, progress: Progress) -> None:
        self._plan, self._config, self._workers = plan, plan.config, workers
        self._folder, self._progress, self._say = folder, progress, progress.warn
        self._wardens: list[Warden] = []  # of the engines, and of the teacher's
        self.terminate = asyncio.Event()

    async def run(self) -> None:
        at = self._rewind()
        self._progress.say(f"starting the trainer and the engine; logs are in {self._folder.logs}")
        async with AsyncExitStack() as stack:
            squad: Squad | None = await first([self._terminated(), self._start(stack)])
            await stack.enter_async_context(open_door(self._folder.path, self._wardens[0], self._workers))
            restarts, most = itertools.count(1), self._config.cluster.restarts
            while True:
                try:
                    squad = squad or await first([self._terminated(), self._workers.squad()])
                    with Trackers(self._config, at.step, self._say) as trackers:
                        return await self._train(squad, at, trackers)
                except (TrainerLostError, UnreachableError) as error:
                    if (restart := next(restarts)) > most:
                        raise
                    self._say(f"{error}\nthe trainer is lost; restarting it ({restart} of {most})")
                await self._wardens[0].fleet.detach(release=self._config.cluster.colocate)
                squad, at = None, self._rewind()

    def _rewind(self) -> Position:
        at, path = newest_whole(self._folder.path, self._say), self._folder.path
        if (reached := max(at.step, self._folder.finished)) > self._config.steps:
            raise InputError(f"the run in {path} has already taken {reached} steps, and steps = {self._config.steps}")
        if self._folder.finished and not at.step:
            raise InputError(
                f"the run in {path} has finished and has no checkpoint to go on from; to train its model further, set "
                f"model={path / 'model'} and another out=..."
            )
        if undone := self._folder.rewind(at.step):
            self._say(f"{undone} steps have no checkpoint and will be taken again; their rows are now in logs/")
        if at.step:
            self._progress.say(f"resuming from the checkpoint of step {at.step}")
        return at

    async def _start(self, stack: AsyncExitStack) -> Squad:
        workers, sections = self._workers, ["engine", "teacher"] if self._plan.teacher else ["engine"]
        # Engines that take turns with the trainer size themselves by what it leaves.
        early = await workers.squad() if self._plan.placement.take_turns else None
        starting: list[Awaitable[Any]] = [*map(workers.replicas, sections), *([] if early else [workers.squad()])]
        started = await together(starting)
        for section, members in zip(sections, started, strict=False):
            fleet = Fleet([member.replica for member in members], has_weights=section == "teacher")
            self._wardens.append(
                warden := await stack.enter_async_context(Warden(fleet, self._config.cluster, self._say))
            )
            for member in members:
                warden.keep(member)
        return early or started[-1]

    async def _train(self, squad: Squad, at: Position, trackers: Trackers) -> None:
        plan, (fleet, *teachers) = self._plan, (warden.fleet for warden in self._wardens)
        sampler = Sampler(self._config, fleet, teachers[0] if teachers else None, plan.environment, plan.rewards)
        journal = Journal(self._folder, self._progress, trackers, multi_turn=not plan.environment.plain)
        async with Checkpoints(self._folder, squad.trainer, self._config.keep_checkpoints, self._say) as checkpoints:
            controller = Controller(self._config, squad.trainer, fleet, sampler, checkpoints, journal)
            endings = [
                self._terminated(controller.halt),
                fleet.impasse(),
                *(warden.failure() for warden in self._wardens),
            ]
            try:
                await squad.watching(first([controller.run(plan.tasks, plan.held_out, at), *endings]))
            except TrainerLostError:
                await checkpoints.salvage()
                raise
            except PitstopError:
                await self._save(squad, controller)
                raise

    async def _save(self, squad: Squad, controller: Controller) -> None:
        try:
            if step := await squad.watching(controller.save()):
                self._progress.say(f"step {step} is saved; the same command goes on from there")
        except WorkerError as error:
            self._say(f"could not save a last checkpoint: {error}")

    async def _terminated(self, halt: Callable[[], Awaitable[None]] | None = None) -> NoReturn:
        await self.terminate.wait()
        if halt:
            self._progress.say("stopping at the end of any step that is being learned")
            await halt()
        raise TerminatedError("stopped by SIGTERM")
