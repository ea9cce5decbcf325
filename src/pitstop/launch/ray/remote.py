"""Follows a command that runs on another node."""

import asyncio
import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any

from ray.exceptions import RayError

from pitstop.announcement import Announced
from pitstop.launch.child import STOP_S
from pitstop.launch.environment import network_variables
from pitstop.protocols import Command

_numbers = itertools.count()


class RemoteCommand:
    """Has a node's agent run a command, and copies its output to the run's folder as it comes."""

    def __init__(self, agent: Any, address: str, command: Command, log: Path) -> None:
        self.announced = Announced()
        self.ending: str | None = None
        self._agent, self._address, self._number = agent, address, next(_numbers)
        self._started = agent.start.remote(self._number, list(command.argv), dict(command.env), network_variables())
        self._copying = asyncio.create_task(self._copy(log))

    async def stop(self) -> None:
        if self.ending:
            return
        with suppress(RayError, TimeoutError):  # an agent that is lost ends its commands by itself
            async with asyncio.timeout(STOP_S):
                await self._started
                await self._agent.stop.remote(self._number)
                await asyncio.wait([self._copying])
        self._copying.cancel()
        self.ending = self.ending or f"on {self._address} does not answer"

    async def _copy(self, log: Path) -> None:
        offset, ending = 0, None
        try:
            await self._started
            while not ending:
                chunk, self.announced, ending = await self._agent.read.remote(self._number, offset)
                offset += len(chunk)
                with suppress(OSError), log.open("ab") as file:  # a full disk costs the log, and not the worker
                    file.write(chunk)
            self.ending = f"on {self._address} {ending}"
        except RayError as error:
            self.ending = f"was lost with its node, {self._address}: {reason(error)}"


def reason(error: RayError) -> str:
    """Returns the cause, with which Ray's messages end after many lines of ids or of traceback."""
    return str(error).strip().splitlines()[-1].strip(" .")[:400]
