"""Plays a task's episodes on one replica, and scores them."""

import asyncio
import functools
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from pitstop.config import Config
from pitstop.errors import RewardError
from pitstop.loop.fleet import Fleet
from pitstop.loop.rollouts import Group, Rollout
from pitstop.loop.route import Route
from pitstop.loop.teacher import teacher_logprobs
from pitstop.protocols import GenerateRequest, Sample
from pitstop.rpc import cancel, together
from pitstop.tasks.dataset import Task
from pitstop.tasks.episodes import Environment
from pitstop.tasks.rewards import Reward
from pitstop.tasks.scores import scores


@dataclass(frozen=True)
class Sampler:
    config: Config
    fleet: Fleet
    teachers: Fleet | None
    environment: Environment
    rewards: Sequence[Reward]

    async def group(self, task: Task, index: int) -> Group:
        """Samples for the run's `index`th prompt, with seeds that depend on nothing else."""
        seeds = [f"{self.config.seed} {index} {sample}" for sample in range(self.config.rollout.samples)]
        began = time.time()
        group = await self._play(task, seeds, self.config.rollout.temperature)
        if self.teachers:
            taught = await teacher_logprobs(self.teachers, [rollout.episode.segments for rollout in group])
            group = [replace(rollout, teacher=logprobs) for rollout, logprobs in zip(group, taught, strict=True)]
        return [replace(rollout, span=(began, time.time())) for rollout in group]

    async def greedy(self, task: Task) -> Rollout:
        return (await self._play(task, [""], temperature=0))[0]

    async def _play(self, task: Task, seeds: list[str], temperature: float) -> Group:
        async with (
            Route(self.fleet, len(seeds)) as route,
            _Requests(route, temperature, self.environment.stop_tokens) as requests,
        ):
            generators = (functools.partial(requests.sample, random.Random(seed)) for seed in seeds)
            episodes = await together(self.environment.play(task, generate) for generate in generators)
            replica = route.name
        if not (self.rewards or self.teachers) and any(episode.reward is None for episode in episodes):
            raise RewardError(f"{task.where}: the environment returned no reward, and reward.functions is empty")
        scored = zip(episodes, await scores(self.rewards, task, episodes), strict=True)
        return [Rollout(task, episode, replica, score.total, score.by_name) for episode, score in scored]


class _Requests:
    """Episodes that ask about the same context at the same moment share a request, so the engine computes it once."""

    def __init__(self, route: Route, temperature: float, stop_tokens: list[int]) -> None:
        self._route, self._temperature, self._stop_tokens = route, temperature, stop_tokens
        self._unsent: dict[tuple[tuple[int, ...], int], tuple[list[int], asyncio.Task[list[Sample]]]] = {}
        self._replies: list[asyncio.Task[list[Sample]]] = []

    async def sample(self, draws: random.Random, context: list[int], max_tokens: int) -> Sample:
        if (key := (tuple(context), max_tokens)) not in self._unsent:
            self._replies.append(asyncio.create_task(self._send(*key)))  # it starts once the others have had their turn
            self._unsent[key] = [], self._replies[-1]
        seeds, reply = self._unsent[key]
        place = len(seeds)
        seeds.append(draws.getrandbits(62))
        return (await asyncio.shield(reply))[place]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(*self._replies)

    async def _send(self, context: tuple[int, ...], max_tokens: int) -> list[Sample]:
        seeds, _ = self._unsent.pop((context, max_tokens))
        request = GenerateRequest(list(context), seeds, max_tokens, self._temperature, self._stop_tokens)
        return await self._route.ask(lambda engine: engine.generate(request))
