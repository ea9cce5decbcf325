"""Takes a run from one step to the next: its batch, its checkpoint, its refit and its rows."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from pitstop.algorithms.registry import algorithm_of
from pitstop.concurrency import cancel
from pitstop.controller.buffer import Buffer, Schedule
from pitstop.controller.checkpoint import Checkpoints, Position
from pitstop.controller.logprob_check import Baseline, LogprobCheck
from pitstop.controller.metrics import MetricsLogger, Stopwatch, trainer_metrics
from pitstop.controller.preflight.length import how_to_go_on
from pitstop.controller.preflight.plan import Plan, Pool
from pitstop.controller.skipped_steps import SkippedSteps
from pitstop.controller.train_step import TrainStep
from pitstop.controller.watchdog import Watchdog
from pitstop.errors import InputError, WorkerError
from pitstop.fleet.pool import Fleet
from pitstop.messages import Role
from pitstop.protocols import Trainer
from pitstop.rollout.episode import Group, is_tied

T = TypeVar("T")
_ENGINES_GRACE_S = 3.0  # for a refit to finish once the run is ending, since the engines may be dying too


@dataclass
class OpenStep:
    """Holds all that goes into the rows of a step, until they are written."""

    training: TrainStep
    stopwatch: Stopwatch
    metrics: dict[str, Any] = field(default_factory=lambda: {"episode/failed": 0})
    prompts: int = 0  # that the user's own loop has sampled
    took_batch: bool = False

    @property
    def has_begun(self) -> bool:
        return bool(self.took_batch or self.training.examples or any(self.training.norms.values()))


class Steps:
    """Knows at each moment which step the trainer's state belongs to, and which version the engines serve.

    Version v is the weights after v steps. A refit that runs in the background overlaps the next step until its first
    update. If it reads the live weights, or the engines share the trainer's memory, the two take turns instead.

    Verbs that are called at once take turns too, in the order of their calls. Only rollouts of given tasks overlap.
    """

    def __init__(
        self,
        plan: Plan,
        trainer: Trainer,
        fleet: Fleet,
        pool: Pool,
        watchdog: Watchdog,
        checkpoints: Checkpoints,
        logger: MetricsLogger,
        at: Position,
    ) -> None:
        self._config, self._tasks = plan.config, plan.tasks
        self._trainer, self._fleet, self._pool = trainer, fleet, pool
        self._watchdog, self._checkpoints, self._logger = watchdog, checkpoints, logger
        self.at = at  # after the last step whose updates have all been applied
        self.served = -1
        baseline = Baseline(row.get("logprob_gap/mean", 0.0) for row in logger.folder.rows("metrics"))
        probe, images = pool.probe(plan.tasks[0])
        self._logprob_check = LogprobCheck(plan.config, trainer, fleet, probe, baseline, images) if probe else None
        self._skipped = SkippedSteps(plan.config)
        self._buffer: Buffer[Group] | None = None  # a user's own loop may do without
        self._refitting: asyncio.Task[None] | None = None
        self._unlogged: OpenStep | None = None  # it has ended, and its rows wait for its refit
        self._streamed = self._engines_wait = False
        self._saved_step: int | None = at.step  # the step whose weights need no checkpoint
        self._turn, self._closed = asyncio.Lock(), False
        self._verb: asyncio.Task[Any] | None = None  # the last that `in_turn` or `to_the_end` has started
        self._rollouts: set[asyncio.Future[None]] = set()  # one for each that is in flight
        self.current = self._new_step()

    async def begin(self) -> None:
        """Restores the trainer, and refits the engines with its weights, whatever they started with."""
        await self._watchdog.engines(self._fleet.attach(await self._watchdog.trainer(self._trainer.address())))
        await self._restore()
        await self._watchdog.trainer(self._trainer.publish(self.at.step))
        await self._watchdog.engines(self._serve())
        self._logger.folder.published()
        self.current = self._new_step()

    async def next_batch(self) -> list[Group]:
        """Waits for this step's batch of the run's tasks."""
        config, step = self._config, self.at.step + 1
        if step > config.steps:
            raise InputError(f"the run has taken its {config.steps} steps; {how_to_go_on(config)} to go on")
        if self.current.took_batch:
            raise InputError(f"step {step} has had its batch; `refit` ends the step, or give `rollout` some tasks")
        if not self._buffer:
            self._buffer = Buffer(self._tasks, self._pool.play, is_tied, self._schedule(), self.at)
        self._buffer.admit(self.served)
        batch = await self._buffer.take(step)
        self.current.took_batch = True
        return batch

    async def in_turn(self, verb: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Carries out a verb after the earlier ones. Once it has begun, it goes on even if the caller is cancelled."""
        await self._take_turn()
        self._verb = task = asyncio.create_task(verb())
        task.add_done_callback(lambda _: self._turn.release())
        return await asyncio.shield(task)

    @asynccontextmanager
    async def engines_turn(self) -> AsyncIterator[None]:
        """Holds up later verbs. It first waits until the engines serve a version that the step may learn from."""
        await self._take_turn()
        try:
            self._watchdog.check()
            if not self._config.algorithm.max_staleness:
                await self.refitted()
            if self._engines_wait:
                if self.current.has_begun:
                    why = "cluster.colocate" if self._config.cluster.colocate else "streamed refits"
                    other = "cluster.colocate=false" if self._config.cluster.colocate else "refit.mode=staged"
                    raise InputError(
                        f"with {why}, the engines wait from a step's first use of the trainer to its `refit`; "
                        f"sample before that, or set {other}"
                    )
                await self._watchdog.engines(self._serve())
            yield
        finally:
            if self._verb and not self._verb.done():
                self._verb.add_done_callback(lambda _: self._turn.release())
            else:
                self._turn.release()

    async def to_the_end(self, rest: Coroutine[Any, Any, T]) -> T:
        """Carries out the rest of a verb in `engines_turn`. It goes on, and keeps the turn, if that is cancelled."""
        self._verb = task = asyncio.create_task(rest)
        return await asyncio.shield(task)

    @asynccontextmanager
    async def overlapping_rollout(self) -> AsyncIterator[None]:
        """Lets later verbs go on beside a rollout, unless they would take the engines from it."""
        if self._closed or self._streamed or not self._config.algorithm.max_staleness:
            async with self.engines_turn():
                pass
        self._rollouts.add(ended := asyncio.get_running_loop().create_future())
        try:
            yield
        finally:
            self._rollouts.remove(ended)
            ended.set_result(None)

    async def train(self, call: Callable[[TrainStep], Coroutine[Any, Any, T]]) -> T:
        """Makes a call that needs the trainer's models, once the engines have made way for it."""
        await self._trainers_turn()
        with self.current.stopwatch.timed("train"):
            return await self._watchdog.trainer(call(self.current.training))

    async def update(self, lr: float | None, model: Role) -> float:
        await self.refitted()
        self._saved_step = None
        return await self.train(lambda step: step.optim_step(lr, model))

    async def refitted(self) -> None:
        """Waits for the refit that runs in the background, if there is one."""
        if self._refitting and not self._refitting.done():
            with self.current.stopwatch.timed("refit"):
                await self._unless_ending(asyncio.wait([self._refitting]))
        if self._refitting:
            self._refitting.result()

    async def end_step(self, wait: bool) -> None:
        """Makes the step whole, takes its checkpoint if one is due, and refits the engines."""
        await self.refitted()
        step, every = self._close_step(), self._config.checkpoint_every
        if "time/train" in step.stopwatch.times:
            with step.stopwatch.timed("train"):  # a GPU may still be at the optimizer's step
                usage = await self._watchdog.trainer(self._trainer.usage())
            step.metrics |= trainer_metrics(usage, step.stopwatch.times["time/train"])
        if every and (self.at.step % every == 0 or self.at.step == self._config.steps):
            with step.stopwatch.timed("checkpoint"):
                await self._trainers_turn()  # the step may have had no use for the trainer
                await self._watchdog.trainer(self._checkpoints.take(self.at))
        await self._refit(step, wait)
        self.current.stopwatch = Stopwatch(self._logger.progress)
        self._skipped.check(step.training)

    async def save_model(self, folder: Path) -> None:
        with self._logger.folder.model(folder) as partial:
            await self.save_weights(partial)
        self._saved_step = self.at.step + self.current.training.moved

    async def save_weights(self, folder: Path) -> None:
        await self.refitted()
        await self._watchdog.trainer(self._checkpoints.written())
        await self.train(lambda _: self._trainer.save(folder))

    async def end(self) -> None:
        """Ends a run that had no error. It writes a checkpoint, unless the model is saved and none is wanted."""
        await self.in_turn(self.refitted)
        if self.current.training.moved:
            self._close_step()
            self._log()
        await self.close()
        if self._config.checkpoint_every or self._saved_step != self.at.step:
            await self.save_last()

    async def close(self) -> None:
        """Drops the samples in flight, any verb and any refit, and refuses further verbs."""
        self._closed = True
        await cancel(*filter(None, (self._verb, self._refitting)))
        if self._logprob_check:
            await self._logprob_check.close()
        if self._buffer:
            await self._buffer.close()

    async def save_last(self, keep_updates: bool = False) -> int:
        """Writes the rows and a checkpoint of the last whole step, and returns that step or 0. Call `close` first.

        With `keep_updates`, a step that was cut short after an update counts as whole.
        """
        await self._watchdog.trainer_idle()
        self._log()
        if keep_updates and self.current.training.moved:
            self._close_step()
            self._log()
        await self._watchdog.trainer(self._checkpoints.written())
        at = self.at
        if at.step and not self._checkpoints.has(at):
            if self.current.training.moved:
                raise WorkerError(
                    f"step {at.step + 1} failed after some of its updates, so the weights belong to no step; the same "
                    "command goes on from the newest checkpoint"
                )
            if self._config.cluster.colocate:
                await self._make_way()
            await self._watchdog.trainer(self._checkpoints.take(at))
            self._checkpoints.seal()
            await self._watchdog.trainer(self._checkpoints.written())
        return at.step if self._checkpoints.has(at) else 0

    async def _restore(self) -> None:
        if self.at.step:
            await self.train(lambda _: self._checkpoints.restore(self.at))

    def _schedule(self) -> Schedule:
        config = self._config
        staleness, resamples = config.algorithm.max_staleness, algorithm_of(config).resamples
        return Schedule(config.rollout.prompts, config.steps, staleness, resamples, config.seed, config.data.shuffle)

    def _new_step(self, rollouts: Sequence[Sequence[Group]] = ()) -> OpenStep:
        training = TrainStep(self._config, self._trainer, self.at.step + 1, self._logprob_check, rollouts)
        return OpenStep(training, Stopwatch(self._logger.progress))

    def _close_step(self) -> OpenStep:
        step, number = self.current, self.at.step + 1
        if self._buffer and not step.took_batch:
            self._buffer.skip(number)
        self.at = self._buffer.position(number) if self._buffer else replace(self.at, step=number)
        self._unlogged, self.current = step, self._new_step(step.training.hand_over())
        if self._logger.folder.marker.finished:  # the folder's model is no longer the newest
            self._logger.folder.finish(0)
        return step

    async def _take_turn(self) -> None:
        await self._turn.acquire()
        if self._closed:
            self._turn.release()
            raise InputError("the run has ended; its verbs work only inside `async with pitstop.start(...)`")

    async def _trainers_turn(self) -> None:
        if (self._streamed or self._config.cluster.colocate) and not self._engines_wait:
            await self.refitted()
            if self._rollouts:
                await asyncio.wait(self._rollouts)
            await self._unless_ending(self._make_way(patient=True))

    async def _make_way(self, patient: bool = False) -> None:
        if patient:
            await self._fleet.await_starters()
        await self._fleet.hold()
        self._engines_wait = True
        if self._config.cluster.colocate:
            await self._fleet.release()

    async def _refit(self, step: OpenStep, wait: bool) -> None:
        """Publishes the step that has ended. Its rows are written once the engines serve it."""
        with step.stopwatch.timed("refit"):
            await self._unless_ending(self._fleet.hold())
            with step.stopwatch.timed("refit", "refit/publish_s"):
                await self._watchdog.trainer(self._trainer.publish(self.at.step))
            self._engines_wait = False
            if wait:
                await self._unless_ending(self._serve())
        step.stopwatch.stop()
        if wait:
            self._log()
        else:
            self._refitting = self._watchdog.in_background(self._serve_and_log())

    async def _serve(self) -> None:
        """Refits the engines with the published version, and in an asynchronous run starts more prompts."""
        refit = await self._fleet.refit(version := self.at.step)
        if self._unlogged:
            self._unlogged.metrics |= {f"refit/{name}": value for name, value in vars(refit).items()}
        self.served, self._streamed, self._engines_wait = version, refit.mode == "streamed", False
        if self._logprob_check:
            await self._logprob_check.probe()
        if self._buffer and self._config.algorithm.max_staleness:  # or an evaluation would share their batches
            self._buffer.admit(version)

    async def _serve_and_log(self) -> None:
        await self._serve()
        self._log()

    def _log(self) -> None:
        """Writes the rows of the step that has ended, and then lets its checkpoint be finished."""
        if step := self._unlogged:
            self._unlogged = None
            step.stopwatch.stop()
            counts = self._counts() | {"tasks/left_out": len(self._pool.left_out)}
            self._logger.stepped(step.training, step.metrics | counts | step.stopwatch.times)
            self._pool.stepped()
        self._logger.write()
        self._checkpoints.seal()

    def _counts(self) -> dict[str, float]:
        return {"replicas": len(self._fleet.replicas)}

    async def _unless_ending(self, call: Coroutine[Any, Any, T]) -> T:
        return await self._watchdog.engines(call, _ENGINES_GRACE_S if self._fleet.replicas else 0.0)
