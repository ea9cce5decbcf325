"""A command as the controller sees it, wherever it runs: a log that grows, and in time an ending."""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol

from pitstop.announcement import ANNOUNCEMENT
from pitstop.errors import UnreachableError
from pitstop.launch.child import POLL_S
from pitstop.launch.logs import excerpt

_ANNOUNCED = re.compile(rf"^{ANNOUNCEMENT}(\S+)\n", re.MULTILINE)


class Running(Protocol):
    @property
    def ending(self) -> str | None:
        """How it ended, to follow its name. Its log is then complete."""

    async def stop(self) -> None: ...


@dataclass
class LoggedProcess:
    name: str
    log: Path
    running: Running
    url: str = ""

    async def await_url(self, offset: int, timeout_s: float) -> None:
        """Reads the log from `offset` on. A command that fails to start is stopped."""
        try:
            async with asyncio.timeout(timeout_s):
                while not (announced := _ANNOUNCED.search(self.log.read_bytes()[offset:].decode(errors="replace"))):
                    await self._pause()
        except BaseException as error:
            await self.stop()
            if isinstance(error, TimeoutError):
                raise self._error(f"did not start within {timeout_s:g} s") from None
            raise
        self.url = announced[1]

    async def failure(self) -> NoReturn:
        while True:
            await self._pause()

    async def stop(self) -> None:
        await self.running.stop()

    async def _pause(self) -> None:
        if ending := self.running.ending:
            raise self._error(ending)
        await asyncio.sleep(POLL_S)

    def _error(self, what: str) -> UnreachableError:
        return UnreachableError(f"{self.name} {what}.\n{excerpt(self.log)}")
