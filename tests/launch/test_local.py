import asyncio
import sys
from pathlib import Path

import psutil
import pytest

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
