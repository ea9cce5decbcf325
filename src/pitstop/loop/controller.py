"""The training loop. Version v is the weights after v steps."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pitstop.algorithms.advantages import group_advantages
from pitstop.algorithms.schedule import lr_factor
from pitstop.config import Config
from pitstop.loop.buffer import Buffer
from pitstop.loop.fleet import Fleet
from pitstop.loop.gap import check_gap, gap_tolerance
from pitstop.loop.rollouts import Group, Rollout, Sampler, summary
from pitstop.protocols import Example, Trainer, Trajectory
from pitstop.report.folder import RunFolder
from pitstop.report.progress import Progress
from pitstop.rpc import together
from pitstop.tasks.dataset import Task, in_training_order


@dataclass
class Controller:
    config: Config
    trainer: Trainer
    fleet: Fleet
    sampler: Sampler
    folder: RunFolder
    progress: Progress
    _times: dict[str, float] = field(default_factory=dict)

    async def run(self, tasks: Sequence[Task], held_out: Sequence[Task]) -> None:
        config = self.config
        await self.fleet.attach(await self.trainer.address())
        await self._refit(0)  # whatever the engines started with, they now serve the trainer's weights
        await self._evaluate(held_out, 0)
        async with Buffer(
            in_training_order(tasks, config.seed),
            self.sampler.group,
            prompts=config.rollout.prompts,
            steps=config.steps,
            max_staleness=config.algorithm.max_staleness,
        ) as buffer:
            for step in range(1, config.steps + 1):
                with self._timed("step"):
                    buffer.admit(served=step - 1)
                    with self._timed("rollout"):
                        groups = await buffer.take()
                    advantages = [group_advantages([rollout.reward for rollout in group]) for group in groups]
                    with self._timed("train"):
                        if config.cluster.colocate:
                            await self.fleet.release()
                        learned = await self._learn(step, groups, advantages)
                    await self._save(step)  # while the trainer has the GPUs
                    with self._timed("refit"):
                        refitted = await self._refit(step)
                self._record(step, groups, advantages, learned | refitted)
        await self._evaluate(held_out, config.steps)

    async def _learn(self, step: int, groups: list[Group], advantages: list[list[float]]) -> dict[str, Any]:
        examples = [
            Example(Trajectory.of(rollout.prompt, rollout.sample), advantage)
            for rollout, advantage in _paired(groups, advantages)
        ]
        gap = await self.trainer.accumulate(examples, version=step - 1)
        check_gap(gap, gap_tolerance(self.config, (replica.info.dtype for replica in self.fleet.replicas)), step)
        settings = self.config.trainer
        lr = settings.lr * lr_factor(step, self.config.steps, settings.warmup_steps, settings.schedule)
        grad_norm = await self.trainer.update(lr)
        return {"grad_norm": grad_norm, "lr": lr, "logprob_gap/max": gap.max, "logprob_gap/mean": gap.mean}

    async def _refit(self, version: int) -> dict[str, Any]:
        began = time.perf_counter()
        await self.trainer.publish(version)
        publish_s = time.perf_counter() - began
        refit = await self.fleet.refit(version)
        return {"refit/publish_s": publish_s} | {f"refit/{name}": value for name, value in vars(refit).items()}

    async def _evaluate(self, tasks: Sequence[Task], step: int) -> None:
        if tasks:
            self.progress.doing("evaluate")
            row = {"step": step, "tasks": len(tasks)} | summary(await together(map(self.sampler.greedy, tasks)))
            self.folder.append("eval", [row])
            self.progress.evaluated(row)

    async def _save(self, step: int) -> None:
        every = self.config.checkpoint_every
        due = {f"checkpoints/step-{step:06}/model": every and step % every == 0, "model": step == self.config.steps}
        for name in filter(due.get, due):
            self.progress.doing("save")
            with self.folder.model(name) as path:
                await self.trainer.save(path)

    def _record(self, step: int, groups: list[Group], advantages: list[list[float]], metrics: dict[str, Any]) -> None:
        pairs = _paired(groups, advantages)
        rollouts = [rollout for rollout, _ in pairs]
        row = {"step": step} | summary(rollouts) | metrics | self._times
        row["groups/tied"] = sum(not any(group) for group in advantages) / len(groups)
        row["staleness/max"] = step - 1 - min(min(rollout.sample.versions) for rollout in rollouts)
        self.folder.append("rollouts", [_rollout_row(step, *pair) for pair in pairs])
        self.folder.append("metrics", [row])
        self.progress.stepped(row)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        self.progress.doing(phase)
        began = time.perf_counter()
        yield
        self._times[f"time/{phase}"] = time.perf_counter() - began


def _paired(groups: list[Group], advantages: list[list[float]]) -> list[tuple[Rollout, float]]:
    return [pair for both in zip(groups, advantages, strict=True) for pair in zip(*both, strict=True)]


def _rollout_row(step: int, rollout: Rollout, advantage: float) -> dict[str, Any]:
    return {
        "step": step,
        "task_id": rollout.task.id,
        "prompt": rollout.task.prompt,
        "completion": rollout.completion,
        "reward": rollout.reward,
        "rewards": rollout.rewards,
        "advantage": advantage,
        "stopped": rollout.sample.stopped,
        "versions": rollout.sample.versions,
    }
