import asyncio
import os
import sys
from pathlib import Path

import msgspec
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pitstop.announcement import Announced, read_announcements
from pitstop.errors import WorkerError
from pitstop.launch.local import LocalLauncher
from pitstop.protocols import Command


def python(source):
    return Command("worker", [sys.executable, "-c", f"from pitstop.announcement import *\n{source}"], {})


def launch(logs, source, then=None, timeout_s=30):
    async def run():
        async with LocalLauncher(logs) as launcher:
            process = await launcher.start(python(source), timeout_s)
            return await then(process) if then else process.url

    return asyncio.run(run())


def test_leaving_ends_stubborn_descendants_and_removes_their_files(tmp_path):
    source = """
import multiprocessing.shared_memory, signal, subprocess, tempfile, time
memory = multiprocessing.shared_memory.SharedMemory(create=True, size=1)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "100"])
announce(f",{child.pid},{memory.name},{tempfile.mkdtemp()},", 0)
time.sleep(100)
"""
    _, pid, memory, folder, _ = launch(tmp_path, source).split(",")
    assert not psutil.pid_exists(int(pid)) and not Path(folder).exists() and not Path("/dev/shm", memory).exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("try: {}['key']\nfinally: print('noise\\n' * 99)", r"(?s)exited with code 1.*worker.log.*\| KeyError: 'key'"),
        ("import os; os.kill(os.getpid(), 9)", "killed by SIGKILL"),
        ("import time; print('loading'); time.sleep(100)", r"(?s)did not start within 2 s.*\| loading"),
    ],
)
def test_a_command_that_does_not_start_is_reported_with_its_log(tmp_path, source, message):
    with pytest.raises(WorkerError, match=message) as caught:
        launch(tmp_path, source, timeout_s=2)
    assert str(caught.value).count("\n") < 15


def test_a_command_that_dies_later_is_noticed(tmp_path):
    with pytest.raises(WorkerError, match="worker exited with code 3"):
        launch(tmp_path, "announce('host', 1); exit(3)", lambda process: process.failure())


def test_the_announcement_gets_through_a_log_that_splits_every_write(tmp_path):
    source = """
import os, sys, time

class Interleaved:
    def write(self, text):
        for character in text:
            os.write(1, f"{character}INFO: a line of the engine's".encode())

    def flush(self): ...

sys.stdout = Interleaved()
announce("127.0.0.1", 8123)
time.sleep(100)
"""
    assert launch(tmp_path, source) == "http://127.0.0.1:8123"


def test_the_first_exception_is_reported_although_the_process_hangs_on(tmp_path):
    source = """
import threading, time
threading.Thread(target=time.sleep, args=[1000]).start()
with announcing_failure():
    try:
        {}["first"]
    finally:
        raise RuntimeError("second")
"""
    with pytest.raises(WorkerError, match=r"(?s)^worker failed: KeyError: 'first'.*which led to RuntimeError: second"):
        launch(tmp_path, source)


def test_a_command_that_kills_itself_after_an_error_is_not_blamed_on_memory(tmp_path):
    source = "import os; print('KeyError: first' + '\\nnoise' * 99 + '\\nOSError: last'); os.kill(os.getpid(), 9)"
    with pytest.raises(WorkerError, match=r"(?s)killed by SIGKILL\.\n.*KeyError: first.*OSError: last"):
        launch(tmp_path, source)
    with pytest.raises(WorkerError, match="perhaps for lack of memory") as caught:  # its log has the earlier one's
        launch(tmp_path, "import os; os.kill(os.getpid(), 9)")
    assert "KeyError" not in str(caught.value)


@given(st.lists(st.builds(Announced, st.none() | st.text(min_size=1), st.none() | st.text(min_size=1))), st.data())
def test_the_first_of_the_whole_announcements_count(announcements, data):
    lines = [msgspec.json.encode(each) + b"\n" for each in announcements]
    content = b"".join(lines)[: data.draw(st.integers(0, sum(map(len, lines))))]
    whole = announcements[: content.count(b"\n")]
    urls, failures = [each.url for each in whole if each.url], [each.failure for each in whole if each.failure]
    assert read_announcements(content) == Announced(*(next(iter(found), None) for found in (urls, failures)))


def test_the_folder_of_the_interpreter_leads_the_path(tmp_path, monkeypatch):
    for folder in ("env", "system"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "ninja").write_text(f"#!/bin/sh\nprintf {folder}")
        (tmp_path / folder / "ninja").chmod(0o755)
    (tmp_path / "env/python").symlink_to(sys.executable)  # as in a venv, whose link leads out of it
    monkeypatch.setenv("PATH", f"{tmp_path}/system:{os.environ['PATH']}")
    source = "import subprocess; subprocess.run('ninja')"

    async def run():
        async with LocalLauncher(tmp_path) as launcher:
            await launcher.start(Command("worker", [f"{tmp_path}/env/python", "-c", source], {}), 30)

    with pytest.raises(WorkerError, match=r"\| env$"):
        asyncio.run(run())
