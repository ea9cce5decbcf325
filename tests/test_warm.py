"""A process that starts warm behaves as a new interpreter does."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil
import pytest
import torch

from tests.support.cluster import ROOT
from tests.support.warm import WARM, behind

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="nothing starts warm by a GPU")]
WAITS = "import time; print('ready', flush=True); time.sleep(100)"


@contextmanager
def started(source, **env):
    command = [sys.executable, "-m", "tests.support.probe", source]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with psutil.Popen(command, cwd=ROOT, env=os.environ | WARM | env, text=True, **pipes) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.kill()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_it_has_the_libraries_and_its_own_streams_environment_and_exit_code(tmp_path):
    source = "import tempfile; print(input(), sys.modules['torch'].get_num_threads(), tempfile.gettempdir())"
    with started(source + "; sys.exit('failed')", OMP_NUM_THREADS="2", TMPDIR=str(tmp_path)) as process:
        assert process.communicate("hello\n") == (f"hello 2 {tmp_path}\n", "failed\n") and process.returncode == 1


def test_a_setting_that_libraries_read_on_import_gets_a_new_interpreter():
    with started("print('torch' in sys.modules)", HF_HOME="elsewhere") as process:
        assert process.communicate() == ("False\n", "")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("victim", [psutil.Process, behind])
def test_the_stand_in_and_its_fork_end_together(victim, how):
    with started(WAITS) as process:
        process.stdout.readline()
        fork = behind(process.pid)
        victim(process.pid).send_signal(how)
        assert fork.pid != process.pid and process.wait(60) == -how
        wait_until(lambda: not fork.is_running())


def test_stopping_the_stand_in_stops_its_fork():
    with started(WAITS) as process:
        process.stdout.readline()
        process.suspend()
        wait_until(lambda: behind(process.pid).status() == psutil.STATUS_STOPPED)
        process.resume()
        wait_until(lambda: behind(process.pid).status() != psutil.STATUS_STOPPED)


def test_what_a_worker_has_started_ends_with_it():
    with started("import subprocess; subprocess.Popen(['sleep', '100']); " + WAITS) as process:
        process.stdout.readline()
        [child] = behind(process.pid).children()
        process.kill()
        wait_until(lambda: not child.is_running())
