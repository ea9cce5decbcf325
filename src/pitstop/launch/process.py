"""A command as the controller sees it, wherever it runs: what it announces, a log that grows, and in time an ending."""

import asyncio
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol

from pitstop.announcement import Announced
from pitstop.errors import UnreachableError
from pitstop.launch.child import POLL_S
from pitstop.launch.logs import errors_in, excerpt, recent_lines


class CommandHandle(Protocol):
    @property
    def announced(self) -> Announced: ...

    @property
    def ending(self) -> str | None:
        """Says how it ended, in words to follow its name. Its log and its announcements are then complete."""

    async def stop(self) -> None: ...


@dataclass
class LoggedProcess:
    name: str
    log: Path
    offset: int  # at which this command's part of the log begins
    handle: CommandHandle
    url: str = ""

    async def await_url(self, timeout_s: float) -> None:
        """Waits until the command listens. One that fails to start is stopped."""
        try:
            async with asyncio.timeout(timeout_s):
                while not (url := self.handle.announced.url):
                    await self._pause()
        except BaseException as error:
            await self.stop()
            if isinstance(error, TimeoutError):
                raise self._error(f"did not start within {timeout_s:g} s") from None
            raise
        self.url = url

    async def failure(self) -> NoReturn:
        while True:
            await self._pause()

    async def stop(self) -> None:
        await self.handle.stop()

    async def _pause(self) -> None:
        ending = self.handle.ending  # read first, so that no announcement can come after it
        if cause := self.handle.announced.failure:
            raise UnreachableError(f"{self.name} failed: {cause}\nIts log is {self.log}.")
        if ending:
            raise self._error(ending)
        await asyncio.sleep(POLL_S)

    def _error(self, what: str) -> UnreachableError:
        lines = recent_lines(self.log, self.offset)
        if what.endswith("SIGKILL") and not errors_in(lines):
            what += ", perhaps for lack of memory"
        return UnreachableError(f"{self.name} {what}.\n{excerpt(self.log, lines)}")
