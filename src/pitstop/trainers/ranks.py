"""The controller's client of all ranks of a trainer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

from pitstop.algorithms.packing import pack
from pitstop.config import TrainerConfig
from pitstop.protocols import Example, Gap
from pitstop.rpc import Client, Empty, together
from pitstop.trainers.messages import Accumulate, Publish, Save, Update

T = TypeVar("T")


def data_ranks(config: TrainerConfig) -> list[int]:
    """For each rank, which share of a batch it works on.

    Ranks count through a tensor-parallel group, then through the shares, then through the pipeline's stages.
    """
    shares = config.ranks // (config.tp * config.pp)
    return [rank // config.tp % shares for rank in range(config.ranks)]


class Ranks:
    def __init__(self, clients: Sequence[Client], config: TrainerConfig) -> None:
        self._clients, self._config = clients, config

    async def address(self) -> str:
        return await self._clients[0].call("/address", Empty(), str, self._config.timeout_s)

    async def accumulate(self, examples: Sequence[Example], version: int) -> Gap:
        lengths = [len(example.trajectory.tokens) for example in examples]
        batch_tokens = sum(sum(example.trajectory.sampled) for example in examples)
        whose = data_ranks(self._config)
        shares = [
            Accumulate([[examples[index] for index in indices] for indices in share], batch_tokens, version)
            for share in pack(lengths, max(whose) + 1, self._config.micro_batch_tokens)
        ]
        gaps = await self._each("/accumulate", [shares[index] for index in whose], Gap)
        # Only a pipeline's last stage has logprobs, and all its tensor-parallel ranks have the same ones.
        return sum(gaps[:: self._config.tp], Gap())

    async def update(self, lr: float) -> float:
        return (await self._each("/update", [Update(lr)] * len(self._clients), float))[0]

    async def publish(self, version: int) -> None:
        await self._each("/publish", [Publish(version)] * len(self._clients), Empty)

    async def save(self, folder: Path) -> None:
        await self._each("/save", [Save(str(folder))] * len(self._clients), Empty)

    async def _each(self, route: str, bodies: Sequence[Any], reply: type[T]) -> list[T]:
        pairs = zip(self._clients, bodies, strict=True)
        return await together(client.call(route, body, reply, self._config.timeout_s) for client, body in pairs)
