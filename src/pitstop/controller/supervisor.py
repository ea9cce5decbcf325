"""Sees a run through: starts its workers, goes back to a checkpoint when the trainer is lost, saves when it ends."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from pitstop.concurrency import cancel, first, together
from pitstop.controller.admin import admin_server
from pitstop.controller.checkpoint import Checkpoints, Position
from pitstop.controller.deployment import Deployment
from pitstop.controller.loop import Controller
from pitstop.controller.metrics import MetricsLogger
from pitstop.controller.preflight.plan import Plan
from pitstop.controller.resume.decide import rewind
from pitstop.controller.signals import StopSignals
from pitstop.errors import InputError, TerminatedError, UnreachableError, WorkerError
from pitstop.fleet.monitor import HealthMonitor
from pitstop.fleet.pool import Fleet
from pitstop.fleet.trainer_group import Restarts, TrainerGroup, TrainerLostError
from pitstop.models.digest import ModelDigest, folder_digests
from pitstop.report.progress import Progress
from pitstop.report.trackers import Trackers
from pitstop.rollout.pool import RolloutPool
from pitstop.run_folder import RunFolder

T = TypeVar("T")


class _RefitsFailingError(WorkerError):
    """No replica can take the trainer's weights. The trainer can still save before it is restarted."""


class Supervisor:
    """Runs a Controller on the deployment's workers, and a new one from a checkpoint after each lost trainer."""

    def __init__(
        self,
        plan: Plan,
        models: Mapping[str, ModelDigest],
        deployment: Deployment,
        folder: RunFolder,
        progress: Progress,
        signals: StopSignals,
    ) -> None:
        self._plan, self._config, self._models, self._deployment = plan, plan.config, models, deployment
        self._folder, self._progress, self._say, self._signals = folder, progress, progress.warn, signals
        self._monitors: list[HealthMonitor] = []  # of the engines, and of the teacher's
        self._engines = AsyncExitStack()  # closing it stops the monitors, and the replicas that the run started

    async def run(self, at: Position) -> None:
        self._progress.say(f"starting the trainer and the engine; logs are in {self._folder.logs}")
        async with self._engines:
            trainer_group: TrainerGroup | None = await self._unless_stopped(self._start())
            fleet, *teachers = (monitor.fleet for monitor in self._monitors)
            async with (
                admin_server(self._folder.path, self._monitors[0], self._deployment),
                self._plan.rollout_pool(fleet, next(iter(teachers), None), self._folder.logs, self._say) as pool,
            ):
                restarts = Restarts(self._config.cluster.restarts)
                while True:
                    try:
                        trainer_group = trainer_group or await self._unless_stopped(
                            self._start_again("model", self._deployment.start_trainer)
                        )
                        with Trackers(self._config, at.step, self._say) as trackers:
                            return await self._train(trainer_group, pool, at, trackers)
                    except (TrainerLostError, UnreachableError) as error:
                        if self._signals.received or not restarts.take(self._progress.step):
                            raise
                        self._say(f"{error}\nthe trainer is lost; restarting it ({restarts.used} of {restarts.most})")
                    await self._unless_stopped(self._monitors[0].fleet.detach(release=self._config.cluster.colocate))
                    trainer_group, at = None, rewind(self._config, self._folder, self._say)

    async def _unless_stopped(self, call: Awaitable[T]) -> T:
        return await first([self._signals.stop(), call])

    async def _start(self) -> TrainerGroup:
        deployment, sections = self._deployment, ["engine", "teacher"] if self._plan.teacher else ["engine"]
        # Engines that take turns with the trainer size themselves by what it leaves.
        early = await deployment.start_trainer() if self._plan.placement.take_turns else None
        starting: list[Awaitable[Any]] = [
            *map(deployment.start_replicas, sections),
            *([] if early else [deployment.start_trainer()]),
        ]
        started = await together(starting)
        for section, replicas in zip(sections, started, strict=False):
            fleet = Fleet([managed.replica for managed in replicas], has_weights=section == "teacher")
            monitor = await self._engines.enter_async_context(HealthMonitor(fleet, self._config.cluster, self._say))
            self._monitors.append(monitor)
            for managed in replicas:
                if fleet.has_weights and managed.replica.process:  # no refit replaces what it loads
                    managed.start = functools.partial(self._start_again, "teacher.model", managed.start)
                monitor.add(managed)
        return early or started[-1]

    async def _start_again(self, key: str, start: Callable[[], Awaitable[T]]) -> T:
        """Starts a worker that loads the model which `key` names, provided that this is still the run's model."""
        await self._check_model(key)
        started = await start()
        await self._check_model(key)  # it may have been overwritten while the worker loaded it
        return started

    async def _check_model(self, key: str) -> None:
        was = self._models[key]
        folder = Path(self._deployment.folders[was.name])
        now = ModelDigest(was.name, was.revision, await asyncio.to_thread(folder_digests, folder))
        if parts := was.differences(now):
            raise InputError(
                f"a lost worker cannot start again: since the run began, {key} in {folder} has changed in its "
                f"{', '.join(parts)}. Put the original back, or set {key}= to a copy of it, and resume the run"
            )

    async def _train(self, trainer_group: TrainerGroup, pool: RolloutPool, at: Position, trackers: Trackers) -> None:
        plan, fleet = self._plan, self._monitors[0].fleet
        logger = MetricsLogger(self._folder, self._progress, trackers, pool.multi_turn)
        async with Checkpoints(
            self._folder, trainer_group.trainer, self._config.keep_checkpoints, self._say
        ) as checkpoints:
            controller = Controller(self._config, trainer_group.trainer, fleet, pool, checkpoints, logger)
            running = asyncio.create_task(controller.run(plan.tasks, plan.held_out, at))
            endings = [self._signals.stop(), _refit_failure(fleet), *(monitor.failure() for monitor in self._monitors)]
            try:
                # An ending must not cancel the loop inside a call to the trainer, which only some ranks may have got.
                await trainer_group.watching(first([asyncio.shield(running), *endings]))
            except TrainerLostError:
                await cancel(running)
                await checkpoints.salvage()
                raise
            except _RefitsFailingError as error:
                await self._save(trainer_group, controller, running, ending=False)
                await trainer_group.process.stop()
                raise TrainerLostError(str(error)) from None
            except Exception as error:
                if isinstance(error, TerminatedError):
                    self._progress.say("saving once the trainer has finished any step; a second Ctrl-C ends at once")
                await self._save(trainer_group, controller, running, ending=True)
                raise
            finally:
                await cancel(running)

    async def _save(
        self, trainer_group: TrainerGroup, controller: Controller, running: asyncio.Task[None], ending: bool
    ) -> None:
        """Stops the loop, and writes a checkpoint of the last whole step. Every ending of a live trainer comes here."""

        async def save() -> int:
            await controller.halt()
            await cancel(running)
            if ending:  # they may be half dead, and stopping them frees a shared GPU without their help
                await self._engines.aclose()
            return await controller.save()

        for monitor in self._monitors:
            monitor.ending = ending
        try:
            step = await trainer_group.watching(save())
        except Exception as error:  # it must not hide what ended the run
            self._say(f"could not save a last checkpoint: {error}")
            if isinstance(error, TrainerLostError):
                await controller.checkpoints.salvage()
            return
        if step:
            self._progress.say(f"step {step} is saved" + ("; the same command goes on from there" if ending else ""))


async def _refit_failure(fleet: Fleet) -> NoReturn:
    try:
        await fleet.refit_failure()
    except UnreachableError as error:
        raise _RefitsFailingError(str(error)) from None
