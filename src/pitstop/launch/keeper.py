"""Runs one command, and ends it with all its descendants when it exits, or when standard input speaks or closes.

The controller holds the other end of that pipe, so this works however the controller ends. It runs as a script, on
the standard library alone. Its exit code is the command's, or 128 plus the signal that killed it.
"""

import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

EXPENDABLE_VARIABLE = "PITSTOP_EXPENDABLE"  # set for a command that has nothing to save
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_GRACE_S = 1.5


def _signal_group(group: int, how: signal.Signals, patience_s: float) -> bool:
    """Signals the group, and says whether it emptied in time."""
    deadline = time.monotonic() + patience_s
    with suppress(ProcessLookupError):
        os.killpg(group, how)
        while time.monotonic() < deadline:
            with suppress(ChildProcessError):
                while os.waitpid(-1, os.WNOHANG)[0]:
                    pass
            os.killpg(group, 0)
            time.sleep(0.01)
        return False
    return True


def _kill_all_but_trackers(group: int) -> None:
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended meanwhile
            pid = int(process.name)
            if os.getpgid(pid) == group and b"resource_tracker" not in (process / "cmdline").read_bytes():
                os.kill(pid, signal.SIGKILL)


def end_group(group: int) -> None:
    # Python's resource tracker ignores SIGTERM, and removes the group's shared memory once the others have gone.
    if not _signal_group(group, signal.SIGTERM, _GRACE_S):
        _kill_all_but_trackers(group)
        if not _signal_group(group, signal.SIGTERM, 4 * _GRACE_S):
            _signal_group(group, signal.SIGKILL, 20)


def main(argv: list[str]) -> int:
    controller = os.getppid()
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # orphans come here to be reaped, even in a container without an init
    with tempfile.TemporaryDirectory(prefix="pitstop-", ignore_cleanup_errors=True) as scratch:
        command = subprocess.Popen(
            argv,
            stdin=subprocess.DEVNULL,
            env={**os.environ, "TMPDIR": scratch},
            process_group=0,
            preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL),
        )
        # A scheduler signals every process of a job. The controller still needs the trainer to save. An engine is
        # killed now, because its own shutdown would kill the resource tracker that removes its shared memory.
        expendable = EXPENDABLE_VARIABLE in os.environ
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, (lambda *_: command.kill()) if expendable else signal.SIG_IGN)
        # The pipe may also be open in a process that the controller has forked.
        while command.poll() is None and os.getppid() == controller and not select.select([sys.stdin], [], [], 0.05)[0]:
            pass
        command.kill()
        code = command.wait()
        end_group(command.pid)
    if announcements := os.environ.get("PITSTOP_ANNOUNCEMENTS"):  # the launcher, if it lives, has the file open
        Path(announcements).unlink(missing_ok=True)
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
