"""Plays a task's episodes on one replica, and scores them."""

import asyncio
import functools
import itertools
import random
import time
from collections import defaultdict
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import msgspec
import numpy as np

from pitstop.concurrency import cancel, together
from pitstop.config.schema import Config
from pitstop.errors import RewardError
from pitstop.fleet.left_out import LeftOut, RequestError, TaskHealth
from pitstop.fleet.pool import Fleet
from pitstop.fleet.router import Route
from pitstop.protocols import GenerateRequest, SamplingParams, ScoreRequest
from pitstop.rollout.environment import Environment
from pitstop.rollout.episode import Group
from pitstop.rollout.scores import scores
from pitstop.tasks.episode import Episode
from pitstop.tasks.rewards.reward import Reward
from pitstop.tasks.task import Task
from pitstop.trajectory import Sample, Trajectory, joined


async def teacher_logprobs(
    teachers: Fleet, episodes: Sequence[Sequence[Trajectory]], health: TaskHealth
) -> list[np.ndarray]:
    """For each sampled token of each of a group's episodes. Segments with the same prompt share a request."""
    by_prompt: dict[bytes, list[Trajectory]] = defaultdict(list)
    for segment in itertools.chain(*episodes):
        by_prompt[segment.tokens[: segment.spans[0].start].tobytes()].append(segment)
    found: dict[Trajectory, np.ndarray] = {}

    async with Route(teachers, len(episodes), health) as route:

        async def ask(segments: list[Trajectory]) -> None:
            prompt = segments[0].tokens[: segments[0].spans[0].start]
            request = ScoreRequest(prompt, [segment.tokens[len(prompt) :] for segment in segments])
            scores = await route.ask(lambda engine: engine.score(request))
            for segment, logprobs in zip(segments, scores, strict=True):
                found[segment] = logprobs[segment.mask[len(prompt) :]]

        await together(map(ask, by_prompt.values()))
    return [joined([found[segment] for segment in segments]) for segments in episodes]


_REHEARSED_TOKENS = 2  # the pass over the prompt, and one step of decoding


@dataclass(frozen=True)
class RolloutWorker:
    config: Config
    fleet: Fleet
    teachers: Fleet | None
    environment: Environment
    rewards: Sequence[Reward]
    left_out: LeftOut = field(default_factory=LeftOut)

    async def group(self, task: Task, index: int) -> Group | None:
        """Samples for the run's `index`th prompt, with seeds that depend on nothing else. None leaves the task out."""
        return await self._unless_left_out(task, self._group(task, index))

    async def greedy(self, task: Task) -> Episode | None:
        """Returns None if the task is left out."""
        params = msgspec.structs.replace(self._params, temperature=0)
        group = await self._unless_left_out(task, self._play(task, [""], params))
        return group[0] if group else None

    async def greedy_all(self, tasks: Sequence[Task]) -> list[Episode]:
        """Returns a rollout for each task that is not left out."""
        return [rollout for rollout in await together(map(self.greedy, tasks)) if rollout]

    def probe(self, task: Task) -> list[int]:
        """Returns a prompt in the task's format. It lacks the task's text, which might be what crashes an engine."""
        return self.environment.prompt(replace(task, prompt="Hi"))

    def stepped(self) -> None:
        for fleet in filter(None, (self.fleet, self.teachers)):
            fleet.stepped()

    @property
    def _params(self) -> SamplingParams:
        return SamplingParams.of(self.config.rollout, self.environment.stop_tokens)

    async def _unless_left_out(self, task: Task, sampling: Awaitable[Group]) -> Group | None:
        with suppress(RequestError):
            group = await sampling
            self.left_out.answered()
            return group
        self.left_out.add(task)
        return None

    async def _group(self, task: Task, index: int) -> Group:
        seeds = [f"{self.config.seed} {index} {sample}" for sample in range(self.config.rollout.samples)]
        began = time.time()
        group = await self._play(task, seeds, self._params)
        if self.teachers:
            episodes = [rollout.segments for rollout in group]
            taught = await teacher_logprobs(self.teachers, episodes, self.left_out.health_of(task))
            group = [replace(rollout, teacher=logprobs) for rollout, logprobs in zip(group, taught, strict=True)]
        return [replace(rollout, began=began, ended=time.time()) for rollout in group]

    async def _play(self, task: Task, seeds: list[str], params: SamplingParams) -> Group:
        async with (
            Route(self.fleet, len(seeds), self.left_out.health_of(task)) as route,
            _Requests(route, params) as requests,
        ):
            generators = (functools.partial(requests.sample, random.Random(seed)) for seed in seeds)
            episodes = await together(self.environment.play(task, generate) for generate in generators)
            replica = route.name
        if not (self.rewards or self.teachers) and any(not episode.rewards for episode in episodes):
            raise RewardError(f"{task.where}: the environment returned no reward, and reward.functions is empty")
        scored = zip(episodes, await scores(self.rewards, task, episodes), strict=True)
        return [
            replace(episode, replica=replica, reward=score.total, rewards=score.by_name) for episode, score in scored
        ]


class _Requests:
    """Episodes that ask about the same context at the same moment share a request, so the engine computes it once."""

    def __init__(self, route: Route, params: SamplingParams) -> None:
        self._route, self._params = route, params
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
        request = GenerateRequest(np.array(context), seeds, self._params.limited_to(max_tokens))
        rehearsal = msgspec.structs.replace(request, params=request.params.limited_to(_REHEARSED_TOKENS))
        return await self._route.ask(lambda engine: engine.generate(request), lambda engine: engine.generate(rehearsal))
