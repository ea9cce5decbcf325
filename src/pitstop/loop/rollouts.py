"""A rollout: one task sampled and scored."""

import random
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pitstop.config import RolloutConfig
from pitstop.loop.fleet import Fleet
from pitstop.protocols import GenerateRequest, Sample
from pitstop.rpc import together
from pitstop.tasks.chat import Chat
from pitstop.tasks.dataset import Task
from pitstop.tasks.rewards import Reward


@dataclass(frozen=True)
class Rollout:
    task: Task
    prompt: list[int]
    sample: Sample
    completion: str
    rewards: dict[str, float]

    @property
    def reward(self) -> float:
        return sum(self.rewards.values())


Group = list[Rollout]


class Sampler:
    def __init__(self, fleet: Fleet, chat: Chat, rewards: Sequence[Reward], config: RolloutConfig, seed: int) -> None:
        self._fleet, self._chat, self._rewards, self._config, self._seed = fleet, chat, rewards, config, seed

    async def group(self, task: Task, index: int) -> Group:
        """Samples for the run's `index`th prompt, with seeds that depend on nothing else."""
        draws = random.Random(f"{self._seed} {index}")
        seeds = [draws.getrandbits(62) for _ in range(self._config.samples)]
        return await self._sample(task, seeds, self._config.temperature)

    async def greedy(self, task: Task) -> Rollout:
        return (await self._sample(task, [0], temperature=0))[0]

    async def _sample(self, task: Task, seeds: list[int], temperature: float) -> Group:
        prompt = self._chat.encode(task)
        request = GenerateRequest(prompt, seeds, self._config.max_tokens, temperature, self._chat.stop_tokens)
        return await together(self._score(task, prompt, sample) for sample in await self._fleet.generate(request))

    async def _score(self, task: Task, prompt: list[int], sample: Sample) -> Rollout:
        completion = self._chat.decode(sample.tokens[:-1] if sample.stopped else sample.tokens)
        rewards = {reward.name: await reward(task, completion, sample.stopped) for reward in self._rewards}
        return Rollout(task, prompt, sample, completion, rewards)


def summary(rollouts: Sequence[Rollout]) -> dict[str, float]:
    by_name = {f"rewards/{name}": statistics.fmean(r.rewards[name] for r in rollouts) for name in rollouts[0].rewards}
    return {
        "reward/mean": statistics.fmean(rollout.reward for rollout in rollouts),
        **by_name,
        "completion/tokens": statistics.fmean(len(rollout.sample.tokens) for rollout in rollouts),
        "completion/stopped": statistics.fmean(rollout.sample.stopped for rollout in rollouts),
    }
