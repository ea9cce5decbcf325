"""Starts Pitstop's processes without the seconds that importing torch, transformers and an engine takes.

Each interpreter has a fork server that has imported its libraries. A `python -m pitstop...` with WARM in its
environment hands its arguments, folder, environment and standard streams to a fork of that server, and stands in for
the fork: signals to it reach the fork, and it ends as the fork does. If no server fits, it runs as usual.

The fork is not the stand-in's child, so a test of what a process leaves behind goes without WARM.
"""

import os
import resource
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import psutil

from tests.support.startup.stand_in import FOLDER_VARIABLE

WARM = {"PITSTOP_TEST_WARM": "1"}
_SERVER = Path(__file__).parent / "startup/fork_server.py"


@contextmanager
def fork_servers(pythons):
    """`pythons` has an interpreter for each function in preloads.py. A server imports nothing until it is needed."""
    # A controller raises its limit on open files, and a server fits only a process that has its own limits.
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with tempfile.TemporaryDirectory(prefix="forks-") as folder, ExitStack() as stack:
        os.environ[FOLDER_VARIABLE] = folder
        stack.callback(os.environ.pop, FOLDER_VARIABLE)
        env = os.environ | {"OMP_NUM_THREADS": "1"}  # a pool of threads would not survive a fork
        options = {"env": env, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "process_group": 0}
        for name, python in pythons.items():
            if Path(python).exists():
                server = stack.enter_context(subprocess.Popen([python, _SERVER, name], **options))
                stack.callback(server.kill)
                server.stdout.read()  # which it closes once it listens
        yield


def behind(pid):
    """The process that does the work of `pid`, once that has started: its fork, or else itself."""
    record = Path(os.environ[FOLDER_VARIABLE], f"fork-of-{pid}")
    return psutil.Process(int(record.read_text()) if record.exists() else pid)
