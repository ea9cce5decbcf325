"""Plays episodes with an agent, which calls the model through the rollout worker's gateway."""

import asyncio
import functools
import secrets
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pitstop.concurrency import cancel, first, together
from pitstop.config.schema import Config
from pitstop.gateway.branches import Branches, Turn
from pitstop.gateway.calls import (
    BadRequestError,
    Call,
    CallError,
    ContextTooLongError,
    EpisodeLimitError,
    Handler,
    Result,
    UnavailableError,
    UnknownKeyError,
)
from pitstop.gateway.replies import Replier
from pitstop.gateway.server import serving
from pitstop.rollout.agent import Access
from pitstop.rollout.agent_processes import AgentProcesses, Waits
from pitstop.rollout.conversation import Bounds, GenerateToStop
from pitstop.rollout.failures import EpisodeError, PlayAgain
from pitstop.stop_strings import checked_strings
from pitstop.tasks.chat import Renderer
from pitstop.tasks.episode import ENVIRONMENT, Episode
from pitstop.tasks.forks import Fork
from pitstop.tasks.task import Task

Ignored = Callable[[dict[str, str]], object]  # is told of an agent's sampling settings that do not apply, by name
_NO_EPISODE = "this API key opens no episode; a key ends with its episode"
# openai-agents and openai raise these at a reply that was cut off.
_CUT_OFF_ERRORS = ("ModelBehaviorError", "LengthFinishReasonError")


class AgentEpisodes:
    """Keeps a worker's gateway, and gives each episode a key to it."""

    def __init__(self, config: Config, renderer: Renderer, ignored: Ignored) -> None:
        self._renderer, self._ignored = renderer, ignored
        self._model = Path(config.model).name if Path(config.model).is_absolute() else config.model
        self._sampling = config.rollout.model_dump(include={"temperature", "top_p", "top_k"})
        self._reported: set[str] = set()
        self._processes = AgentProcesses(config)
        self._open: dict[str, _Calls] = {}  # by key
        self._server: asyncio.Task[None] | None = None

    def close(self) -> None:
        """Ends the agents' processes. The gateway ends with its event loop."""
        self._processes.close()

    async def play(self, task: Task, generate: GenerateToStop, bounds: Bounds) -> Episode:
        """Plays one episode. Raises EpisodeError if the agent fails, and an engine's failure as it is."""
        return await self._processes.in_a_fork(task, functools.partial(self._play, task, generate, bounds))

    async def _play(self, task: Task, generate: GenerateToStop, bounds: Bounds, fork: Fork) -> Episode:
        access = Access(f"{await self._gateway()}/v1", f"pitstop-{secrets.token_urlsafe(24)}", self._model)
        branches = Branches(Replier(self._renderer, task.template_args, task.images))
        with self._processes.waits() as waits:
            calls = self._open[access.api_key] = _Calls(branches, generate, bounds, waits, self._report)
            try:
                reward = await first([calls.failure, self._processes.run(fork, task, access, waits)])
            except EpisodeError as error:
                cut_off = any(choice.ending == "length" for choice in branches.choices[-1:])
                if not (calls.limited or (cut_off and any(name in str(error) for name in _CUT_OFF_ERRORS))):
                    raise
                reward = None  # it has ended at the error that a limit gave it
            finally:
                del self._open[access.api_key]
                await calls.end()
        if not (choices := branches.choices):
            why = f"got no reply, as {calls.refusal}" if calls.refusal else "never waited for a reply of the model's"
            raise EpisodeError(f"the agent {why}, so there is nothing to train on\n  on {task.where}")
        if not branches.followed_template():
            raise PlayAgain
        return Episode(
            task=task,
            segments=branches.segments,
            completion=branches.completion,
            stopped=choices[-1].ending != "length" and not calls.limited,
            messages=branches.transcript(),
            branches=branches.others(),
            rewards={} if reward is None else {ENVIRONMENT: reward},
            turns=len(choices),
            tool_calls=branches.tool_calls,
            tool_errors=branches.tool_errors,
            longest_turn=max(choice.tokens for choice in choices),
            images=branches.files,
        )

    async def _gateway(self) -> str:
        """Returns the gateway's URL, once it listens."""
        if not self._server or self._server.done():
            self._url: asyncio.Future[str] = asyncio.get_running_loop().create_future()
            self._server = asyncio.create_task(self._serve())
        ends: list[asyncio.Future[Any]] = [self._url, self._server]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
        if not self._url.done():
            self._server.result()
        return self._url.result()

    async def _serve(self) -> None:
        async with serving(self._handler, self._model) as url:
            self._url.set_result(url)
            await asyncio.Future()

    def _handler(self, key: str) -> Handler:
        if key not in self._open:
            raise UnknownKeyError(_NO_EPISODE)
        return self._open[key].answer

    def _report(self, sampling: dict[str, Any]) -> None:
        new = [name for name in sampling if name not in self._reported and sampling[name] != self._sampling.get(name)]
        if new:
            self._reported.update(new)
            self._ignored({name: f"{sampling[name]!r:.60}" for name in new})


