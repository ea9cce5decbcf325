"""The engine replicas of a run: where requests go, and the one sequence that refits them."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass

from pitstop.protocols import Engine, EngineInfo, GenerateRequest, Sample
from pitstop.refit.switchboard import stage_replica
from pitstop.rpc import together

MAX_REQUESTS = 128  # in flight on one replica; a request is a whole group


@dataclass
class Replica:
    name: str
    engine: Engine
    info: EngineInfo
    load: int = 0  # samples in flight
    released: bool = False


@dataclass(frozen=True)
class Refit:
    stall_s: float  # the longest commit, from the call to its answer; a replica is paused for less
    stage_s: float
    bytes: int  # to all replicas
    relayed: int  # how many of them came from other replicas
    transport: str
    mode: str


class Fleet:
    def __init__(self, replicas: Sequence[Replica], timeout_s: float) -> None:
        self.replicas = replicas
        self._timeout_s = timeout_s
        self._room = asyncio.Semaphore(MAX_REQUESTS * len(replicas))
        self._address = ""

    async def generate(self, request: GenerateRequest) -> list[Sample]:
        """A group stays on one replica, which then computes its prompt once."""
        async with self._room:
            replica = min(self.replicas, key=lambda replica: replica.load)
            replica.load += len(request.seeds)
            try:
                return await replica.engine.generate(request)
            finally:
                replica.load -= len(request.seeds)

    async def attach(self, address: str) -> None:
        self._address = address
        await together(replica.engine.attach(address, replica.name, self._timeout_s) for replica in self.replicas)

    async def release(self) -> None:
        """Frees the engines' memory for a trainer on the same GPUs. They stay paused until the next refit."""

        async def release(replica: Replica) -> None:
            await replica.engine.release(self._timeout_s)
            replica.released = True

        await together(map(release, self.replicas))

    async def refit(self, version: int) -> Refit:
        """Each replica stages while it generates, and switches as soon as all its ranks are ready."""
        refits = await together(self._refit(replica, version) for replica in self.replicas)
        return Refit(
            stall_s=max(refit.stall_s for refit in refits),
            stage_s=max(refit.stage_s for refit in refits),
            bytes=sum(refit.bytes for refit in refits),
            relayed=sum(refit.relayed for refit in refits),
            transport=refits[0].transport,
            mode="streamed" if any(refit.mode == "streamed" for refit in refits) else "staged",
        )

    async def _refit(self, replica: Replica, version: int) -> Refit:
        began = time.perf_counter()
        if replica.released:
            await replica.engine.restore(self._timeout_s)
            replica.released = False
        staged = await stage_replica(self._address, replica.name, replica.info.ranks, version, self._timeout_s)
        ready = time.perf_counter()
        await replica.engine.commit(version, self._timeout_s)
        stall_s = time.perf_counter() - ready
        return Refit(stall_s, ready - began, staged.bytes, staged.relayed, staged.transport, staged.mode)
