import asyncio
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from pitstop.errors import PitstopError
from pitstop.tasks.clock import Overdue
from pitstop.tasks.forks import Forks

STUCK = {
    "blocks": lambda: time.sleep(1000),
    "spins": lambda: any(False for _ in iter(int, 1)),
    "matches": lambda: re.match("(a+)+$", "a" * 99 + "!"),
    "multiplies": lambda: 9**9**9,
}


def has_ended(pid):
    with suppress(psutil.NoSuchProcess):
        for _ in range(1000):
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
            time.sleep(0.01)
        return False
    return True


@pytest.mark.parametrize("how", [*STUCK, "hears no signal"])
def test_a_stuck_call_is_killed_with_what_it_started_and_the_next_one_works(how):
    def function(stuck):
        if stuck:
            STUCK.get(how, lambda: sum(range(10**15)))()
        return os.getpid(), stuck is None and subprocess.Popen(["sleep", "1000"]).pid

    async def calls():
        started = await forks.call(60, None)
        later = Forks(print, 1)  # it has copies of the sockets
        with pytest.raises(Overdue):
            await forks.call(0.1, True)
        assert all(map(has_ended, started)) and later
        assert (await forks.call(60, False))[0] != started[0]

    forks = Forks(function, 1)
    asyncio.run(calls())


def test_waiting_for_a_process_is_not_counted_and_a_caller_that_leaves_does_not_end_it():
    forks = Forks(lambda seconds: time.sleep(seconds) or os.getpid(), 1)

    async def calls():
        first = await forks.call(60, 0)
        leaving = asyncio.create_task(forks.call(60, 1.5))
        await asyncio.sleep(0.01)
        leaving.cancel()
        assert await forks.call(1, 0) == first

    asyncio.run(calls())


def test_a_large_message_arrives_whole():
    assert asyncio.run(Forks(bytes.upper, 1).call(60, b"ab" * 2**21)) == b"AB" * 2**21


def test_losing_the_nursery_is_our_failure_and_not_the_functions():
    forks = Forks(os.getppid, 1)
    os.kill(nursery := asyncio.run(forks.call(60)), signal.SIGKILL)
    assert has_ended(nursery)
    for _ in range(3):
        with suppress(PitstopError):  # its last process may outlive it by a moment
            asyncio.run(forks.call(60))
    with pytest.raises(PitstopError, match="is gone"):
        asyncio.run(forks.call(60))


def test_dropping_it_ends_its_processes_and_writes_out_their_files(tmp_path):
    files = []
    forks = Forks(lambda: files.append((tmp_path / "log").open("w")) or (files[0].write("kept"), os.getpid()), 1)
    _, pid = asyncio.run(forks.call(60))
    del forks
    assert has_ended(pid) and (tmp_path / "log").read_text() == "kept"


@pytest.mark.parametrize("end", ["", "os.kill(os.getpid(), 9)"])
def test_stuck_calls_neither_hold_up_the_exit_nor_outlive_it(end):
    program = f"""
import asyncio, os, time
from pitstop.tasks.clock import Clock
from pitstop.tasks.forks import Forks

async def main():
    print(*await forks.call(60, 0), flush=True)
    stuck = [forks.call(60, 1000), Clock(60).run(asyncio.to_thread(time.sleep, 1000))]
    await asyncio.wait(map(asyncio.create_task, stuck), timeout=0.1)
    {end}

forks = Forks(lambda seconds: time.sleep(seconds) or (os.getpid(), os.getppid()), 1)
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=50)
    assert [has_ended(int(pid)) for pid in done.stdout.split()] == [True, True] and not done.stderr
