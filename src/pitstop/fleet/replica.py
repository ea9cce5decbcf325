"""Drives one engine replica from the controller, through the one sequence that refits it."""

import asyncio
import time
from collections.abc import Awaitable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

import aiohttp

from pitstop.config.schema import EngineConfig, InFlight
from pitstop.errors import WorkerError
from pitstop.messages import EngineInfo
from pitstop.protocols import Engine, KeepsCache, Process
from pitstop.refit import TornError
from pitstop.refit.publisher.server import stage_replica, verify_replica
from pitstop.rpc import Client


@dataclass(frozen=True)
class RefitStats:
    """Holds the times and the traffic of a refit, which become the `refit/` metrics."""

    stall_s: float  # the longest commit, from the call to its answer; a replica is paused for less
    stage_s: float
    bytes: int  # to all replicas
    relayed: int  # how many of them came from other replicas
    transport: str
    mode: str
    verify_s: float = 0.0  # to read the live weights back, while the replica generates

    @classmethod
    def of_all(cls, refits: Sequence[Self]) -> Self:
        return cls(
            stall_s=max(refit.stall_s for refit in refits),
            stage_s=max(refit.stage_s for refit in refits),
            verify_s=max(refit.verify_s for refit in refits),
            bytes=sum(refit.bytes for refit in refits),
            relayed=sum(refit.relayed for refit in refits),
            transport=refits[0].transport,
            mode="streamed" if any(refit.mode == "streamed" for refit in refits) else "staged",
        )


@dataclass(frozen=True)
class Endpoint:
    """Holds all that a process needs to call a replica."""

    engine: type[Engine]
    name: str
    url: str
    token: str = field(repr=False)
    timeout_s: float

    def connect(self, session: aiohttp.ClientSession) -> Engine:
        return self.engine(Client(session, self.name, self.url, self.token), self.timeout_s)


@dataclass(eq=False)
class Replica:
    """Is the controller's handle on one engine server, which it attaches, refits and releases."""

    name: str
    url: str
    engine: Engine
    info: EngineInfo
    timeout_s: float  # for each phase of a refit
    process: Process | None = None  # if this run started it
    endpoint: Endpoint | None = None  # for rollout workers
    max_sequences: int = EngineConfig().max_sequences
    in_flight: InFlight = "recompute"  # what its refits do to the KV cache of running requests
    load: int = 0  # the episodes that are routed to it
    latest: RefitStats | None = None  # of its last refit
    _address: str = ""
    _released: bool = False
    _blocking_call: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def attach(self, address: str) -> None:
        await self._restore()
        await self._blocking(self.engine.attach(address, self.name, self.timeout_s))
        self._address = address

    async def release(self) -> None:
        """Frees its memory for a trainer on the same GPUs. It stays paused until the next refit."""
        if not self._released:
            self._released = True
            await self._blocking(self.engine.release(self.timeout_s))

    async def refit(self, version: int) -> RefitStats:
        """Stages the version while the replica generates, commits it once all ranks are ready, and verifies it."""
        began = time.perf_counter()
        await self._restore()
        staged = await stage_replica(self._address, self.name, self.info.ranks, version, self.timeout_s)
        ready = time.perf_counter()
        await self._blocking(self._commit(version))
        committed = time.perf_counter()
        await self._verify(version)
        moved = staged.bytes, staged.relayed, staged.transport, staged.mode
        self.latest = RefitStats(committed - ready, ready - began, *moved, verify_s=time.perf_counter() - committed)
        return self.latest

    async def read_back(self, version: int) -> None:
        """Raises TornError, naming the tensors, unless its live weights are still those of its last refit."""
        await verify_replica(self._address, self.name, self.info.ranks, version, self.timeout_s)

    @property
    def released(self) -> bool:
        return self._released

    @property
    def blocked(self) -> bool:
        """Says whether it is in a call that keeps it from answering others, and that has its own deadline."""
        return self._blocking_call.locked()

    async def _commit(self, version: int) -> None:
        if self.in_flight == "recompute":
            return await self.engine.commit(version, self.timeout_s)
        if not isinstance(self.engine, KeepsCache):
            raise WorkerError(f'{self.name} cannot keep the KV cache of running requests; use in_flight = "recompute"')
        return await self.engine.commit_keeping(version, self.timeout_s)

    async def _verify(self, version: int) -> None:
        """Reads the weights back. The version arrived whole, so wrong ones are this replica's fault: a WorkerError."""
        try:
            await self.read_back(version)
        except TornError as error:
            with suppress(WorkerError):  # it is refused, and the engine then stays paused as after any torn commit
                await self._blocking(self.engine.commit(version, self.timeout_s))
            raise WorkerError(str(error)) from None

    async def _restore(self) -> None:
        if self._released:
            await self._blocking(self.engine.restore(self.timeout_s))
            self._released = False

    async def _blocking(self, call: Awaitable[None]) -> None:
        async with self._blocking_call:
            await call
