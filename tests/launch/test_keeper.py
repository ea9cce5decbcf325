import os
import signal
import subprocess
import sys
from pathlib import Path

from pitstop.launch import keeper
from pitstop.launch.ray.agent import _SHELL

SLOW_TO_END = """
import os, signal, time
from multiprocessing.shared_memory import SharedMemory

signal.signal(signal.SIGTERM, signal.SIG_IGN)
memory = SharedMemory(create=True, size=1)
if not os.fork():
    print(memory.name, flush=True)
time.sleep(100)
"""


def test_shared_memory_is_removed_even_if_a_descendant_has_to_be_killed():
    command = [sys.executable, "-I", "-S", keeper.__file__, sys.executable, "-c", SLOW_TO_END]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        memory = Path("/dev/shm", process.stdout.readline().strip())
        assert memory.is_file()
    left = memory.exists()
    memory.unlink(missing_ok=True)
    assert not left


def test_sigterm_ends_only_a_command_that_has_nothing_to_save():
    command = [sys.executable, "-I", "-S", keeper.__file__, "sh", "-c", "sleep 0.3; echo started; sleep 1; exit 7"]
    for env, code in [({}, 7), ({keeper.EXPENDABLE_VARIABLE: "1"}, 128 + signal.SIGKILL)]:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=os.environ | env) as process:
            process.stdout.readline()
            process.terminate()
            assert process.wait() == code


def test_a_command_on_a_ray_node_outlives_a_signal_to_the_shell_above_its_keeper():
    keeping = [sys.executable, "-I", "-S", keeper.__file__, "sh", "-c", "echo started; sleep 0.5; exit 7"]
    with subprocess.Popen([*_SHELL, *keeping], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.terminate()
        assert process.wait() == 7
