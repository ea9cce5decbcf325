"""Calls all ranks of a trainer from the controller."""

import asyncio
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from pitstop import codec
from pitstop.algorithms.objective import reads_reference, reads_sampling_logprobs
from pitstop.concurrency import together
from pitstop.config.schema import TrainerConfig
from pitstop.errors import InputError, WorkerError
from pitstop.protocols import LossSpec, Role
from pitstop.rpc import Client, Empty
from pitstop.trainers.messages import Enqueue, Fetch, Folder, Forward, ForwardBackward, Info, OptimStep, Publish
from pitstop.trainers.packing import pack
from pitstop.trajectory import Example, Trajectory, joined

T = TypeVar("T")
MESSAGE_BYTES = 4 << 20  # of micro-batches or of outputs in one message; a larger micro-batch goes alone


@dataclass(frozen=True)
class _Share:
    """Holds the ranks that work on one share of each batch."""

    ranks: list[Client]
    reporter: Client  # the one that is asked for the outputs


class TrainerClient:
    """Packs each batch into micro-batches, streams every rank its share, and puts the outputs back in order."""

    def __init__(self, clients: Sequence[Client], config: TrainerConfig) -> None:
        self._clients, self._config = clients, config
        self._infos: list[Info] = []
        self._calls = itertools.count()
        self._one_batch = asyncio.Lock()  # a rank holds the micro-batches of one call

    async def address(self) -> str:
        return (await self._described())[0].address

    async def ping(self) -> None:
        await self._each("/ping", Empty(), Empty)

    async def forward(
        self, examples: Sequence[Example], role: Role = "policy", temperature: float = 1.0
    ) -> list[np.ndarray]:
        parts = [Example([_without_logprobs(segment)]) for example in examples for segment in example.segments]
        return _by_example(examples, await self._run("/forward", parts, lambda call: Forward(call, role, temperature)))

    async def forward_backward(
        self, examples: Sequence[Example], loss: LossSpec, role: Role = "policy"
    ) -> list[np.ndarray]:
        for name in ("old", "reference", "returns"):  # or the loss would depend on who shares a micro-batch
            if len({getattr(example, name) is None for example in examples}) > 1:
                raise InputError(f"some of a batch's examples have `{name}`, and others do not")
        parts = [_trimmed(part, loss, role) for example in examples for part in example.by_segment()]
        outputs = await self._run("/forward_backward", parts, lambda call: ForwardBackward(call, role, loss))
        return _by_example(examples, outputs)

    async def optim_step(self, lr: float, role: Role = "policy") -> float:
        return (await self._each("/optim_step", OptimStep(lr, role), float))[0]

    async def publish(self, version: int) -> None:
        await self._each("/publish", Publish(version), Empty)

    async def save(self, folder: Path) -> None:
        await self._each("/save", Folder(str(folder)), Empty)

    async def checkpoint(self, folder: Path) -> None:
        await self._each("/checkpoint", Folder(str(folder)), Empty)

    async def checkpointed(self) -> None:
        await self._each("/checkpointed", Empty(), Empty)

    async def restore(self, folder: Path) -> None:
        await self._each("/restore", Folder(str(folder)), Empty)

    async def _described(self) -> list[Info]:
        self._infos = self._infos or await self._each("/info", Empty(), Info)
        return self._infos

    async def _run(self, route: str, parts: Sequence[Example], request: Callable[[int], Any]) -> list[np.ndarray]:
        """Runs a pass over examples of one segment each, and returns their outputs.

        No rank starts before all have their micro-batches, so a call that is abandoned until then changes nothing.
        """
        segments = [part.segments[0] for part in parts]
        _check_extras(segments)
        infos = await self._described()
        shares, tokens = _shares(self._clients, infos), [segment.tokens for segment in segments]
        packed = pack(tokens, len(shares), self._config.micro_batch_tokens, infos[0].shares_prefix)
        orders = [list(itertools.chain(*micro_batches)) for micro_batches in packed]
        async with self._one_batch:
            call = next(self._calls)
            await together(
                self._send(share, _messages(call, parts, micro_batches))
                for share, micro_batches in zip(shares, packed, strict=True)
            )
            await self._each(route, request(call), Empty)
            fetched = await together(
                self._fetch(share, call, [segments[index].sampled_count for index in order])
                for share, order in zip(shares, orders, strict=True)
            )
        outputs = dict(zip(itertools.chain(*orders), itertools.chain(*fetched), strict=True))
        return [outputs[index] for index in range(len(parts))]

    async def _send(self, share: _Share, messages: Iterable[bytes]) -> None:
        for message in messages:
            await together(rank.call("/enqueue", message, Empty, self._config.timeout_s) for rank in share.ranks)

    async def _fetch(self, share: _Share, call: int, counts: Sequence[int]) -> list[np.ndarray]:
        """Returns the outputs of each of a share's segments, which have so many sampled tokens."""
        outputs = np.empty(sum(counts), np.float32)
        step = MESSAGE_BYTES // outputs.itemsize
        for start in range(0, len(outputs), step):
            request = Fetch(call, start, start + step)
            page = await share.reporter.call("/fetch", request, np.ndarray, self._config.timeout_s)
            outputs[start : start + step] = page
        return [outputs[start:stop] for start, stop in itertools.pairwise([0, *itertools.accumulate(counts)])]

    async def _each(self, route: str, body: Any, reply: type[T]) -> list[T]:
        return await together(client.call(route, body, reply, self._config.timeout_s) for client in self._clients)


