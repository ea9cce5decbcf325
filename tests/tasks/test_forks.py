import asyncio
import multiprocessing
import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from pitstop.concurrency import together
from pitstop.errors import PitstopError
from pitstop.tasks.clock import Clock, Overdue
from pitstop.tasks.forks import Died, ForkPool, Nursery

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


class Forks:
    """Is a pool that calls one function, and has a nursery to itself."""

    def __init__(self, function, size=1, load=None):
        self.nursery = Nursery(lambda _: SimpleNamespace(call=function, load=load))
        self.pool = ForkPool(self.nursery, "test", size, load and (lambda fork: fork.request("load")))

    def call(self, limit_s, *arguments):
        return self.pool.call("call", *arguments, patience_s=limit_s)

    def many(self, count, limit_s=60):
        return asyncio.run(together(self.call(limit_s) for _ in range(count)))


@pytest.mark.parametrize("how", [*STUCK, "hears no signal"])
def test_a_stuck_call_is_killed_with_what_it_started_and_the_next_one_works(how):
    def function(stuck):
        if stuck:
            STUCK.get(how, lambda: sum(range(10**15)))()
        sessions = [False, True] if stuck is None else []
        return os.getpid(), *(subprocess.Popen(["sleep", "1000"], start_new_session=own).pid for own in sessions)

    async def calls():
        started = await forks.call(60, None)
        later = Forks(print)  # it has copies of the sockets
        with pytest.raises(Overdue):
            await forks.call(0.1, True)
        assert all(map(has_ended, started)) and later
        assert (await forks.call(60, False))[0] != started[0]

    forks = Forks(function)
    asyncio.run(calls())


def test_waiting_and_loading_are_not_counted_and_a_caller_that_leaves_does_not_end_the_process():
    forks = Forks(lambda seconds: time.sleep(seconds) or os.getpid(), load=lambda: time.sleep(0.7))

    async def calls():
        first = await forks.call(0.5, 0)
        leaving = asyncio.create_task(forks.call(60, 0.7))
        await asyncio.sleep(0.01)
        leaving.cancel()
        assert await forks.call(0.5, 0) == first

    asyncio.run(calls())


def test_a_quick_function_with_a_slow_import_keeps_to_one_process():
    assert len(set(Forks(os.getpid, 16, load=lambda: time.sleep(2)).many(16))) == 1


@pytest.mark.parametrize("where", ["here", "in a subprocess"])
def test_calls_that_compute_do_not_crowd_the_cores(where, monkeypatch):
    def compute():
        if where == "here":
            sum(range(10**7))
        else:
            subprocess.run([sys.executable, "-S", "-c", "sum(range(10**7))"], start_new_session=True)
        return os.getpid()

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(2))
    assert 2 <= len(set(Forks(compute, 8).many(8))) <= 4  # one may start in the moment between two calls


def test_a_pool_goes_on_with_the_processes_that_could_start(tmp_path, caplog):
    def function():
        while not (tmp_path / "gate").exists():
            time.sleep(0.01)
        return os.getpid()

    async def open_the_gate():
        while "FileExistsError" not in caplog.text:
            await asyncio.sleep(0.01)
        (tmp_path / "gate").touch()

    forks = Forks(function, 4, load=(tmp_path / "only one").mkdir)
    first, second, _ = asyncio.run(together([forks.call(60), forks.call(60), open_the_gate()]))
    assert first == second and forks.pool.size == 1


def test_a_large_message_arrives_whole():
    assert asyncio.run(Forks(bytes.upper).call(60, b"ab" * 2**21)) == b"AB" * 2**21


def test_a_fork_that_takes_many_blocking_steps_is_heard_while_a_large_answer_is_unsent():
    async def step():
        time.sleep(0.05)

    async def steps():
        return len(await together(Clock(60).run(step()) for _ in range(40)))

    async def large():
        return bytes(2**23)

    async def calls():
        fork = await nursery.fork("test")
        return await together(fork.call(method, patience_s=1) for method in ("large", "steps"))

    nursery = Nursery(lambda _: SimpleNamespace(large=large, steps=steps))
    answer, count = asyncio.run(calls())
    assert (len(answer), count) == (2**23, 40)


def test_a_fork_ignores_the_jobs_signals_and_what_it_starts_does_not():
    def function():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            os.kill(os.getppid(), number)
            os.kill(os.getpid(), number)
        program, began = subprocess.Popen(["sleep", "1000"]), multiprocessing.Event()
        (fork := multiprocessing.Process(target=lambda: began.set() or time.sleep(1000))).start()
        began.wait()
        program.terminate()
        fork.terminate()
        fork.join()
        return program.wait(), fork.exitcode

    assert Forks(function).many(2) == [(-signal.SIGTERM, -signal.SIGTERM)] * 2


def test_a_fork_does_not_share_a_connection_that_was_open():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0] as accepted,
    ):
        accepted.send(b"for the parent")
        assert Forks(lambda: client.recv(99)).many(1) == [b""] and client.recv(99) == b"for the parent"


def test_losing_the_nursery_is_our_failure_and_not_the_functions():
    forks = Forks(os.getppid)
    os.kill(nursery := asyncio.run(forks.call(60)), signal.SIGKILL)
    assert has_ended(nursery)
    with pytest.raises(PitstopError, match="is gone"):
        for _ in range(100):
            with suppress(Died):  # its last process may outlive it by a moment
                asyncio.run(forks.call(60))


def test_closing_it_ends_its_processes_and_writes_out_their_files(tmp_path):
    files = []
    forks = Forks(lambda: files.append((tmp_path / "log").open("w")) or (files[0].write("kept"), os.getpid()))
    _, pid = asyncio.run(forks.call(60))
    forks.nursery.close()
    assert has_ended(pid) and (tmp_path / "log").read_text() == "kept"


@pytest.mark.parametrize("end", ["", "os.kill(os.getpid(), 9)"])
def test_stuck_calls_neither_hold_up_the_exit_nor_outlive_it(end):
    program = f"""
import asyncio, os, time, types
from pitstop.tasks.clock import Clock
from pitstop.tasks.forks import ForkPool, Nursery

async def main():
    print(*await pool.call("call", 0, patience_s=60), flush=True)
    stuck = [pool.call("call", 1000, patience_s=60), Clock(60).run(asyncio.to_thread(time.sleep, 1000))]
    await asyncio.wait(map(asyncio.create_task, stuck), timeout=0.1)
    {end}

served = types.SimpleNamespace(call=lambda seconds: time.sleep(seconds) or (os.getpid(), os.getppid()))
pool = ForkPool(Nursery(lambda _: served), "test", 1)
asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=50)
    assert [has_ended(int(pid)) for pid in done.stdout.split()] == [True, True] and not done.stderr
