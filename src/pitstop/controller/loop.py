"""The training loop. Version v is the weights after v steps."""

import asyncio
from collections.abc import Awaitable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pitstop.algorithms.registry import algorithm_of
from pitstop.concurrency import first, together
from pitstop.config.schema import Config
from pitstop.controller.buffer import Buffer
from pitstop.controller.checkpoint import Checkpoints, Position
from pitstop.controller.logprob_check import Baseline, LogprobCheck
from pitstop.controller.metrics import MetricsLogger
from pitstop.controller.train_step import Examples, TrainStep
from pitstop.errors import WorkerError
from pitstop.fleet.pool import Fleet
from pitstop.protocols import Trainer
from pitstop.rollout.episode import Group, is_tied, without_failed
from pitstop.rollout.failures import check_failures
from pitstop.rollout.pool import RolloutPool
from pitstop.tasks.data.dataset import in_training_order
from pitstop.tasks.task import Task

T = TypeVar("T")
_ENGINES_GRACE_S = 3.0  # for a refit to finish once the loop is halting, since the engines may be dying too


@dataclass
class Controller:
    """Takes a run's steps, and knows at each moment which step the trainer's state belongs to."""

    config: Config
    trainer: Trainer
    fleet: Fleet
    pool: RolloutPool
    checkpoints: Checkpoints
    logger: MetricsLogger
    _last_whole: Position = field(default_factory=Position)  # after the last step whose updates have all been applied
    _torn: bool = False  # the next step failed after some of its updates
    _stepping: asyncio.Lock = field(default_factory=asyncio.Lock)
    _halting: asyncio.Event = field(default_factory=asyncio.Event)

    async def run(self, tasks: Sequence[Task], held_out: Sequence[Task], at: Position) -> None:
        config, train_step, timed = self.config, TrainStep(self.config, self.trainer), self.logger.timed
        self._last_whole, probe = at, self.pool.probe(tasks[0])
        baseline = Baseline(row["logprob_gap/mean"] for row in self.logger.folder.rows("metrics"))
        await self._begin(at, held_out)
        async with self._buffer(tasks, at) as buffer:
            for step in range(at.step + 1, config.steps + 1):
                self.logger.begin_step()
                async with LogprobCheck(config, self.trainer, self.fleet, probe, step, baseline) as logprob_check:
                    buffer.admit(served=step - 1)
                    with timed("rollout"):
                        batch = await buffer.take(is_tied, algorithm_of(config).resamples)
                    episodes = [episode for group in batch for episode in group]
                    check_failures(episodes, config.rollout.max_failed)
                    failed, batch = {"episode/failed": sum(each.failed for each in episodes)}, without_failed(batch)
                    async with self._stepping:
                        with timed("train"):
                            await self._unless_halting(self._trainers_turn())
                            with self._moving_to(at := Position(step, buffer.taken), train_step):
                                examples, metrics = await train_step.step(step, batch, logprob_check)
                        await self._finish_step(at, examples, metrics | failed)
                train_step.check_finite()
        await self._end(held_out)

    async def halt(self) -> None:
        """Lets a step that has begun to learn finish, and no other begin. `run` may then be cancelled."""
        self._halting.set()
        await self._stepping.acquire()

    async def save(self) -> int:
        """Writes a checkpoint of the last whole step, once `run` has ended. Returns that step, or 0 if it has none."""
        at = self._last_whole
        await self.checkpoints.written()
        if at.step and not self.checkpoints.has(at):
            if self._torn:
                raise WorkerError(
                    f"step {at.step + 1} failed after some of its updates, so the weights belong to no step; the same "
                    "command goes on from the newest checkpoint"
                )
            self.logger.write()
            await self._trainers_turn()
            await self.checkpoints.take(at)
            self.checkpoints.seal()
            await self.checkpoints.written()
        return at.step if self.checkpoints.has(at) else 0

    async def _begin(self, at: Position, held_out: Sequence[Task]) -> None:
        await self.fleet.attach(await self.trainer.address())
        if at.step:
            await self._trainers_turn()  # restoring takes the room of a step
            await self.checkpoints.restore(at)
        await self._refit(at.step)  # whatever the engines started with, they now serve the trainer's weights
        self.logger.folder.published()
        if not at.step:
            await self._evaluate(held_out, 0)

    async def _finish_step(self, at: Position, examples: Examples, metrics: dict[str, Any]) -> None:
        """Writes the step's rows even if its refit fails, because a checkpoint of it can still be saved."""
        try:
            if self._checkpoint_due(at.step):
                with self.logger.timed("checkpoint"):
                    await self.checkpoints.take(at)
            with self.logger.timed("refit"):
                metrics |= await self._refit(at.step)
        finally:
            counts = {"replicas": len(self.fleet.replicas), "tasks/left_out": len(self.pool.left_out)}
            self.logger.stepped(at.step, examples, metrics | counts)
        self.checkpoints.seal()
        self.pool.stepped()

    async def _end(self, held_out: Sequence[Task]) -> None:
        await self._evaluate(held_out, self.config.steps)
        async with self._stepping:
            with self.logger.timed("save"), self.logger.folder.model() as path:
                await self.checkpoints.written()
                await self._unless_halting(self._trainers_turn())
                await self.trainer.save(path)
            self.logger.folder.finish(self.config.steps)

    def _buffer(self, tasks: Sequence[Task], at: Position) -> Buffer[Group]:
        return Buffer(
            in_training_order(tasks, self.config.seed),
            self.pool.play,
            prompts=self.config.rollout.prompts,
            steps=self.config.steps,
            max_staleness=self.config.algorithm.max_staleness,
            step=at.step,
            taken=at.prompts,
        )

    @contextmanager
    def _moving_to(self, position: Position, train_step: TrainStep) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._torn = train_step.moved
            raise
        self._last_whole = position

    async def _unless_halting(self, call: Awaitable[T]) -> T:
        """Awaits a call to the engines, which a loop that is halting gives only a moment more."""

        async def give_up() -> T:
            await self._halting.wait()
            await asyncio.sleep(_ENGINES_GRACE_S if self.fleet.replicas else 0)
            raise WorkerError("the run is ending")

        return await first([call, give_up()])

    def _checkpoint_due(self, step: int) -> bool:
        every = self.config.checkpoint_every
        return every > 0 and (step % every == 0 or step == self.config.steps)

    async def _trainers_turn(self) -> None:
        await self.fleet.hold()
        if self.config.cluster.colocate:
            await self.fleet.release()

    async def _refit(self, version: int) -> dict[str, Any]:
        with self.logger.timed("refit", "refit/publish_s"):
            await self.trainer.publish(version)
        refit = await self._unless_halting(self.fleet.refit(version))
        return {f"refit/{name}": value for name, value in vars(refit).items()}

    async def _evaluate(self, tasks: Sequence[Task], step: int) -> None:
        if tasks:
            with self.logger.timed("evaluate"):
                episodes = [group[0] for group in await together(map(self.pool.greedy, tasks)) if group]
                check_failures(episodes, self.config.rollout.max_failed)
                if episodes:
                    self.logger.evaluated(step, episodes, left_out=len(tasks) - len(episodes))
