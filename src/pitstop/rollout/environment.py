"""Plays a task to its end: one reply, a loop of tool calls, or the user's own environment or agent."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.images import Image
from pitstop.models.huggingface import ModelInfo
from pitstop.rollout.agent_episodes import AgentEpisodes, Ignored
from pitstop.rollout.conversation import Abandoned, Bounds, Conversation, Generate, GenerateToStop
from pitstop.rollout.episode_tools import EpisodeTools, RunTools
from pitstop.rollout.failures import EpisodeError, PlayAgain, raised_by, returned_reward
from pitstop.rollout.prompter import Prompter
from pitstop.stop_strings import cut_at_stop
from pitstop.tasks.clock import Cancelled, Overdue
from pitstop.tasks.episode import ENVIRONMENT, Episode
from pitstop.tasks.mcp.servers import McpServer
from pitstop.tasks.session import LimitReached, Session
from pitstop.tasks.task import Task, with_observation
from pitstop.trajectory import Sample, Trajectory
from pitstop.user_code import load_function


class Environment(Prompter):
    """Imports the user's environment and tools, and plays episodes with them. Only a rollout worker has one."""

    def __init__(
        self, config: Config, model: ModelInfo, ignored: Ignored = lambda _: None, servers: Sequence[McpServer] = ()
    ) -> None:
        settings = config.environment
        self._function = _load(settings.function) if settings.function else use_tools
        self._label = f"the environment {settings.function}" if settings.function else "the loop of tool calls"
        self.tools = RunTools(settings, servers, config.data.images)
        super().__init__(config, model, self.tools.schemas)
        self._agents = AgentEpisodes(config, self.renderer, ignored) if settings.has_agent else None

    def close(self) -> None:
        """Ends the processes of tools and agents."""
        self.tools.close()
        if self._agents:
            self._agents.close()

    async def play(self, task: Task, generate: Generate, turn_tokens: int | None = None) -> Episode:
        """Plays one episode, with replies of up to `turn_tokens`. Raises EpisodeError if the user's code fails."""
        bounds = replace(self._bounds, turn_tokens=turn_tokens or self._bounds.turn_tokens)
        to_stop = functools.partial(self._generate_to_stop, generate)
        if self._agents:
            return await self._agents.play(task, to_stop, bounds)
        if self.plain:
            return await self._reply_once(task, to_stop, bounds)
        async with self.tools.opened(task) as tools:
            return await self._converse(task, tools, to_stop, bounds)

    async def _converse(self, task: Task, tools: EpisodeTools, generate: GenerateToStop, bounds: Bounds) -> Episode:
        observation, images = await tools.reset()
        observed = replace(with_observation(task, observation), images=task.images | images)
        prompt = self.renderer.render(observed) if observation else self._rendered(task)
        session = Conversation(prompt, self.renderer, tools, bounds, generate)
        try:
            reward = await session.clock.run(self._run(task, session))
        except Overdue:
            raise session.failure or EpisodeError(
                f"{self._label} took more than {self.tools.timeout_s:g} s between two turns "
                f"(environment.tool_timeout_s)\n  on {task.where}"
            ) from None
        except Cancelled as error:
            raise EpisodeError(f"{self._label} {error}\n  on {task.where}") from None
        if not session.turns:
            why = "left no room for a first reply" if session.limited else "ended without `await session.reply()`"
            raise EpisodeError(f"{self._label} {why}, so there is nothing to train on\n  on {task.where}")
        if not session.history.followed_template():
            raise PlayAgain
        rewards, instance = await tools.score()
        rewards += [] if reward is None else [reward]
        return Episode(
            task=task,
            segments=session.history.segments,
            completion=session.completion,
            stopped=session.stopped and not session.limited,
            messages=session.transcript,
            rewards={ENVIRONMENT: sum(rewards)} if rewards else {},
            turns=session.turns,
            tool_calls=session.tool_calls,
            tool_errors=session.tool_errors,
            observation=observation,
            instance=instance,
            longest_turn=session.longest_turn,
            images=session.history.files,
        )

    async def _generate_to_stop(
        self, generate: Generate, context: np.ndarray, max_tokens: int, stop: tuple[str, ...], images: Sequence[Image]
    ) -> tuple[Sample, str | None]:
        return cut_at_stop(await generate(context, max_tokens, stop, images), stop, self._spelling)

    async def _reply_once(self, task: Task, generate: GenerateToStop, bounds: Bounds) -> Episode:
        prompt, tokens = self._rendered(task), self.prompt(task)
        sample, _ = await generate(tokens, bounds.room(tokens), bounds.stop, prompt.images)
        text = self.renderer.parse(prompt, sample).completion
        return Episode(
            task=task,
            segments=[Trajectory.of(tokens, sample, prompt.images)],
            completion=text,
            stopped=sample.stopped,
            messages=[{"role": "assistant", "content": text}],
            longest_turn=len(sample.tokens),
        )

    async def _run(self, task: Task, session: Conversation) -> float | None:
        result, raised = None, None
        try:
            try:
                result = await self._function(task, session)
            except* (LimitReached, Abandoned):  # starred, because the environment may use a TaskGroup
                pass
        except (asyncio.CancelledError, GeneratorExit):
            raise
        except BaseException as error:  # some libraries' timeouts are not Exceptions
            raised = error
        if session.failure:
            raise session.failure
        if raised:
            raise raised_by(self._label, self._function, raised, task)
        return returned_reward(self._label, result, task)


async def use_tools(task: Task, session: Session) -> None:
    """Runs calls until a reply has none. It is the environment of a run that names only tools."""
    while await session.call_tools(await session.reply()):
        pass


def _load(spec: str) -> Callable[[Task, Session], Awaitable[Any]]:
    function = load_function(spec, "environment")
    try:
        inspect.signature(function).bind("task", "session")
        fits = inspect.iscoroutinefunction(inspect.unwrap(function)) or inspect.iscoroutinefunction(function)
    except (TypeError, ValueError):
        fits = False
    if not fits:
        raise InputError(f"write the environment {spec} as `async def {spec.rpartition(':')[2]}(task, session)`")
    return function
