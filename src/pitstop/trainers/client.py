"""Calls all ranks of a trainer from the controller."""

import itertools
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pitstop.concurrency import together
from pitstop.config.schema import TrainerConfig
from pitstop.protocols import Example, Role, Trajectory
from pitstop.rpc import Client, Empty
from pitstop.trainers.messages import Folder, Forward, ForwardBackward, Info, OptimStep, Publish
from pitstop.trainers.packing import pack

T = TypeVar("T")
Number: Any = float | None  # in a reply; msgspec writes null for a float that is not finite


def data_ranks(config: TrainerConfig) -> list[int]:
    """Returns each rank's data-parallel index, which says which share of a batch it works on.

    Ranks count through a tensor-parallel group, then through the shares, then through the pipeline's stages.
    """
    shares = config.ranks // (config.tp * config.pp)
    return [rank // config.tp % shares for rank in range(config.ranks)]


class TrainerClient:
    """Packs each batch into micro-batches, sends every rank its share, and puts the replies back in order."""

    def __init__(self, clients: Sequence[Client], config: TrainerConfig) -> None:
        self._clients, self._config = clients, config
        self._info: Info | None = None

    async def address(self) -> str:
        return (await self._described()).address

    async def ping(self) -> None:
        await self._each("/ping", [Empty()] * len(self._clients), Empty)

    async def forward(self, trajectories: Sequence[Trajectory], role: Role = "policy") -> list[list[float]]:
        return await self._scatter("/forward", trajectories, trajectories, lambda share: Forward(share, role))

    async def forward_backward(self, examples: Sequence[Example], role: Role = "policy") -> list[list[float]]:
        trajectories = [example.trajectory for example in examples]
        return await self._scatter(
            "/forward_backward", examples, trajectories, lambda share: ForwardBackward(share, role)
        )

    async def optim_step(self, lr: float, role: Role = "policy") -> float:
        return _float((await self._each("/optim_step", [OptimStep(lr, role)] * len(self._clients), Number))[0])

    async def publish(self, version: int) -> None:
        await self._each("/publish", [Publish(version)] * len(self._clients), Empty)

    async def save(self, folder: Path) -> None:
        await self._each("/save", [Folder(str(folder))] * len(self._clients), Empty)

    async def checkpoint(self, folder: Path) -> None:
        await self._each("/checkpoint", [Folder(str(folder))] * len(self._clients), Empty)

    async def checkpointed(self) -> None:
        await self._each("/checkpointed", [Empty()] * len(self._clients), Empty)

    async def restore(self, folder: Path) -> None:
        await self._each("/restore", [Folder(str(folder))] * len(self._clients), Empty)

    async def _described(self) -> Info:
        self._info = self._info or await self._clients[0].call("/info", Empty(), Info, self._config.timeout_s)
        return self._info

    async def _scatter(
        self, route: str, items: Sequence[T], trajectories: Sequence[Trajectory], message: Callable[[list], Any]
    ) -> list[list[float]]:
        dp_ranks, shared = data_ranks(self._config), (await self._described()).shares_prefix
        sequences = [trajectory.tokens for trajectory in trajectories]
        shares = pack(sequences, max(dp_ranks) + 1, self._config.micro_batch_tokens, shared)
        bodies = [message([[items[index] for index in indices] for indices in share]) for share in shares]
        replies = await self._each(route, [bodies[share] for share in dp_ranks], list[list[Number]])
        outputs: dict[int, list[Number]] = {}
        for share, reply in zip(dp_ranks, replies, strict=True):
            if reply:  # only a pipeline's last stage has any
                outputs.update(zip(itertools.chain(*shares[share]), reply, strict=True))
        return [list(map(_float, outputs[index])) for index in range(len(items))]

    async def _each(self, route: str, bodies: Sequence[Any], reply: type[T]) -> list[T]:
        pairs = zip(self._clients, bodies, strict=True)
        return await together(client.call(route, body, reply, self._config.timeout_s) for client, body in pairs)


def _float(number: float | None) -> float:
    return math.nan if number is None else number
