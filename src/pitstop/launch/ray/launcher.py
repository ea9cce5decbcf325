"""Gives each command to the agent of its node."""

import asyncio
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from pitstop.concurrency import together
from pitstop.errors import InputError
from pitstop.launch.process import LoggedProcess
from pitstop.launch.ray.cluster import claimed_gpu_memory, free_nodes
from pitstop.launch.ray.remote import RemoteCommand
from pitstop.launch.ray.reservation import Reservation
from pitstop.protocols import Claim, Command


class RayLauncher:
    """Reserves a run's nodes on a Ray cluster, and starts its commands on them."""

    nodes = staticmethod(free_nodes)
    gpu_memory = staticmethod(claimed_gpu_memory)

    def __init__(self, logs: Path) -> None:
        self._logs = logs
        self._reservations: dict[str, Reservation] = {}
        self._remotes: list[RemoteCommand] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(remote.stop() for remote in self._remotes))
        for reservation in self._reservations.values():
            reservation.close()

    async def reserve(self, claims: Sequence[Claim], patience_s: float) -> None:
        self._reservations = {claim.node: Reservation(claim, patience_s) for claim in claims}
        await together(reservation.open() for reservation in self._reservations.values())

    async def address(self, node: str) -> str:
        await self._reservations[node].renew()
        return self._reservations[node].address

    async def start(self, command: Command, timeout_s: float) -> LoggedProcess:
        reservation, log = self._reservations[command.node], self._logs / f"{command.name}.log"
        await _check_files(command, reservation)
        with log.open("ab") as file:
            earlier = file.tell()
        remote = RemoteCommand(reservation.agent, reservation.address, command, log)
        self._remotes.append(remote)
        process = LoggedProcess(command.name, log, earlier, remote)
        await process.await_url(timeout_s)
        return process


async def _check_files(command: Command, reservation: Reservation) -> None:
    paths = {path: path for path in (command.argv[0], *command.reads) if Path(path).is_absolute()}
    with ExitStack() as stack:
        for folder in command.shares:  # the node may have a folder of its own by that name
            Path(folder).mkdir(parents=True, exist_ok=True)
            paths[stack.enter_context(tempfile.NamedTemporaryFile(dir=folder, prefix=".shared-")).name] = folder
        absent = await reservation.absent(list(paths))
    if absent:
        raise InputError(
            f"{command.name} needs {' and '.join(paths[path] for path in absent)}, which its node, "
            f"{reservation.address}, does not share with this one; use a file system that both mount at the same path"
        )
