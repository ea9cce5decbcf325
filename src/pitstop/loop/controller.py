"""The training loop. Version v is the weights after v steps."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from pitstop.algorithms.catalogue import algorithm_of
from pitstop.config import Config
from pitstop.loop.buffer import Buffer
from pitstop.loop.checkpoints import Checkpoints
from pitstop.loop.fleet import Fleet
from pitstop.loop.journal import Journal
from pitstop.loop.learning import Learning
from pitstop.loop.manifest import Position
from pitstop.loop.proof import Proof
from pitstop.loop.rollouts import Group, is_tied
from pitstop.loop.sampler import Sampler
from pitstop.protocols import Trainer
from pitstop.rpc import together
from pitstop.tasks.dataset import Task, in_training_order


@dataclass
class Controller:
    config: Config
    trainer: Trainer
    fleet: Fleet
    sampler: Sampler
    checkpoints: Checkpoints
    journal: Journal
    _settled: Position | None = None  # what the trainer's state and the run's files agree on; None within a step
    _stepping: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def run(self, tasks: Sequence[Task], held_out: Sequence[Task], at: Position) -> None:
        config, learning, timed = self.config, Learning(self.config, self.trainer), self.journal.timed
        probe = self.sampler.environment.prompt(tasks[0])
        await self._begin(at, held_out)
        async with self._buffer(tasks, at) as buffer:
            for step in range(at.step + 1, config.steps + 1):
                self.journal.begin_step()
                async with Proof(config, self.trainer, self.fleet, probe, step) as proof:
                    buffer.admit(served=step - 1)
                    with timed("rollout"):
                        batch = await buffer.take(is_tied, algorithm_of(config).resamples)
                    async with self._moving_to(at := Position(step, at.prompts + len(batch))):
                        with timed("train"):
                            await self._trainers_turn()
                            lessons, learned = await learning.step(step, batch, proof)
                        if self._checkpoint_due(step):
                            with timed("checkpoint"):
                                await self.checkpoints.take(at)
                        with timed("refit"):
                            refitted = await self._refit(step)
                        self.journal.stepped(step, lessons, learned | refitted)
        await self._end(held_out)

    async def halt(self) -> None:
        """Lets a step that has begun to learn finish, and no other begin."""
        await self._stepping.acquire()

    async def save(self) -> int | None:
        """For after `run` has been cut short. Returns the step that it has a checkpoint of, if it could make one."""
        if (at := self._settled) and at.step:
            await self._trainers_turn()
            await self.checkpoints.take(at)
            self.checkpoints.seal()
        await self.checkpoints.written()
        return at.step if at and self.checkpoints.has(at) else None

    async def _begin(self, at: Position, held_out: Sequence[Task]) -> None:
        await self.checkpoints.restore(at)
        await self.fleet.attach(await self.trainer.address())
        await self._refit(at.step)  # whatever the engines started with, they now serve the trainer's weights
        self.journal.folder.published()
        if not at.step:
            await self._evaluate(held_out, 0)

    async def _end(self, held_out: Sequence[Task]) -> None:
        await self._evaluate(held_out, self.config.steps)
        with self.journal.timed("save"), self.journal.folder.model() as path:
            await self.checkpoints.written()
            await self._trainers_turn()
            await self.trainer.save(path)
        self.journal.folder.finish(self.config.steps)

    def _buffer(self, tasks: Sequence[Task], at: Position) -> Buffer[Group]:
        return Buffer(
            in_training_order(tasks, self.config.seed),
            self.sampler.group,
            prompts=self.config.rollout.prompts,
            steps=self.config.steps,
            max_staleness=self.config.algorithm.max_staleness,
            step=at.step,
            taken=at.prompts,
        )

    @asynccontextmanager
    async def _moving_to(self, position: Position) -> AsyncIterator[None]:
        async with self._stepping:
            self._settled = None
            yield
            self.checkpoints.seal()
            self._settled = position

    def _checkpoint_due(self, step: int) -> bool:
        every = self.config.checkpoint_every
        return every > 0 and (step % every == 0 or step == self.config.steps)

    async def _trainers_turn(self) -> None:
        await self.fleet.hold()
        if self.config.cluster.colocate:
            await self.fleet.release()

    async def _refit(self, version: int) -> dict[str, Any]:
        with self.journal.timed("refit", "refit/publish_s"):
            await self.trainer.publish(version)
        refit = await self.fleet.refit(version)
        return {f"refit/{name}": value for name, value in vars(refit).items()} | {"replicas": len(self.fleet.replicas)}

    async def _evaluate(self, tasks: Sequence[Task], step: int) -> None:
        if tasks:
            with self.journal.timed("evaluate"):
                self.journal.evaluated(step, await together(map(self.sampler.greedy, tasks)))
