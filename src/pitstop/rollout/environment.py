"""Plays a task to its end: one reply, a loop of tool calls, or the user's own environment."""

import inspect
import math
import sys
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

from pitstop.config.schema import Config
from pitstop.errors import InputError, PitstopError
from pitstop.models.huggingface import ModelInfo
from pitstop.rollout.conversation import Abandoned, Bounds, Conversation, Generate
from pitstop.tasks.chat import Prompt, Renderer
from pitstop.tasks.clock import Cancelled, Overdue
from pitstop.tasks.episode import Episode
from pitstop.tasks.rewards.reward import ENVIRONMENT
from pitstop.tasks.session import LimitReached, Session
from pitstop.tasks.task import Task
from pitstop.tasks.tools import Toolbox
from pitstop.trajectory import Trajectory
from pitstop.user_code import as_number, described, load_function

_CACHED_PROMPTS = 256  # the episodes of a group start together
_MARGIN = 8  # tokens; a server may refuse a prompt that ends this close to the end of the model's context


class EpisodeError(PitstopError):
    """The user's environment raised, took too long, never asked for a reply, or did not return a number."""


class Environment:
    """Plays episodes as the config's `environment` section says."""

    def __init__(self, config: Config, model: ModelInfo) -> None:
        settings = config.environment
        if settings.max_tokens and model.context and settings.max_tokens > model.context:
            raise InputError(f"environment.max_tokens is {settings.max_tokens}, but the model takes {model.context}")
        self.plain = not (settings.function or settings.tools)
        served = (model.context or sys.maxsize) - (0 if self.plain else _MARGIN)
        self.context_tokens = context = min(served, settings.max_tokens or served)
        self._bounds = Bounds(settings.max_turns, config.rollout.max_tokens, context, settings.max_tool_tokens)
        self._function = _load(settings.function) if settings.function else use_tools
        self._label = f"the environment {settings.function}" if settings.function else "the loop of tool calls"
        self._tools = Toolbox(settings.tools, settings.tool_timeout_s)
        self.renderer = Renderer(
            model, config.data.system, self._tools.schemas, config.data.template_args, multi_turn=not self.plain
        )
        self.stop_tokens = self.renderer.stop_tokens
        self._prompts: OrderedDict[int, Prompt] = OrderedDict()

    def prompt(self, task: Task) -> list[int]:
        """Returns the first context, with the tools described. Raises InputError if it leaves no room for a reply."""
        tokens = self._rendered(task).tokens
        if self._bounds.room(tokens) < 1:
            raise InputError(
                f"{task.where}: the prompt's {len(tokens)} tokens leave no room for a reply in a context of "
                f"{self._bounds.context_tokens} (environment.max_tokens, or else the model's)"
            )
        return tokens

    def _rendered(self, task: Task) -> Prompt:
        if id(task) not in self._prompts:
            self._prompts[id(task)] = self.renderer.render(task)  # it holds the task, so the id cannot be reused
            if len(self._prompts) > _CACHED_PROMPTS:
                self._prompts.popitem(last=False)
        return self._prompts[id(task)]

    async def play(self, task: Task, generate: Generate) -> Episode:
        if self.plain:
            return await self._reply_once(task, generate)
        session = Conversation(self._rendered(task), self.renderer, self._tools, self._bounds, generate)
        try:
            reward = await session.clock.run(self._run(task, session))
        except Overdue:
            raise session.failure or EpisodeError(
                f"{self._label} took more than {self._tools.timeout_s:g} s between two turns "
                f"(environment.tool_timeout_s)\n  on {task.where}"
            ) from None
        except Cancelled as error:
            raise EpisodeError(f"{self._label} {error}\n  on {task.where}") from None
        if not session.samples:
            why = "left no room for a first reply" if session.limited else "ended without `await session.reply()`"
            raise EpisodeError(f"{self._label} {why}, so there is nothing to train on\n  on {task.where}")
        return Episode(
            task=task,
            segments=session.history.segments,
            completion=session.completion,
            stopped=session.samples[-1].stopped and not session.limited,
            messages=session.transcript,
            rewards={} if reward is None else {ENVIRONMENT: reward},
            turns=len(session.samples),
            tool_calls=session.tool_calls,
            tool_errors=session.tool_errors,
            longest_turn=max(len(sample.tokens) for sample in session.samples),
        )

    async def _reply_once(self, task: Task, generate: Generate) -> Episode:
        prompt, tokens = self._rendered(task), self.prompt(task)
        sample = await generate(tokens, self._bounds.room(tokens))
        text = self.renderer.parse(prompt, sample).completion
        return Episode(
            task=task,
            segments=[Trajectory.of(tokens, sample)],
            completion=text,
            stopped=sample.stopped,
            messages=[{"role": "assistant", "content": text}],
            longest_turn=len(sample.tokens),
        )

    async def _run(self, task: Task, session: Conversation) -> float | None:
        result, raised = None, None
        try:
            result = await self._function(task, session)
        except* (LimitReached, Abandoned):  # starred, because the environment may use a TaskGroup
            pass
        except* (Exception, SystemExit) as errors:
            raised = errors.exceptions[0]
        if session.failure:
            raise session.failure
        if raised:
            what = described(raised, inspect.unwrap(self._function))
            raise EpisodeError(f"{self._label} raised {what}\n  on {task.where}")
        if result is not None and not math.isfinite(as_number(result)):
            raise EpisodeError(f"{self._label} returned {result!r:.60}, not a finite number or None\n  on {task.where}")
        return None if result is None else as_number(result)


async def use_tools(task: Task, session: Session) -> None:
    """The environment of a run that names only tools."""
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