class _Calls:
    """Answers the calls of one episode, within its bounds."""

    def __init__(
        self,
        branches: Branches,
        generate: GenerateToStop,
        bounds: Bounds,
        waits: Waits,
        report: Callable[[dict[str, Any]], None],
    ) -> None:
        self.failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()  # ours; it ends the episode
        self.refusal: CallError | None = None  # of the last call
        self._branches, self._generate, self._bounds = branches, generate, bounds
        self._waits, self._report = waits, report
        self._turns = 0  # a call that is given up counts too, or an agent could go on for ever
        self._sampling: set[asyncio.Task[Result]] = set()

    @property
    def limited(self) -> bool:
        return isinstance(self.refusal, ContextTooLongError | EpisodeLimitError)

    async def answer(self, call: Call) -> Result:
        if self.failure.done():
            raise UnknownKeyError(_NO_EPISODE)
        try:
            return await self._answer(call)
        except BadRequestError as error:
            self.refusal = error
            raise
        except CallError:
            raise
        except Exception as error:
            if not self.failure.done():
                self.failure.set_exception(error)
            raise UnavailableError(f"the episode is given up: {error}") from None

    async def end(self) -> None:
        self.failure.cancel()
        await cancel(*self._sampling)

    async def _answer(self, call: Call) -> Result:
        if not call.n:  # it only counts tokens
            return Result([], len(self._branches.turn(call).prompt.tokens))
        bounds = self._bounds
        try:
            stop = checked_strings(list(dict.fromkeys([*bounds.stop, *call.stop])), "stop")
        except ValueError as error:
            raise BadRequestError(str(error)) from None
        if self._turns + call.n > bounds.turns:
            raise EpisodeLimitError(f"an episode may have {bounds.turns} replies (environment.max_turns)")
        turn = self._branches.turn(call)
        if (room := bounds.room(turn.prompt.tokens)) < 1:
            raise ContextTooLongError(len(turn.prompt.tokens), bounds.context_tokens)
        self._turns, self.refusal = self._turns + call.n, None
        self._report(call.sampling)
        sampling = asyncio.create_task(self._sample(turn, min(room, call.max_tokens or room), stop, call.n))
        self._sampling.add(sampling)
        sampling.add_done_callback(self._sampling.discard)
        try:
            return await sampling
        except asyncio.CancelledError:
            if self.failure.done():
                raise UnknownKeyError(_NO_EPISODE) from None
            raise

    async def _sample(self, turn: Turn, max_tokens: int, stop: tuple[str, ...], count: int) -> Result:
        with self._waits.waiting():
            asked = [self._generate(turn.prompt.tokens, max_tokens, stop, turn.prompt.images) for _ in range(count)]
            samples = await together(asked) if count > 1 else [await asked[0]]  # a task for one would only cost time
        return Result([self._branches.add(turn, *each) for each in samples], len(turn.prompt.tokens))
