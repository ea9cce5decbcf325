import asyncio
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pitstop.controller.buffer import Buffer


@pytest.mark.parametrize("max_staleness", [0, 2])
def test_prompts_start_no_earlier_than_the_bound_allows_and_come_back_in_order(max_staleness):
    async def run():
        started = []

        async def sample(task, index):
            started.append(index)
            await asyncio.sleep(0.001 * (-index % 3))
            return task

        async with Buffer(itertools.count(100), sample, prompts=3, steps=5, max_staleness=max_staleness) as buffer:
            for version in range(5):
                buffer.admit(version)
                assert await buffer.take(bool, 0) == [100 + 3 * version + offset for offset in range(3)]
                assert started == list(range(3 * min(5, version + 1 + max_staleness)))

    asyncio.run(run())


@given(st.integers(0, 3), st.integers(1, 4), st.integers(0, 3), st.sets(st.integers(0, 60)))
def test_resampling_is_bounded_loses_no_prompt_and_keeps_the_bound_on_staleness(
    max_staleness, prompts, resamples, useless
):
    async def run():
        admitted_at, taken = {}, []

        def sample(task, index):
            admitted_at[task] = version
            return asyncio.sleep(0, task)

        settings = {"prompts": prompts, "steps": 6, "max_staleness": max_staleness}
        async with Buffer(itertools.count(), sample, **settings) as buffer:
            for version in range(6):
                buffer.admit(version)
                batch = await buffer.take(useless.__contains__, resamples)
                assert all(version - admitted_at[task] <= max_staleness for task in batch)
                useful = len(set(batch) - useless)
                assert useful <= prompts <= len(batch) <= prompts * (1 + resamples)
                assert useful == prompts or len(batch) >= prompts + resamples
                taken += batch
        assert taken == list(admitted_at)

    asyncio.run(run())


@settings(max_examples=50)
@given(st.integers(0, 3), st.integers(1, 4), st.integers(0, 2), st.sets(st.integers(0, 40)), st.integers(1, 5))
def test_prompts_that_are_left_out_are_replaced_and_a_resumed_run_gets_the_same_batches(
    max_staleness, prompts, resamples, left_out, stop
):
    async def run(step, taken):
        admitted_at, steps = {}, []

        def sample(task, index):
            admitted_at[task] = version
            return asyncio.sleep(0, None if task in left_out else task)

        settings = {"prompts": prompts, "steps": 6, "max_staleness": max_staleness, "step": step, "taken": taken}
        async with Buffer(itertools.count(), sample, **settings) as buffer:
            for version in range(step, 6):
                buffer.admit(version)
                batch = await buffer.take(lambda task: task % 5 == 0, resamples)
                assert len(batch) >= prompts and all(version - admitted_at[task] <= max_staleness for task in batch)
                steps.append((batch, buffer.taken))
        return steps

    whole = asyncio.run(run(0, 0))
    assert [task for batch, _ in whole for task in batch] == sorted(set(range(whole[-1][1])) - left_out)
    assert asyncio.run(run(stop, whole[stop - 1][1])) == whole[stop:]
