"""Schedules a run's prompts: when each one starts, and which groups make the next batch."""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pitstop.concurrency import cancel
from pitstop.controller.checkpoint import Position
from pitstop.tasks.data.dataset import in_training_order
from pitstop.tasks.task import Task

T = TypeVar("T")
_RECENT_GROUPS = 256  # from which the share of tied groups is estimated


@dataclass(frozen=True)
class Schedule:
    """Holds the settings that decide when prompts start."""

    prompts: int  # in a batch
    steps: int
    max_staleness: int = 0
    resamples: int = 0  # a batch may replace this many times its number of groups, where their rewards tie
    seed: int = 0
    shuffle: bool = True


@dataclass(eq=False)
class _Prompt(Generic[T]):
    """Follows one prompt from its start until a batch takes its group."""

    index: int  # its place in the run's order of tasks
    task: Task
    deadline: int  # the last step that may train on it
    playing: asyncio.Task[T | None]
    finished: bool = False
    tied: bool = False
    replaced: bool = False  # a later prompt fills its place in a batch


class Buffer(Generic[T]):
    """Holds the groups that are being generated or wait to be trained on.

    A prompt that starts while the engines serve version v must be trained on by step v + max_staleness + 1. No more
    start than those steps have room for, so none is ever thrown away for its age. A batch takes the earliest groups
    that have finished. It passes over a slow one while that can still meet its deadline, and then waits for it.

    Without staleness nothing hides the wait for a tied group's replacement, so spare prompts start ahead of need. They
    are used in their order, not as they finish, and those left over start again in the next step.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        play: Callable[[Task, int], Coroutine[Any, Any, T | None]],
        is_tied: Callable[[T], bool],
        schedule: Schedule,
        at: Position,
    ) -> None:
        """`play` gets a task and its index, and returns its group, or None to leave the task out."""
        self._play, self._is_tied, self._schedule, self._epoch = play, is_tied, schedule, len(tasks)
        self._order, pending = enumerate(in_training_order(tasks, schedule.seed, schedule.shuffle)), set(at.pending)
        self._returned = deque(each for each in itertools.islice(self._order, at.prompts) if each[0] in pending)
        self._started: list[_Prompt[T]] = []  # by index, and so by deadline too
        self._cancelled: set[asyncio.Task[T | None]] = set()  # until they have ended
        self._step, self._served, self._reached = at.step, -1, at.prompts
        self._resamples_left = schedule.resamples * schedule.prompts
        self._recent_ties: deque[bool] = deque(maxlen=_RECENT_GROUPS)
        self._changed = asyncio.Event()
        self._error: BaseException | None = None

    def position(self, step: int) -> Position:
        """Returns the position from which a resumed run plays exactly the prompts that no batch has taken."""
        untaken = [*(prompt.index for prompt in self._started), *(index for index, _ in self._returned)]
        return Position(step, self._reached, tuple(index for index in untaken if index < self._reached))

    def admit(self, served: int) -> None:
        """Starts every prompt that may be sampled, now that all engines serve the version `served`."""
        self._served = served
        self._fill()

    async def take(self, step: int) -> list[T]:
        """Waits for the batch of `step`, which the engines unblock. It includes the tied groups that were replaced."""
        self._step = step - 1
        self._fill()
        while (batch := self._ready_batch()) is None:
            self._changed.clear()
            await self._changed.wait()
        taken = set(batch)
        self._started = [prompt for prompt in self._started if prompt not in taken]
        self._step, self._reached = step, max(self._reached, batch[-1].index + 1)
        self._resamples_left = self._schedule.resamples * self._schedule.prompts
        if not self._schedule.max_staleness:
            self._cancel_started()
        self._fill()
        return [group for prompt in batch if (group := prompt.playing.result()) is not None]

    def skip(self, step: int) -> None:
        """Says that `step` has taken no batch. The prompts in flight would miss their deadlines, so they start anew."""
        self._step, self._resamples_left = step, self._schedule.resamples * self._schedule.prompts
        self._cancel_started()

    async def close(self) -> None:
        """Drops the groups that no batch has taken."""
        self._cancel_started()
        await cancel(*self._cancelled)

    def _ready_batch(self) -> list[_Prompt[T]] | None:
        """Returns the next batch, or None while it must wait."""
        if self._error:
            raise self._error
        size, missing = self._schedule.prompts, self._schedule.prompts
        batch: list[_Prompt[T]] = []
        passed: list[_Prompt[T]] = []
        for prompt in self._started:
            if not (missing or prompt.replaced):
                break
            if passed and prompt.index // self._epoch > passed[0].index // self._epoch:
                break  # no task is trained on again before every task has had its turn
            if prompt.finished:
                batch.append(prompt)
                if not prompt.replaced:
                    missing -= 1
            elif prompt.deadline >= self._step + 2 + len(passed) // size:
                passed.append(prompt)
            else:
                break
        return None if missing else batch

    def _fill(self) -> None:
        """Replaces the groups that are tied or left out, and starts as many prompts as the coming batches need."""
        room = (self._deadline - self._step) * self._schedule.prompts
        needed: list[_Prompt[T]] = []
        spare: list[_Prompt[T]] = []
        for prompt in self._started:
            if len(needed) >= room:
                spare.append(prompt)
            elif not self._replace(prompt):
                needed.append(prompt)
        needed += [self._start() for _ in range(room - len(needed))]
        if not self._schedule.max_staleness:
            for _ in range(self._spares_lacking(needed, spare)):
                self._start()
        self._changed.set()

    @property
    def _deadline(self) -> int:
        """Returns the last step that may train on a prompt which starts now."""
        return min(self._served + self._schedule.max_staleness + 1, self._schedule.steps)

    def _replace(self, prompt: _Prompt[T]) -> bool:
        if prompt.tied and self._resamples_left and not prompt.replaced:
            self._resamples_left -= 1
            prompt.replaced = True
        return prompt.replaced

    def _spares_lacking(self, needed: Sequence[_Prompt[T]], spare: Sequence[_Prompt[T]]) -> int:
        """Returns how many more prompts must start, if groups go on tying as often as they lately have."""
        untied_share = 1 - sum(self._recent_ties) / (len(self._recent_ties) + 1)
        open_places = sum(not prompt.finished for prompt in needed)
        playing = open_places + sum(not prompt.finished for prompt in spare)
        at_hand = sum(prompt.finished and not (prompt.tied or prompt.replaced) for prompt in spare)
        return min(math.ceil((open_places - at_hand) / untied_share) - playing, self._resamples_left - len(spare))

    def _start(self) -> _Prompt[T]:
        index, task = self._returned.popleft() if self._returned else next(self._order)
        prompt = _Prompt(index, task, self._deadline, asyncio.create_task(self._play(task, index)))
        prompt.playing.add_done_callback(lambda _: self._finished(prompt))
        self._started.append(prompt)
        return prompt

    def _finished(self, prompt: _Prompt[T]) -> None:
        if prompt.playing in self._cancelled:
            self._cancelled.remove(prompt.playing)
            return
        try:
            group = prompt.playing.result()
        except BaseException as error:
            self._error = self._error or error
            self._changed.set()
            return
        prompt.finished, prompt.replaced = True, group is None
        if group is not None and self._schedule.resamples:
            prompt.tied = self._is_tied(group)
            self._recent_ties.append(prompt.tied)
        if prompt.tied or prompt.replaced:
            self._fill()
        self._changed.set()

    def _cancel_started(self) -> None:
        """Cancels the prompts that have started, and puts them back at the head of the order."""
        while self._started:
            prompt = self._started.pop()
            self._returned.appendleft((prompt.index, prompt.task))
            if not prompt.finished:
                prompt.playing.cancel()
                self._cancelled.add(prompt.playing)
