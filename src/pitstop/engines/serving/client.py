"""Calls an `EngineServer` from the controller."""

from typing import ClassVar

import numpy as np

from pitstop.inspection import Inspect, Inspection
from pitstop.messages import Attach, Commit, EngineInfo, EngineStatus, GenerateRequest, ScoreRequest
from pitstop.rpc import Client, Empty
from pitstop.trajectory import Sample


class ServingClient:
    """Implements the calls of the `Engine` protocol. An adapter adds how its server starts and what it can do."""

    stops_at_strings = True
    returns_sampling_masks = True
    memory_flags: ClassVar[dict[str, str]] = {"--cache-mb": "MiB"}

    def __init__(self, client: Client, timeout_s: float) -> None:
        self._client, self.timeout_s = client, timeout_s

    async def info(self) -> EngineInfo:
        return await self._client.call("/info", Empty(), EngineInfo, self.timeout_s)

    async def progress(self) -> int:
        return (await self._client.call("/info", Empty(), EngineStatus, None)).progress

    async def generate(self, request: GenerateRequest) -> list[Sample]:
        return await self._client.call("/generate", request, list[Sample], None)

    async def score(self, request: ScoreRequest) -> list[np.ndarray]:
        return await self._client.call("/score", request, list[np.ndarray], None)

    async def attach(self, address: str, replica: str, timeout_s: float) -> None:
        await self._client.call("/attach", Attach(address, replica, timeout_s), Empty, 2 * timeout_s)

    async def commit(self, version: int, timeout_s: float) -> None:
        await self._client.call("/commit", Commit(version), Empty, timeout_s)

    async def commit_keeping(self, version: int, timeout_s: float) -> None:
        await self._client.call("/commit", Commit(version, keep=True), Empty, timeout_s)

    async def inspect(self, request: Inspect, timeout_s: float) -> Inspection:
        return await self._client.call("/inspect", request, Inspection, timeout_s)

    async def release(self, timeout_s: float) -> None:
        await self._client.call("/release", Empty(), Empty, timeout_s)

    async def restore(self, timeout_s: float) -> None:
        await self._client.call("/restore", Empty(), Empty, timeout_s)
