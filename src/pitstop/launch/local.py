"""Runs commands as processes of this machine."""

import asyncio
import os
import re
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Self

from pitstop.errors import WorkerError
from pitstop.launch import keeper
from pitstop.launch.logs import excerpt
from pitstop.protocols import Command
from pitstop.rpc import ANNOUNCEMENT

_ANNOUNCED = re.compile(rf"^{ANNOUNCEMENT}(\S+)\n", re.MULTILINE)
_POLL_S = 0.05


@dataclass
class _Running:
    name: str
    log: Path
    keeper: subprocess.Popen[bytes]

    def check(self) -> None:
        if (code := self.keeper.poll()) is None:
            return
        how = f"exited with code {code}"
        if code - 128 in set(signal.Signals):
            how = f"was killed by {signal.Signals(code - 128).name}"
        if code - 128 == signal.SIGKILL:
            how += ", perhaps for lack of memory"
        raise WorkerError(f"{self.name} {how}.\n{excerpt(self.log)}")


class LocalLauncher:
    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._running: list[_Running] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for running in self._running:
            running.keeper.terminate()
        for running in self._running:
            with suppress(subprocess.TimeoutExpired):  # stuck in the kernel; nothing more can be done
                running.keeper.communicate(timeout=30)

    async def start(self, command: Command, timeout_s: float) -> str:
        log = self._logs / f"{command.name}.log"
        # torch would keep its compile cache in the command's own TMPDIR, and so compile again in every run.
        cache = {"TORCHINDUCTOR_CACHE_DIR": f"{tempfile.gettempdir()}/pitstop-inductor-{os.getuid()}"}
        with log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-I", "-S", keeper.__file__, *command.argv],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**cache, **os.environ, **command.env, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,  # Ctrl-C is for the controller, which then ends the workers
            )
        self._running.append(running := _Running(command.name, log, process))
        try:
            async with asyncio.timeout(timeout_s):
                while not (announced := _ANNOUNCED.search(log.read_text(errors="replace"))):
                    running.check()
                    await asyncio.sleep(_POLL_S)
        except TimeoutError:
            raise WorkerError(f"{command.name} did not start within {timeout_s:g} s.\n{excerpt(log)}") from None
        return announced[1]

    async def failure(self) -> NoReturn:
        while True:
            for running in self._running:
                running.check()
            await asyncio.sleep(_POLL_S)
