"""Holds a run's share of one node in a Ray actor, and runs its commands there."""

import asyncio
import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

import psutil
import ray

from pitstop.announcement import Announced
from pitstop.launch.child import INTERFACE_VARIABLES, POLL_S, Child
from pitstop.launch.environment import on_this_node

# An actor that exits kills its own children outright. A keeper must outlive it, to end the command's descendants.
# The keeper ends its command if this shell goes, so the shell must survive a signal to every process of a job.
_SHELL = ("sh", "-c", 'trap : HUP INT TERM; "$@"; exit $?', "sh")
_CHUNK_BYTES = 64 << 10  # small enough to come back in the reply, and not through Ray's object store
_WAIT_S = 1.0


class NodeAgent:
    """Starts, reads and stops commands on its node. The controller knows each by a number."""

    def __init__(self) -> None:
        self._commands: dict[int, tuple[Child, IO[bytes]]] = {}
        address = ray.util.get_node_ip_address()
        interfaces = [name for name, own in psutil.net_if_addrs().items() if any(a.address == address for a in own)]
        self._env = {name: os.environ.get(name, each) for name in INTERFACE_VARIABLES for each in interfaces}
        self._env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray.get_gpu_ids()))  # Ray can be told not to set it

    async def absent(self, paths: Sequence[str]) -> list[str]:
        return [path for path in paths if not Path(path).exists()]

    async def start(self, number: int, argv: Sequence[str], env: Mapping[str, str], network: Mapping[str, str]) -> None:
        """Starts a command. `network` has the controller's settings of NCCL and UCX.

        `env` holds the token, and perhaps the user's secrets. Ray neither stores nor shows a call's arguments, as it
        does a runtime environment.
        """
        output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by the last read
        self._commands[number] = Child(argv, self._env | on_this_node(network, env), output, _SHELL), output

    async def read(self, number: int, offset: int) -> tuple[bytes, Announced, str | None]:
        """Waits a moment for more of its output. Says what it has announced and, after the last, how it ended."""
        child, output = self._commands[number]
        deadline = time.monotonic() + _WAIT_S
        while True:
            ending, announced = child.ending, child.announced
            if chunk := os.pread(output.fileno(), _CHUNK_BYTES, offset):
                return chunk, announced, None
            if ending:
                del self._commands[number]
                output.close()
                await child.stop()
            if ending or time.monotonic() > deadline:
                return b"", announced, ending
            await asyncio.sleep(POLL_S)

    async def stop(self, number: int) -> None:
        if number in self._commands:
            await self._commands[number][0].stop()
