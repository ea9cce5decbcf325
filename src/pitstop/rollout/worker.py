"""Runs in a rollout worker's process: it plays episodes, and sends their requests to the engines.

The controller says where each request goes, and never sees its tokens. The worker calls `route` with the request's
number. The controller then calls `send` with a replica, as often as its router wants to try, and returns from `route`
once one try has been answered.
"""

import asyncio
import atexit
import functools
import itertools
import random
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
import msgspec
import numpy as np

from pitstop import rpc
from pitstop.concurrency import cancel, retried, together
from pitstop.config.schema import Config
from pitstop.fleet.replica import Endpoint
from pitstop.images import Image, images_key
from pitstop.messages import GenerateRequest, SamplingParams, ScoreRequest
from pitstop.models.huggingface import ModelInfo
from pitstop.rollout.environment import Environment
from pitstop.rollout.failures import EpisodeError, PlayAgain
from pitstop.tasks.episode import Episode
from pitstop.tasks.forks import Link
from pitstop.tasks.mcp.servers import McpServer
from pitstop.tasks.task import Task
from pitstop.trajectory import Sample, Trajectory, joined

_SHORTENED_TOKENS = 2  # the pass over the prompt, and one step of decoding


@dataclass
class _Pending:
    """Holds a request while the controller routes it, and then its answer."""

    request: GenerateRequest | ScoreRequest
    answer: Any = None


class RolloutWorker:
    """Answers the controller's calls. A `job` is the number by which the controller knows a call's route."""

    def __init__(self, config: Config, model: ModelInfo, controller: Link, servers: Sequence[McpServer] = ()) -> None:
        self._config, self._model, self._controller = config, model, controller
        self._servers = servers
        self._pending: dict[int, _Pending] = {}
        self._numbers = itertools.count()

    def load(self) -> list[dict[str, Any]]:
        """Imports the user's environment and tools, and returns the tools' schemas."""
        ignored = functools.partial(self._controller.request, "ignored")
        self._environment = Environment(self._config, self._model, ignored, self._servers)
        atexit.register(self._environment.close)
        return self._environment.tools.schemas

    async def play(
        self, job: int, task: Task, seeds: Sequence[str], params: SamplingParams
    ) -> tuple[list[Episode], list[EpisodeError]]:
        """Returns an episode for each seed, without its rewards, and the error of each try that failed."""
        environment, errors = self._environment, list[EpisodeError]()

        async def episode(seed: str) -> Episode:
            async def attempt() -> Episode:
                generate = functools.partial(requests.sample, random.Random(seed))
                try:
                    return await environment.play(task, generate, params.max_tokens)
                except PlayAgain:
                    return await attempt()

            try:
                return await retried(attempt, EpisodeError, self._config.environment.retries, errors.append)
            except EpisodeError as error:
                return Episode.unplayed(task, str(error))

        requests = _Requests(functools.partial(self._ask, job), params, last_turn=environment.plain)
        try:
            async with requests, asyncio.TaskGroup() as group:  # it cancels each only once, so all can clean up
                playing = [group.create_task(episode(seed)) for seed in seeds]
        except ExceptionGroup as raised:
            raise raised.exceptions[0] from None
        return [each.result() for each in playing], errors

    async def teach(self, job: int, episodes: Sequence[Sequence[Trajectory]]) -> list[np.ndarray]:
        """Returns the teacher's logprobs of each episode's sampled tokens. Segments with one prompt share a request."""
        by_prompt: dict[Hashable, list[Trajectory]] = defaultdict(list)
        for segment in itertools.chain(*episodes):
            by_prompt[segment.tokens[: segment.spans[0].start].tobytes(), images_key(segment.images)].append(segment)
        found: dict[Trajectory, np.ndarray] = {}

        async def ask(segments: list[Trajectory]) -> None:
            prompt = segments[0].tokens[: segments[0].spans[0].start]
            continuations = [segment.tokens[len(prompt) :] for segment in segments]
            scores = await self._ask(job, ScoreRequest(prompt, continuations, images=segments[0].images))
            for segment, logprobs in zip(segments, scores, strict=True):
                found[segment] = logprobs[segment.mask[len(prompt) :]]

        await together(map(ask, by_prompt.values()))
        return [joined([found[segment] for segment in segments]) for segments in episodes]

    async def send(self, number: int, endpoint: Endpoint, shortened: bool) -> None:
        """Sends a request to a replica, and keeps the answer. A `shortened` one only shows whether it does harm."""
        pending, engine = self._pending[number], endpoint.connect(self._session)
        request = pending.request
        if isinstance(request, ScoreRequest):
            pending.answer = await engine.score(request)
        elif shortened:
            await engine.generate(msgspec.structs.replace(request, params=request.params.limited_to(_SHORTENED_TOKENS)))
        else:
            pending.answer = await engine.generate(request)

    async def _ask(self, job: int, request: GenerateRequest | ScoreRequest) -> Any:
        number = next(self._numbers)
        pending = self._pending[number] = _Pending(request)
        try:
            await self._controller.request("route", job, number, isinstance(request, GenerateRequest))
            return pending.answer
        finally:
            del self._pending[number]

    @functools.cached_property
    def _session(self) -> aiohttp.ClientSession:
        return rpc.session()


class _Requests:
    """Lets episodes that ask about the same context at the same moment share a request, which is computed once."""

    def __init__(
        self, ask: Callable[[GenerateRequest], Awaitable[list[Sample]]], params: SamplingParams, last_turn: bool
    ) -> None:
        self._ask, self._params, self._last_turn = ask, params, last_turn
        self._unsent: dict[Hashable, tuple[list[int], asyncio.Task[list[Sample]]]] = {}
        self._replies: set[asyncio.Task[list[Sample]]] = set()

    async def sample(
        self, draws: random.Random, context: np.ndarray, max_tokens: int, stop: tuple[str, ...], images: Sequence[Image]
    ) -> Sample:
        if (key := (context.tobytes(), max_tokens, stop, images_key(images))) not in self._unsent:
            params = msgspec.structs.replace(self._params.limited_to(max_tokens), stop=stop)
            # The task starts once the other episodes have had their turn.
            reply = asyncio.create_task(self._send(key, context, params, images))
            self._replies.add(reply)
            self._unsent[key] = [], reply
        seeds, reply = self._unsent[key]
        place = len(seeds)
        seeds.append(draws.getrandbits(62))
        samples = await asyncio.shield(reply)
        self._replies.discard(reply)  # a sample's extras may be as long as its whole context
        return samples[place]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel(*self._replies)

    async def _send(
        self, key: Hashable, context: np.ndarray, params: SamplingParams, images: Sequence[Image]
    ) -> list[Sample]:
        seeds, _ = self._unsent.pop(key)
        return await self._ask(GenerateRequest(context, seeds, params, self._last_turn, images=list(images)))
