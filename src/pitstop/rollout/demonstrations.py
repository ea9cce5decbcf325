"""Makes the episodes of supervised fine-tuning from its rows, each when its turn comes. No tokens are kept."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.models.huggingface import ModelInfo
from pitstop.rollout.episode import Group
from pitstop.tasks.chat.demonstrator import Demonstrator
from pitstop.tasks.data.demonstrations import is_learned
from pitstop.tasks.episode import Episode
from pitstop.tasks.task import Task

_WARNINGS = 10


class Demonstrations:
    """Turns a row into an episode, and knows how long one may be."""

    def __init__(self, config: Config, model: ModelInfo) -> None:
        self._data, self._model = config.data, model
        if self._data.max_tokens and model.context and self._data.max_tokens > model.context:
            raise InputError(f"data.max_tokens is {self._data.max_tokens}, but the model takes {model.context}")
        self.limit = self._data.max_tokens or model.context
        self.renderer = Demonstrator(model, self._data.system, self._data.template_args)

    def episode(self, task: Task) -> Episode:
        """Renders a row. Raises InputError, which names it, if the model would not see all of it."""
        if not task.answer:
            raise InputError(f"{task.where} has no reply to learn")
        segments = self.renderer.segments(task)
        if max(segment.tokens.max() for segment in segments) >= self._model.config.vocab_size:
            raise InputError(f"{task.where}: the tokenizer's tokens do not fit the model; is it the model's own?")
        turns = sum(map(is_learned, task.answer))
        return Episode(task, segments, task.answer[-1]["content"], task.answer, stopped=True, turns=turns)

    def why_too_long(self, episode: Episode) -> str:
        """Returns which limit an episode passes, or nothing."""
        prompt, most = episode.segments[0].spans[0].start, self._data.max_prompt_tokens
        if most and prompt > most:
            return f"a prompt of {prompt:,} tokens, and data.max_prompt_tokens is {most:,}"
        if self.limit and length_of(episode) > self.limit:
            whose = "data.max_tokens is" if self._data.max_tokens else "the model takes"
            return f"{length_of(episode):,} tokens, and {whose} {self.limit:,}"
        return ""

    def described(self, task: Task) -> dict[str, Any]:
        """Returns, for `pitstop data`, a row's segments as `given` and `learned` text, and any reason to skip it."""
        if not task.answer:
            return {"skipped": "it has no reply to learn"}
        episode = self.episode(task)
        pieces = map(self.renderer.marked, episode.segments)
        fields = {
            "tokens": length_of(episode),
            "learned_tokens": episode.sampled_count,
            "segments": [[{"learned" if learned else "given": text} for text, learned in each] for each in pieces],
        }
        return fields | ({"skipped": f"it has {why}"} if (why := self.why_too_long(episode)) else {})


def length_of(episode: Episode) -> int:
    """Returns the tokens of an episode's longest context."""
    return max(len(segment.tokens) for segment in episode.segments)


class DemonstrationPool:
    """Stands where the rollout pool does. Its one thread renders rows beside the training, in the order asked."""

    multi_turn = False  # no transcript is recorded

    def __init__(self, demonstrations: Demonstrations, say: Callable[[str], None]) -> None:
        self._demonstrations, self._say = demonstrations, say
        self._thread = ThreadPoolExecutor(1)
        self.left_out: set[str] = set()  # the rows that the plan did not measure, and that cannot be learned

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def play(self, task: Task, index: int = 0) -> Group:
        """Returns a row's episode. A row that is left out gives none, and no other takes its place in the epoch."""
        try:
            episode = await asyncio.wrap_future(self._thread.submit(self._demonstrations.episode, task))
        except InputError as error:
            return self._leave_out(task, str(error))
        if why := self._demonstrations.why_too_long(episode):
            return self._leave_out(task, f"{task.where} has {why}")
        return [episode]

    def _leave_out(self, task: Task, problem: str) -> Group:
        if task.where not in self.left_out and len(self.left_out) < _WARNINGS:
            last = "; from now on, only tasks/left_out counts such rows" if len(self.left_out) == _WARNINGS - 1 else ""
            self._say(f"warning: a row is left out: {problem}{last}")
        self.left_out.add(task.where)
        return []
