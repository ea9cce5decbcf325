"""A command under its keeper, on the machine that this code runs on."""

import asyncio
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

from pitstop.launch import keeper

POLL_S = 0.05
STOP_S = 30  # after which a process is stuck in the kernel, and nothing more can be done
INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")


class Child:
    def __init__(
        self, argv: Sequence[str], env: Mapping[str, str], output: IO[bytes], through: Sequence[str] = ()
    ) -> None:
        """`through` is a command that runs the keeper."""
        # torch would keep its compile cache in the command's own TMPDIR, and so compile again in every run.
        cache = {"TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/pitstop-inductor-{os.getuid()}"}
        self._keeper = subprocess.Popen(
            [*through, sys.executable, "-I", "-S", keeper.__file__, *argv],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**cache, **os.environ, **env, "PYTHONUNBUFFERED": "1"},
            start_new_session=True,  # Ctrl-C is for the controller, which then ends the workers
            bufsize=0,
        )

    @property
    def ending(self) -> str | None:
        if (code := self._keeper.poll()) is None:
            return None
        if code - 128 not in set(signal.Signals):
            return f"exited with code {code}"
        killer = signal.Signals(code - 128)
        return f"was killed by {killer.name}" + ", perhaps for lack of memory" * (killer == signal.SIGKILL)

    async def stop(self) -> None:
        assert self._keeper.stdin
        if not self._keeper.stdin.closed:
            with self._keeper.stdin, suppress(BrokenPipeError):
                self._keeper.stdin.write(b"\n")  # closing is not enough, if a fork holds the pipe too
        with suppress(TimeoutError):
            async with asyncio.timeout(STOP_S):
                while not self.ending:
                    await asyncio.sleep(POLL_S)
