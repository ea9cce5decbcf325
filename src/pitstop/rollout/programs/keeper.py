"""Starts programs in temporary folders, and leaves no process or folder of theirs however their owner ends.

It runs as a script, on the standard library alone. Its standard input is a socket on which the owner hands over two
descriptors for each program: a link, and the program's standard input. A fork then reads the request from the link,
keeps the program until it exits or the link is closed, and writes back how it ended.

Unlike `launch/keeper.py`, it leaves its owner's tree of processes, which a nursery kills all at once, and it follows
descendants that leave their process group.
"""

import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

REWARD_VARIABLE = "PITSTOP_REWARD_FILE"
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_OUTPUT_BYTES, _REWARD_BYTES, _PIPE_BYTES = 4096, 256, 1 << 16
_prctl = ctypes.CDLL(None).prctl


def main() -> None:
    if os.fork():
        return
    control = socket.socket(fileno=0)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):  # a scheduler signals every process of a job
        signal.signal(number, lambda *_: None)  # programs would inherit SIG_IGN
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while handed := socket.recv_fds(control, 1, 2)[1]:
        if not os.fork():
            control.close()
            with suppress(ConnectionError, json.JSONDecodeError):  # the owner has left
                _serve(socket.socket(fileno=handed[0]), stdin=handed[1])
            return
        for descriptor in handed:
            os.close(descriptor)


def _serve(link: socket.socket, stdin: int) -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # so that a daemon becomes a child of this process
    request = json.loads(link.makefile("rb").readline())
    try:
        with tempfile.TemporaryDirectory(prefix="pitstop-program-", ignore_cleanup_errors=True) as folder:
            ending = _run(request["argv"], request["env"], Path(folder), stdin, link)
    except OSError as error:
        ending = {"failure": f"cannot be started ({error})"}
    link.sendall(json.dumps(ending).encode() + b"\n")


def _run(argv: list[str], env: dict[str, str], folder: Path, stdin: int, link: socket.socket) -> dict[str, Any]:
    work, scratch, reward = folder / "work", folder / "tmp", folder / "reward"
    work.mkdir()
    scratch.mkdir()
    exits, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    program = subprocess.Popen(
        argv,
        cwd=work,
        env=env | {"PWD": str(work), "TMPDIR": str(scratch), REWARD_VARIABLE: str(reward)},
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
        preexec_fn=lambda: _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
    )
    assert program.stdout
    pipe, output = program.stdout.fileno(), b""
    try:
        os.close(stdin)
        watched = [link.fileno(), exits, pipe]
        while program.poll() is None and link.fileno() not in (ready := select.select(watched, [], [])[0]):
            for descriptor in ready:
                if not (part := os.read(descriptor, _PIPE_BYTES)):
                    watched.remove(descriptor)
                elif descriptor == pipe:
                    output = (output + part)[-_OUTPUT_BYTES:]
    finally:
        program.kill()
        code = program.wait()
        _end_descendants()
    if select.select([pipe], [], [], 0)[0]:
        output = (output + os.read(pipe, _PIPE_BYTES))[-_OUTPUT_BYTES:]
    failure = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
    return {"failure": failure if code else "", "output": output.decode(errors="replace"), "reward": _start_of(reward)}


def _end_descendants() -> None:
    """Kills this process's children until it has none. The children of each become its own."""
    with suppress(ChildProcessError):
        while True:
            for child in map(int, Path(f"/proc/self/task/{os.getpid()}/children").read_bytes().split()):
                with suppress(PermissionError):
                    os.kill(child, signal.SIGKILL)
            os.wait()


def _start_of(file: Path) -> str | None:
    if not file.is_file():
        return None
    with file.open(errors="replace") as text:
        return text.read(_REWARD_BYTES)


if __name__ == "__main__":
    main()
