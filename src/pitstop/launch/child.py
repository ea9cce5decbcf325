"""Runs a command under its keeper, on the machine that this code runs on."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

from pitstop.announcement import FILE_VARIABLE, Announced, read_announcements
from pitstop.launch import keeper

POLL_S = 0.05
STOP_S = 30  # after which a process is stuck in the kernel, and nothing more can be done
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


class Child:
    """Starts a command under a keeper process, reads what it announces, and stops it."""

    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], output: IO[bytes], through: Sequence[str] = ()
    ) -> None:
        """`through` is a command that runs the keeper."""
        # torch would keep its compile cache in the command's own TMPDIR, and so compile again in every run.
        cache = {"TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/pitstop-inductor-{os.getuid()}"}
        env = {**cache, **os.environ, **env, "PYTHONUNBUFFERED": "1"}
        env["PATH"] = _path_for(argv[0], env.get("PATH", os.defpath))
        # The keeper removes this file as it ends, however the controller does. It can still be read from here then.
        descriptor, env[FILE_VARIABLE] = tempfile.mkstemp(prefix="pitstop-announcements-")
        self._announcements, self._announcements_path = os.fdopen(descriptor, "rb"), Path(env[FILE_VARIABLE])
        self._announced = Announced()
        self._keeper = subprocess.Popen(
            [*through, sys.executable, "-I", "-S", keeper.__file__, *argv],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=env,
            start_new_session=True,  # Ctrl-C is for the controller, which then ends the workers
            bufsize=0,
        )

    @property
    def announced(self) -> Announced:
        if not self._announcements.closed:
            self._announcements.seek(0)
            self._announced = read_announcements(self._announcements.read())
        return self._announced

    @property
    def ending(self) -> str | None:
        if (code := self._keeper.poll()) is None:
            return None
        if code - 128 not in set(signal.Signals):
            return f"exited with code {code}"
        return f"was killed by {signal.Signals(code - 128).name}"

    async def stop(self) -> None:
        assert self._keeper.stdin
        if not self._keeper.stdin.closed:
            with self._keeper.stdin, suppress(BrokenPipeError):
                self._keeper.stdin.write(b"\n")  # closing is not enough, if a fork holds the pipe too
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_S):
                while not self.ending:
                    await asyncio.sleep(POLL_S)
        self._announced = self.announced
        self._announcements.close()
        self._announcements_path.unlink(missing_ok=True)


def _path_for(program: str, path: str) -> str:
    """Puts the program's folder first, as activating its environment would: engines call `ninja` and others by name."""
    found = shutil.which(program, path=path)
    return os.pathsep.join([str(Path(found).absolute().parent), path]) if found else path
