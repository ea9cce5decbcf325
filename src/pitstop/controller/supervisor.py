"""Sees a run through: starts its workers, goes back to a checkpoint when the trainer is lost, saves when it ends."""

import asyncio
import functools
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from pitstop.concurrency import first, together
from pitstop.controller import loop
from pitstop.controller.admin import admin_server
from pitstop.controller.checkpoint import Checkpoints, Position
from pitstop.controller.deployment import deploy
from pitstop.controller.metrics import MetricsLogger
from pitstop.controller.preflight.plan import Plan
from pitstop.controller.resume.decide import rewind
from pitstop.controller.run import Run
from pitstop.controller.signals import StopSignals
from pitstop.controller.steps import Steps
from pitstop.controller.supervised import SupervisedLogger, SupervisedSteps
from pitstop.controller.watchdog import Watchdog
from pitstop.errors import InputError, TerminatedError, UnreachableError, WorkerError
from pitstop.fleet.monitor import HealthMonitor
from pitstop.fleet.pool import Fleet
from pitstop.fleet.trainer_group import Restarts, TrainerGroup, TrainerLostError
from pitstop.models.digest import ModelDigest, folder_digests
from pitstop.report.progress import Progress
from pitstop.report.trackers import Trackers
from pitstop.run_folder import RunFolder

T = TypeVar("T")


class _RefitsFailingError(WorkerError):
    """No replica can take the trainer's weights. The trainer can still save before it is restarted."""


class Supervisor:
    """Keeps the engines and rollout workers going while it is entered, and gives a `Run` for each trainer."""

    def __init__(
        self, plan: Plan, models: Mapping[str, ModelDigest], folder: RunFolder, progress: Progress, signals: StopSignals
    ) -> None:
        self._plan, self._config, self._models = plan, plan.config, models
        self._folder, self._progress, self._say, self._signals = folder, progress, progress.warn, signals
        self._monitors: list[HealthMonitor] = []  # of the engines, and of the teacher's
        self._engines = AsyncExitStack()  # closing it stops the monitors, and the replicas that the run started
        self._trainer_group: TrainerGroup | None = None

    async def __aenter__(self) -> Self:
        workers = "the trainer and the engine" if self._config.generates else "the trainer"
        self._progress.say(f"starting {workers}; logs are in {self._folder.logs}")
        async with AsyncExitStack() as stack:
            await stack.enter_async_context(self._signals.cancelling_if_forced())
            self._deployment = await stack.enter_async_context(deploy(self._plan, self._folder.logs))
            await stack.enter_async_context(self._engines)
            self._trainer_group = await self._unless_stopped(self._start())
            self._fleet, *teachers = [monitor.fleet for monitor in self._monitors] or [Fleet()]
            if self._monitors:
                await stack.enter_async_context(admin_server(self._folder.path, self._monitors[0], self._deployment))
            pool = self._plan.pool(self._fleet, next(iter(teachers), None), self._folder.logs, self._say)
            await stack.enter_async_context(pool)
            self._pool = pool
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, *error: Any) -> None:
        await self._stack.__aexit__(*error)

    async def train(self, at: Position) -> None:
        """Runs the built-in loop. After a lost trainer it starts another, and goes on from the newest checkpoint."""
        restarts = Restarts(self._config.cluster.restarts)
        while True:
            try:
                async with self.run(at) as run:
                    return await loop.train(run)
            except (TrainerLostError, UnreachableError) as error:
                if self._signals.received or not restarts.take(self._progress.step):
                    raise
                self._say(f"{error}\nthe trainer is lost; restarting it ({restarts.used} of {restarts.most})")
            await self._unless_stopped(self._fleet.detach(release=bool(self._config.cluster.colocate)))
            self._trainer_group, at = None, rewind(self._config, self._folder, self._say)

    @asynccontextmanager
    async def run(self, at: Position, own_loop: bool = False) -> AsyncIterator[Run]:
        """Gives a run that goes on from `at`. Whatever ends it early, its last whole step is saved if that can be.

        Only the user knows how many updates a step of their `own_loop` has, so there any update makes the step whole.
        """
        if not self._trainer_group:
            self._trainer_group = await self._unless_stopped(self._start_again("model", self._deployment.start_trainer))
        group = self._trainer_group
        endings = [self._stop_signal(), _refit_failure(self._fleet), *(each.failure() for each in self._monitors)]
        generates = self._config.generates
        steps_class, logger_class = (Steps, MetricsLogger) if generates else (SupervisedSteps, SupervisedLogger)
        async with AsyncExitStack() as stack:
            watchdog = await stack.enter_async_context(Watchdog(group, endings))
            trackers = stack.enter_context(Trackers(self._config, at.step, self._say))
            logger = logger_class(self._folder, self._progress, trackers, self._pool.multi_turn)
            checkpoints = Checkpoints(self._folder, group.trainer, self._config.keep_checkpoints, self._say)
            await stack.enter_async_context(checkpoints)
            steps = steps_class(self._plan, group.trainer, self._fleet, self._pool, watchdog, checkpoints, logger, at)
            stack.push_async_callback(steps.close)
            try:
                await steps.begin()
                yield Run(self._plan, steps, self._pool, watchdog, logger)
                await steps.end()
            except TrainerLostError:
                await steps.close()
                await checkpoints.salvage()
                raise
            except _RefitsFailingError as error:
                await self._save(steps, checkpoints, own_loop, ending=False)
                await group.process.stop()
                raise TrainerLostError(str(error)) from None
            except BaseException:
                if not self._signals.forced:
                    await self._save(steps, checkpoints, own_loop, ending=True)
                raise

    async def _unless_stopped(self, call: Awaitable[T]) -> T:
        return await first([self._signals.stop(), call])

    async def _start(self) -> TrainerGroup:
        deployment, sections = self._deployment, [name for name in ("engine", "teacher") if getattr(self._plan, name)]
        # A trainer loads its weights onto the GPU before it offloads them, into memory that the engines then take.
        offloads = self._config.trainer.offload and self._plan.placement.overlaps
        early = await deployment.start_trainer() if offloads else None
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

    async def _stop_signal(self) -> NoReturn:
        try:
            await self._signals.stop()
        except TerminatedError:
            self._progress.say("saving once the trainer has finished any step; a second Ctrl-C ends at once")
            for monitor in self._monitors:  # the engines may have got the same signal
                monitor.ending = True
            raise

    async def _save(self, steps: Steps, checkpoints: Checkpoints, own_loop: bool, ending: bool) -> None:
        """Writes a checkpoint of the last whole step. Every early ending of a live trainer comes here."""
        for monitor in self._monitors:
            monitor.ending = ending
        try:
            await steps.close()
            if ending:  # they may be half dead, and stopping them frees a shared GPU without their help
                await self._engines.aclose()
            step = await steps.save_last(keep_updates=own_loop)
        except Exception as error:  # it must not hide what ended the run
            self._say(f"could not save a last checkpoint: {error}")
            if isinstance(error, TrainerLostError):
                await checkpoints.salvage()
            return
        if step:
            self._progress.say(f"step {step} is saved" + ("; the same command goes on from there" if ending else ""))


async def _refit_failure(fleet: Fleet) -> NoReturn:
    try:
        await fleet.refit_failure()
    except UnreachableError as error:
        raise _RefitsFailingError(str(error)) from None
