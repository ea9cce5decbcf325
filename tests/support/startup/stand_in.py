"""Has a fork server run this process's `python -m` command, and stands in for the fork until that ends."""

import marshal
import os
import signal
import socket
import sys
import zlib
from contextlib import suppress
from pathlib import Path

FOLDER_VARIABLE = "PITSTOP_TEST_FORK_SERVERS"
_READ_AT_IMPORT = ("CUDA_", "HF_", "LD_", "PYTHONHASHSEED", "SGLANG_", "TORCH_", "TRANSFORMERS_", "VLLM_")
_OURS = ("pitstop", "tests", "benchmarks")
_FORWARDED = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


def address():
    """A socket named after what a fork cannot change, so that a process finds only a server that is like itself."""
    fixed = [sys.prefix, os.getuid(), os.sched_getaffinity(0), Path("/proc/self/limits").read_text()]
    fixed += [Path("/proc/self/ns", kind).readlink() for kind in ("ipc", "mnt", "net", "pid", "uts")]
    fixed += sorted(item for item in os.environ.items() if item[0].startswith(_READ_AT_IMPORT))
    return f"{os.environ[FOLDER_VARIABLE]}/{zlib.crc32(repr(fixed).encode())}"


def hand_over():
    """Returns only if no server can run the command, and then this process runs it as usual."""
    match sys.orig_argv[1:]:
        case ["-m", module, *_] | ["-P", "-m", module, *_] if module.partition(".")[0] in _OURS:
            pass
        case _:
            return
    folder = str(Path.cwd())
    path = sys.path if sys.flags.safe_path else [folder, *sys.path]
    with socket.socket(socket.AF_UNIX) as server, server.makefile("rb") as replies:
        try:
            server.connect(address())
            socket.send_fds(server, [b"."], [0, 1, 2])
            server.sendall(marshal.dumps((os.getpid(), module, sys.argv, path, folder, dict(os.environ))))
            fork = marshal.load(replies)
        except (KeyError, OSError, EOFError):
            return
        for number in _FORWARDED:
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda number, _: _forward(fork, number))
        code = marshal.load(replies)
    if code < 0:
        if -code != signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        signal.raise_signal(-code)
    os._exit(code)


def _forward(fork, number):
    with suppress(ProcessLookupError):
        os.kill(fork, number)
