"""Imports an interpreter's libraries once, and runs each stand-in's command in a fork.

Each command has two processes here: the fork, and its parent, a watcher that ties it to the stand-in.
"""

import ctypes
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import preloads
import stand_in

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_POLL_S = 0.02
_prctl = ctypes.CDLL(None).prctl


def serve(name):
    """Returns in a new process for each stand-in, with its connection and the variables that the imports have set."""
    with socket.create_server(stand_in.address(), family=socket.AF_UNIX) as listener:
        os.dup2(2, 1)
        _wait_for_stand_in(listener)
        before = dict(os.environ)
        getattr(preloads, name)()
        gc.freeze()  # or a fork's first collection would copy every page
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for the watchers
        while True:
            _wait_for_stand_in(listener)
            connection, _ = listener.accept()
            if not os.fork():
                signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                return connection, dict(os.environ.items() - before.items())
            connection.close()


def _wait_for_stand_in(listener):
    """Standard input closes when the tests end, however they do."""
    if sys.stdin in select.select([listener, sys.stdin], [], [])[0]:
        os._exit(0)


def watch(fork, connection, standing_in, record, is_worker):
    """Reports how the fork ends, or kills it when the stand-in has gone."""
    ended, stopped = os.pidfd_open(fork), False
    with suppress(OSError):
        connection.sendall(marshal.dumps(fork))
        while not select.select([connection, ended], [], [], _POLL_S)[0]:
            if stopped != _is_stopped(standing_in):  # it cannot catch SIGSTOP to pass it on
                stopped = not stopped
                os.kill(fork, signal.SIGSTOP if stopped else signal.SIGCONT)
    os.kill(fork, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(fork, 0)[1])
    record.unlink(missing_ok=True)
    with suppress(OSError):
        connection.sendall(marshal.dumps(code))
    if is_worker:  # its keeper sees only the stand-in's group
        importlib.import_module("pitstop.launch.keeper").end_group(fork)
    os._exit(0)


def _is_stopped(pid):
    return "\nState:\tT" in Path(f"/proc/{pid}/status").read_text()


def become(streams, argv, path, folder, env):
    """Takes on what a new interpreter would have had."""
    import numpy
    import torch

    os.setsid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", buffering=1 if env.get("PYTHONUNBUFFERED") else -1, closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[:], sys.path[:], tempfile.tempdir = argv, path, None
    torch.set_num_threads(int(env.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))))
    torch.default_generator.seed()
    numpy.random.seed()


def main():
    connection, set_by_imports = serve(sys.argv[1])
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile("rb") as request:
        standing_in, module, argv, path, folder, env = marshal.load(request)
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    record = Path(os.environ[stand_in.FOLDER_VARIABLE], f"fork-of-{standing_in}")
    if fork := os.fork():
        for stream in streams:
            os.close(stream)
        watch(fork, connection, standing_in, record, is_worker=module != "pitstop")
    connection.close()
    record.write_text(str(os.getpid()))  # before the command says anything that a test may act on
    become(streams, argv, path, folder, set_by_imports | env)
    runpy.run_module(module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
