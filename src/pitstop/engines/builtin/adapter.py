"""The controller's client of a built-in server."""

from typing import Any, ClassVar

import msgspec
from pydantic import PositiveInt, ValidationError

from pitstop.config import EngineConfig, Section
from pitstop.config_file import describe
from pitstop.errors import InputError
from pitstop.protocols import EngineInfo, GenerateRequest, Sample
from pitstop.rpc import Client, Empty


class Args(Section):
    """`engine.args`."""

    max_running: PositiveInt = 256
    max_prefill_tokens: PositiveInt = 8192
    cache_mb: PositiveInt | None = None


class Attach(msgspec.Struct):
    address: str
    replica: str
    timeout_s: float


class Commit(msgspec.Struct):
    version: int


class Builtin:
    module = "pitstop.engines.builtin.server"
    requires: ClassVar[dict[str, str]] = {}

    @staticmethod
    def check(config: EngineConfig, model_config: Any) -> None:
        if config.tp != 1:
            raise InputError("the built-in engine has no tensor parallelism; use engine.replicas, or another engine")
        if not isinstance(config.args, dict):
            raise InputError("the built-in engine takes engine.args as a table, not a list")
        try:
            Args.model_validate(config.args)
        except ValidationError as error:
            known = ", ".join(Args.model_fields)
            raise InputError(f"{describe(error, 'engine.args.')} (the built-in engine takes {known})") from None

    def __init__(self, client: Client, timeout_s: float) -> None:
        self._client, self._timeout_s = client, timeout_s

    async def info(self) -> EngineInfo:
        return await self._client.call("/info", Empty(), EngineInfo, self._timeout_s)

    async def generate(self, request: GenerateRequest) -> list[Sample]:
        return await self._client.call("/generate", request, list[Sample], self._timeout_s)

    async def attach(self, address: str, replica: str, timeout_s: float) -> None:
        await self._client.call("/attach", Attach(address, replica, timeout_s), Empty, 2 * timeout_s)

    async def pause(self, timeout_s: float) -> None:
        await self._client.call("/pause", Empty(), Empty, timeout_s)

    async def commit(self, version: int, timeout_s: float) -> None:
        await self._client.call("/commit", Commit(version), Empty, timeout_s)

    async def resume(self, timeout_s: float) -> None:
        await self._client.call("/resume", Empty(), Empty, timeout_s)
