import asyncio
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pitstop.controller.buffer import Buffer, Schedule
from pitstop.controller.checkpoint import Position
from pitstop.tasks.data.dataset import in_training_order


class Engines:
    """Plays prompts until the test finishes them. A group is its prompt's index."""

    def __init__(self, schedule, tasks=1000, at=None, tied=(), left_out=()):
        self.playing, self.started_at, self.left_out = {}, {}, left_out
        self.buffer = Buffer(range(tasks), self.play, tied.__contains__, schedule, at or Position())

    def admit(self, version):
        self.served = version
        self.buffer.admit(version)

    def play(self, task, index):
        self.started_at[index] = self.served
        return self.until_finished(index)

    async def until_finished(self, index):
        self.playing[index] = asyncio.Event()
        try:
            await self.playing[index].wait()
        finally:
            del self.playing[index]
        return None if index in self.left_out else index

    async def finish(self, *indices):
        await settle()
        for index in indices:
            self.playing[index].set()
        await settle()

    async def take(self, step):
        """Returns the batch, or None if it is not ready."""
        taking = asyncio.create_task(self.buffer.take(step))
        await settle()
        return taking.result() if taking.done() else taking.cancel() and None

    async def take_finishing_at_random(self, step, draws):
        while (batch := await self.take(step)) is None:
            await self.finish(draws.choice(sorted(self.playing)))
        return batch


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


def test_a_slow_group_is_passed_over_until_its_deadline_and_then_waited_for():
    async def run():
        engines = Engines(Schedule(prompts=2, steps=9, max_staleness=2))
        engines.admit(0)
        await engines.finish(1, 2, 3, 4, 5)
        assert await engines.take(1) == [1, 2]
        assert engines.buffer.position(1) == Position(1, prompts=3, pending=(0,))
        engines.admit(1)
        assert await engines.take(2) == [3, 4]
        engines.admit(2)
        await engines.finish(6, 7, 8, 9)
        assert await engines.take(3) is None
        await engines.finish(0)
        assert await engines.take(3) == [0, 5]

    asyncio.run(run())


def test_a_tied_group_is_replaced_while_the_others_still_play_and_later_steps_start_spares():
    async def run():
        engines = Engines(Schedule(prompts=4, steps=9, resamples=4), tied=range(0, 100, 2))
        engines.admit(0)
        await engines.finish(0)
        assert {1, 2, 3, 4} <= set(engines.playing)
        while (batch := await engines.take(1)) is None:
            await engines.finish(*engines.playing)
        assert batch == list(range(8)) and not engines.playing

        engines.admit(1)
        await settle()
        await engines.finish(*engines.playing)
        assert await engines.take(2) == list(range(8, 16))  # after a single round

    asyncio.run(run())


def test_an_error_of_any_group_ends_the_wait():
    async def play(task, index):
        if index == 3:
            raise ZeroDivisionError
        await asyncio.Event().wait()

    async def run():
        buffer = Buffer(range(9), play, bool, Schedule(prompts=2, steps=9, max_staleness=1), Position())
        buffer.admit(0)
        with pytest.raises(ZeroDivisionError):
            await buffer.take(1)
        await buffer.close()
        assert len(asyncio.all_tasks()) == 1

    asyncio.run(run())


schedules = st.builds(Schedule, st.integers(1, 4), st.just(6), st.integers(0, 3), st.integers(0, 2))
some = st.sets(st.integers(0, 60), max_size=40)


@given(schedules, st.integers(1, 30), some, some, st.sets(st.integers(1, 5)), st.randoms(use_true_random=False))
def test_each_task_trains_once_an_epoch_within_the_bound_across_kills(schedule, tasks, tied, left_out, kills, draws):
    async def run():
        engines, trained = Engines(schedule, tasks, None, tied, left_out), []
        engines.admit(0)
        for step in range(1, 7):
            batch = await engines.take_finishing_at_random(step, draws)
            assert all(step - 1 - engines.started_at[index] <= schedule.max_staleness for index in batch)
            assert len(set(batch) - tied if schedule.resamples else batch) <= schedule.prompts <= len(batch)
            trained += batch
            at = engines.buffer.position(step)
            assert sorted(trained) == sorted(set(range(at.prompts)) - set(at.pending) - left_out)
            if step in kills:
                await engines.buffer.close()
                engines = Engines(schedule, tasks, at, tied, left_out)
            engines.admit(step)
        assert not at.pending and not engines.playing
        assert [index // tasks for index in trained] == sorted(index // tasks for index in trained)

    asyncio.run(run())


@given(st.integers(1, 4), st.integers(0, 3), some, some, st.randoms(use_true_random=False))
def test_without_staleness_the_batches_do_not_depend_on_timing(prompts, resamples, tied, left_out, draws):
    def expected(indices):
        batch, counts = [], Counter()
        while counts["kept"] < prompts:
            batch.append(next(indices))
            counts["replaced" if batch[-1] in tied and counts["replaced"] < prompts * resamples else "kept"] += 1
        return batch

    async def run():
        engines = Engines(Schedule(prompts, 4, resamples=resamples), tied=tied, left_out=left_out)
        indices = (index for index in range(1000) if index not in left_out)
        for step in range(1, 5):
            engines.admit(step - 1)
            assert await engines.take_finishing_at_random(step, draws) == expected(indices)

    asyncio.run(run())


def test_a_resumed_run_plays_the_tasks_that_were_pending():
    async def run():
        play = lambda task, index: asyncio.sleep(0, (index, task))  # noqa: E731
        buffer = Buffer(range(50), play, bool, Schedule(prompts=3, steps=9), Position(2, prompts=8, pending=(1, 5)))
        buffer.admit(2)
        return await buffer.take(3)

    order = list(zip(range(9), in_training_order(range(50), 0), strict=False))
    assert asyncio.run(run()) == [order[1], order[5], order[8]]
