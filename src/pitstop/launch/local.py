"""Runs commands as processes of this machine."""

import asyncio
import os
import re
import signal
import subprocess
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from pitstop.errors import WorkerError
from pitstop.launch.logs import excerpt
from pitstop.protocols import Command
from pitstop.rpc import ANNOUNCEMENT

# The leader of each command's process group. When the pipe on its input closes, as it does however the controller
# ends, it removes the command's temporary files and kills the group: the command and whatever that has started.
_KEEPER = 'trap "" HUP INT TERM; read _; rm -rf "$0"; kill -KILL 0'
_POLL_S = 0.05


@dataclass
class _Running:
    name: str
    log: Path
    keeper: subprocess.Popen[bytes]
    process: subprocess.Popen[bytes]

    def check(self) -> None:
        if (code := self.process.poll()) is not None:
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            raise WorkerError(f"{self.name} {how}.\n{excerpt(self.log)}")


class LocalLauncher:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._running: list[_Running] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for running in self._running:
            _end(running.keeper)
        for running in self._running:
            with suppress(subprocess.TimeoutExpired):  # stuck in the kernel; nothing more can be done
                running.process.wait(30)

    async def start(self, command: Command, timeout_s: float) -> str:
        running = self._spawn(command)
        self._running.append(running)
        try:
            async with asyncio.timeout(timeout_s):
                while not (found := re.search(rf"^{ANNOUNCEMENT}(\S+)\n", running.log.read_text(errors="replace"), re.M)):
                    running.check()
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            raise WorkerError(f"{command.name} did not start within {timeout_s:g} s.\n{excerpt(running.log)}") from None
        return found[1]

    async def failure(self) -> NoReturn:
        while True:
            for running in self._running:
                running.check()
            await asyncio.sleep(_POLL_S)

    def _spawn(self, command: Command) -> _Running:
        log = self._logs / f"{command.name}.log"
        scratch = tempfile.mkdtemp(prefix="pitstop-")
        quiet = subprocess.DEVNULL
        keeper = subprocess.Popen(
            ["sh", "-c", _KEEPER, scratch], stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, process_group=0
        )
        env = {**os.environ, **command.env, "TMPDIR": scratch, "PYTHONUNBUFFERED": "1"}
        # torch would put its compile cache in TMPDIR, and compile again in every run.
        env.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{tempfile.gettempdir()}/pitstop-inductor-{os.getuid()}")
        try:
            with log.open("wb") as output:
                process = subprocess.Popen(
                    command.argv, stdin=quiet, stdout=output, stderr=output, env=env, process_group=keeper.pid
                )
        except OSError as error:
            _end(keeper)
            raise WorkerError(f"cannot start {command.name}: {error}") from None
        return _Running(command.name, log, keeper, process)


def _end(keeper: subprocess.Popen[bytes]) -> None:
    with suppress(subprocess.TimeoutExpired):
        keeper.communicate(timeout=5)
        return
    os.killpg(keeper.pid, signal.SIGKILL)
    keeper.wait()
