"""Watches a command wherever it runs, and explains its failure from what it announced or else from its log."""

import asyncio
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn, Protocol

from pitstop.announcement import LISTENING, Announced
from pitstop.errors import UnreachableError
from pitstop.launch.child import POLL_S

_CAUSE = re.compile(r"^(\[rank\d+\]: |\(\w+ pid=\d+\) )?[\w.]*(Error|Exception)\b|: error: ")
_BEFORE, _AFTER, _WIDTH = 6, 4, 400
_RECENT_BYTES = 1 << 16


class CommandHandle(Protocol):
    """Is what a launcher keeps of a command that it has started."""

    @property
    def announced(self) -> Announced: ...

    @property
    def ending(self) -> str | None:
        """Says how it ended, in words to follow its name. Its log and its announcements are then complete."""

    async def stop(self) -> None: ...


@dataclass
class LoggedProcess:
    """Implements Process for any launcher, from a command's handle and its log."""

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
        lines = _recent_lines(self.log, self.offset)
        if what.endswith("SIGKILL") and not _errors_in(lines):
            what += ", perhaps for lack of memory"
        return UnreachableError(f"{self.name} {what}.\n{_excerpt(self.log, lines)}")


def _recent_lines(log: Path, offset: int) -> list[str]:
    """Returns the last lines of the log. Those before `offset` are an earlier command's."""
    with log.open("rb") as file:
        file.seek(max(offset, log.stat().st_size - _RECENT_BYTES))
        return [line for line in file.read().decode(errors="replace").splitlines() if line.strip(" ^~")]


def _errors_in(lines: list[str]) -> list[int]:
    """Returns the indices of the lines that name an error, but not of those that the worker survived at its start."""
    started = max((index for index, line in enumerate(lines) if LISTENING in line), default=0)
    return [index for index in range(started, len(lines)) if _CAUSE.search(lines[index])]


def _excerpt(log: Path, lines: list[str]) -> str:
    """Shows the lines round the first error and then the last error, or else the last lines."""
    if not lines:
        return f"Its log, {log}, is empty."
    errors = _errors_in(lines) or [len(lines) - 1]
    shown = lines[max(0, errors[0] - _BEFORE) : errors[0] + _AFTER + 1]
    if errors[-1] > errors[0] + _AFTER:
        shown += ["...", lines[errors[-1]]]
    return "\n".join([f"From {log}:", *(f"  | {line[:_WIDTH]}" for line in shown)])
