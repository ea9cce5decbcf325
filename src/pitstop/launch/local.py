"""Runs commands as processes of this machine."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pitstop.launch.child import Child
from pitstop.launch.process import LoggedProcess
from pitstop.protocols import Claim, Command, Node


class LocalLauncher:
    """Starts each command as a child of this process, with its output in a log file."""

    @staticmethod
    def nodes() -> list[Node]:
        return []

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._children: list[Child] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(child.stop() for child in self._children))

    async def reserve(self, claims: Sequence[Claim], patience_s: float) -> None:
        """Does nothing, because nothing keeps account of one machine."""

    async def address(self, node: str) -> str:
        return node

    async def start(self, command: Command, timeout_s: float) -> LoggedProcess:
        log = self._logs / f"{command.name}.log"
        with log.open("ab") as output:
            earlier = output.tell()
            child = Child(command.argv, command.env, output)
        self._children.append(child)
        process = LoggedProcess(command.name, log, earlier, child)
        await process.await_url(timeout_s)
        return process
