"""Makes the episodes of supervised fine-tuning from its rows, each when its turn comes. No tokens are kept."""

import asyncio
import functools
import itertools
from collections.abc import Callable
from typing import Any, Self

from pitstop.config.schema import Config
from pitstop.errors import InputError, WorkerError
from pitstop.images import Image
from pitstop.models.huggingface import ModelInfo
from pitstop.rollout.client import WorkerPlan
from pitstop.rollout.episode import Group
from pitstop.tasks.chat.demonstrator import Demonstrator
from pitstop.tasks.chat.images import ImageTokens
from pitstop.tasks.clock import Overdue
from pitstop.tasks.data.demonstrations import is_learned
from pitstop.tasks.episode import Episode
from pitstop.tasks.forks import Died, SharedFork
from pitstop.tasks.task import Task
from pitstop.trajectory import Trajectory

_WARNINGS, _TRIES = 10, 3


class Demonstrations:
    """Turns a row into an episode, and knows how long one may be."""

    def __init__(self, config: Config, model: ModelInfo) -> None:
        self._data, self._model = config.data, model
        if self._data.max_tokens and model.context and self._data.max_tokens > model.context:
            raise InputError(f"data.max_tokens is {self._data.max_tokens}, but the model takes {model.context}")
        self.limit = self._data.max_tokens or model.context
        images = ImageTokens(model, True, self._data.max_image_pixels)  # only the rows can have any
        self.renderer = Demonstrator(model, self._data.system, self._data.template_args, images)

    def episode(self, task: Task) -> Episode:
        """Renders a row. Raises InputError, which names it, if the model would not see all of it."""
        if not task.answer:
            raise InputError(f"{task.where} has no reply to learn")
        segments = self.renderer.segments(task)
        if max(segment.tokens.max() for segment in segments) >= self._model.config.vocab_size:
            raise InputError(f"{task.where}: the tokenizer's tokens do not fit the model; is it the model's own?")
        return episode_of(task, segments)

    def fitting_segments(self, task: Task) -> list[Trajectory]:
        """Renders a row in a worker. Raises InputError also if it is too long."""
        episode = self.episode(task)
        if why := self.why_too_long(episode):
            raise InputError(f"{task.where} has {why}")
        return episode.segments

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
        episode = self.episode(self.renderer.images.unread(task))
        pieces = map(self.renderer.marked, episode.segments)
        fields = {
            "tokens": length_of(episode),
            "learned_tokens": episode.sampled_count,
            "segments": [[{"learned" if learned else "given": text} for text, learned in each] for each in pieces],
        }
        return fields | ({"skipped": f"it has {why}"} if (why := self.why_too_long(episode)) else {})


def episode_of(task: Task, segments: list[Trajectory]) -> Episode:
    turns = sum(map(is_learned, task.answer))
    return Episode(task, segments, task.answer[-1]["content"], task.answer, stopped=True, turns=turns)


def length_of(episode: Episode) -> int:
    """Returns the tokens of an episode's longest context."""
    return max(len(segment.tokens) for segment in episode.segments)


class DemonstrationPool:
    """Stands where the rollout pool does. Its workers render rows, and its calls end in the order of their starts."""

    multi_turn = False  # no transcript is recorded

    def __init__(self, config: Config, workers: WorkerPlan, say: Callable[[str], None]) -> None:
        """The nursery of the `workers` serves `Demonstrations`."""
        self._nursery, self._say, self._patience_s = workers.nursery, say, config.cluster.patience_s
        starts = (functools.partial(self._nursery.fork, f"rollout-{number}") for number in range(workers.count))
        self._workers = list(map(SharedFork, starts))
        self._turns = itertools.cycle(self._workers)
        self._order = asyncio.Lock()  # it is given in the order in which it is asked for
        self.left_out: set[str] = set()  # the rows that the plan did not measure, and that cannot be learned

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for worker in self._workers:
            worker.close()
        self._nursery.close()

    async def play(self, task: Task, index: int) -> Group:
        """Returns a row's episode. A row that is left out gives none, and no other takes its place in the epoch."""
        rendering = asyncio.create_task(self._segments(task, next(self._turns)))
        rendering.add_done_callback(lambda done: done.cancelled() or done.exception())  # marks an error as seen
        try:
            async with self._order:
                return [episode_of(task, await rendering)]
        except InputError as error:
            self._leave_out(task, error)
            return []
        finally:
            rendering.cancel()

    def probe(self, task: Task) -> tuple[list[int], list[Image]]:
        """Returns no prompt, since there is no replica to probe."""
        return [], []

    def stepped(self) -> None:
        """Does nothing, since there is no replica to count the step for."""

    async def _segments(self, task: Task, worker: SharedFork) -> list[Trajectory]:
        for _ in range(_TRIES):
            try:
                return await (await worker.get()).call("fitting_segments", task, patience_s=self._patience_s)
            except (Died, Overdue) as error:
                how = str(error)
        raise WorkerError(f"{_TRIES} times, the worker that was to render {task.where} {how}")

    def _leave_out(self, task: Task, error: InputError) -> None:
        if task.where not in self.left_out and len(self.left_out) < _WARNINGS:
            last = "; from now on, only tasks/left_out counts such rows" if len(self.left_out) == _WARNINGS - 1 else ""
            self._say(f"warning: a row is left out: {error}{last}")
        self.left_out.add(task.where)
