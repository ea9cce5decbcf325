import asyncio
import itertools

import pytest

from pitstop.loop.buffer import Buffer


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
                assert await buffer.take() == [100 + 3 * version + offset for offset in range(3)]
                assert started == list(range(3 * min(5, version + 1 + max_staleness)))

    asyncio.run(run())