def _shares(clients: Sequence[Client], infos: Sequence[Info]) -> list[_Share]:
    shares, places = [], [info.place for info in infos]
    for data_rank in range(1 + max(place.data_rank for place in places)):
        members = [rank for rank, place in enumerate(places) if place.data_rank == data_rank]
        reporters = [rank for rank in members if places[rank].has_outputs]
        if not reporters:
            raise WorkerError(f"no trainer rank has the outputs of data-parallel rank {data_rank}")
        shares.append(_Share([clients[rank] for rank in members], clients[reporters[0]]))
    return shares


def _messages(call: int, parts: Sequence[Example], micro_batches: Iterable[Sequence[int]]) -> Iterator[bytes]:
    """Yields one share's `Enqueue` messages. Each is encoded only when it is asked for."""
    waiting: list[Any] = []
    size = 0
    for indices in micro_batches:
        encoded = codec.encode([_in_float32(parts[index]) for index in indices])
        if waiting and size + len(encoded) > MESSAGE_BYTES:
            yield codec.encode(Enqueue(call, waiting))
            waiting, size = [], 0
        waiting.append(msgspec.Raw(encoded))
        size += len(encoded)
    yield codec.encode(Enqueue(call, waiting))


@np.errstate(over="ignore")  # an infinity makes the ranks skip the update
def _in_float32(example: Example) -> Example:
    arrays = {name: each for name, each in msgspec.structs.asdict(example).items() if isinstance(each, np.ndarray)}
    return msgspec.structs.replace(example, **{name: np.asarray(each, np.float32) for name, each in arrays.items()})


def _trimmed(part: Example, loss: LossSpec, role: Role) -> Example:
    """Returns an example of one segment without the arrays that the call's loss cannot read."""
    [segment] = part.segments
    if role == "value":
        return Example([_without_logprobs(segment)], part.weight, returns=part.returns)
    segments = [segment if reads_sampling_logprobs(loss) else _without_logprobs(segment)]
    reference = part.reference if reads_reference(loss) else None
    return msgspec.structs.replace(part, segments=segments, reference=reference, returns=None)


def _without_logprobs(segment: Trajectory) -> Trajectory:
    return msgspec.structs.replace(segment, logprobs=segment.logprobs[:0])


def _check_extras(segments: Sequence[Trajectory]) -> None:
    """Refuses extras that cannot be stacked. A rank would find that out while the others wait for it in the pass."""

    def described(segment: Trajectory) -> str:
        kinds = []
        for name, rows in sorted(segment.extras.items()):
            token = "token" if len(rows) == len(segment.tokens) else "sampled token"
            kinds.append(f"{name} ({rows.dtype}{list(rows.shape[1:])} for each {token})")
        return ", ".join(kinds) or "none"

    kinds = sorted(set(map(described, segments)))
    if len(kinds) > 1:
        raise InputError(
            f"a batch's trajectories must have the same extras, but one has {kinds[0]}; another {kinds[1]}"
        )


def _by_example(examples: Sequence[Example], outputs: Iterable[np.ndarray]) -> list[np.ndarray]:
    rest = iter(outputs)
    return [joined([next(rest) for _ in example.segments]) for example in examples]
