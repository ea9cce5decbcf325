import asyncio
import signal
import time

import pytest

from pitstop.tasks.clock import Clock, Overdue
from tests.tasks.test_forks import STUCK


@pytest.mark.parametrize("how", STUCK)
@pytest.mark.parametrize("in_a_task", [False, True])
def test_a_coroutine_that_blocks_the_loop_is_interrupted_even_if_it_hides_that(how, in_a_task):
    async def stuck():
        try:
            STUCK[how]()
        except BaseException:
            return 0

    async def outer():
        return await (asyncio.gather(stuck()) if in_a_task else stuck())

    handler = signal.getsignal(signal.SIGALRM)
    with pytest.raises(Overdue):
        asyncio.run(Clock(0.05).run(outer()))
    assert signal.getsignal(signal.SIGALRM) is handler


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_coroutine_that_ignores_its_cancellation_is_dropped():
    async def stubborn():
        for _ in range(100):
            try:
                await asyncio.Event().wait()
            except BaseException:
                continue

    with pytest.raises(Overdue):
        asyncio.run(Clock(0.05).run(stubborn()))


def test_an_overdue_coroutine_may_clean_up():
    cleaned = []

    async def tidy():
        try:
            await asyncio.Event().wait()
        finally:
            cleaned.append(await asyncio.sleep(0.001, True))

    with pytest.raises(Overdue):
        asyncio.run(Clock(0.3).run(tidy()))
    assert cleaned == [True]


def test_a_stall_that_something_else_causes_is_not_held_against_a_coroutine():
    async def innocent():
        await asyncio.sleep(0.01)
        return await asyncio.sleep(0.01, "done")

    async def stalled():
        asyncio.get_running_loop().call_later(0.001, time.sleep, 0.6)
        return await Clock(0.5).run(innocent())

    assert asyncio.run(stalled()) == "done"
