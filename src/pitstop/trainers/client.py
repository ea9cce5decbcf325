"""Calls all ranks of a trainer from the controller."""

import asyncio
import itertools
import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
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
from pitstop.messages import LossSpec, Role, Scaling, Usage
from pitstop.ragged import Ragged
from pitstop.rpc import Client, Empty
from pitstop.trainers.activations import Budget
from pitstop.trainers.loss_scale import LossScale, read_scales, write_scales
from pitstop.trainers.messages import (
    OUT_OF_MEMORY,
    Enqueue,
    Fetch,
    Folder,
    Forward,
    ForwardBackward,
    Info,
    OptimStep,
    Passed,
    Publish,
)
from pitstop.trainers.packing import Packing, computed_tokens, pack
from pitstop.trajectory import ROUTED_EXPERTS, Example, Trajectory, joined

log = logging.getLogger("pitstop")
T = TypeVar("T")
MOST_HALVINGS = 4  # of the micro-batch, in one call
MESSAGE_BYTES = 4 << 20  # of micro-batches or of outputs in one message; a larger micro-batch goes alone


@dataclass(frozen=True)
class _Share:
    """Holds the ranks that work on one share of each batch."""

    ranks: list[Client]
    reporter: Client  # the one that is asked for the outputs


@dataclass(frozen=True)
class _Pass:
    """Describes a pass over examples of one segment each. With a loss, it adds to the gradient."""

    parts: Sequence[Example]
    role: Role
    temperature: float
    loss: LossSpec | None = None


class TrainerClient:
    """Packs each batch into micro-batches, streams every rank its share, and puts the outputs back in order.

    If a trainer of one rank runs out of memory, it halves the budget and computes the gradient again. If a gradient
    overflows float16, it lowers the loss scale and does the same.
    """

    def __init__(self, clients: Sequence[Client], config: TrainerConfig, budget: Budget | None = None) -> None:
        """`budget` is the memory plan's, if there is one."""
        self._clients, self._config = clients, config
        self._budget = budget or Budget.of(config)
        self._in_gradient: list[_Pass] = []  # the passes that no `optim_step` has followed yet
        self._spoiled: set[Role] = set()  # the models whose gradient no loss scale would mend
        self._scales: dict[Role, LossScale] = defaultdict(LossScale)  # in float16 only
        self._scalings: dict[Role, Scaling] = {}
        self._unwritten: tuple[dict[Role, LossScale], Path] | None = None  # the scales of a checkpoint, and its folder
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
        parts = [Example([_bare(segment, role)]) for example in examples for segment in example.segments]
        return _by_example(examples, await self._run(_Pass(parts, role, temperature)))

    async def forward_backward(
        self, examples: Sequence[Example], loss: LossSpec, role: Role = "policy"
    ) -> list[np.ndarray]:
        for name in ("old", "reference", "returns"):  # or the loss would depend on who shares a micro-batch
            if len({getattr(example, name) is None for example in examples}) > 1:
                raise InputError(f"some of a batch's examples have `{name}`, and others do not")
        parts = [_trimmed(part, loss, role) for example in examples for part in example.by_segment()]
        try:
            return _by_example(examples, await self._run(_Pass(parts, role, loss.temperature, loss)))
        except BaseException:  # the gradient may hold a pass that would not be repeated
            self._spoiled.add(role)
            raise

    async def optim_step(self, lr: float, role: Role = "policy") -> float:
        passes, first = [each for each in self._in_gradient if each.role == role], self._scales[role]
        norm, repeats = await self._step_once(lr, role), 0
        if await self._scales_loss():
            while not math.isfinite(norm) and role not in self._spoiled and (lower := self._scales[role].lowered()):
                self._scales[role], repeats = lower, repeats + 1
                for each in passes:
                    await self._run(each)
                norm = await self._step_once(lr, role)
            self._scalings[role] = Scaling(self._scales[role].value, repeats)
            # If no scale has helped, the scale was not the cause.
            self._scales[role] = self._scales[role].after(norm) if math.isfinite(norm) else first
        self._spoiled.discard(role)
        return norm

    def scaling(self, role: Role) -> Scaling:
        return self._scalings[role]

    async def usage(self) -> Usage:
        shares, ranks = _shares(self._clients, await self._described()), await self._each("/usage", Empty(), Usage)
        counted = [ranks[self._clients.index(share.reporter)] for share in shares]  # each counts its share's whole work
        peaks = {gpu: peak for rank in ranks for gpu, peak in rank.peak_flops.items()}
        return Usage(
            sum(rank.tokens for rank in counted),
            sum(rank.flops for rank in counted),
            peaks if all(rank.peak_flops for rank in ranks) else {},
            max(rank.peak_bytes for rank in ranks),
            (sum(rank.entropy[0] for rank in counted), sum(rank.entropy[1] for rank in counted)),
        )

    async def publish(self, version: int) -> None:
        await self._each("/publish", Publish(version), Empty)

    async def save(self, folder: Path) -> None:
        await self._each("/save", Folder(str(folder)), Empty)

    async def checkpoint(self, folder: Path) -> None:
        await self._each("/checkpoint", Folder(str(folder)), Empty)
        self._unwritten = (dict(self._scales), folder) if await self._scales_loss() else None

    async def checkpointed(self) -> None:
        await self._each("/checkpointed", Empty(), Empty)
        unwritten, self._unwritten = self._unwritten, None
        if unwritten:
            write_scales(*unwritten)

    async def restore(self, folder: Path) -> None:
        await self._each("/restore", Folder(str(folder)), Empty)
        if await self._scales_loss():
            self._scales = defaultdict(LossScale, read_scales(folder))

    async def _described(self) -> list[Info]:
        self._infos = self._infos or await self._each("/info", Empty(), Info)
        return self._infos

    async def _scales_loss(self) -> bool:
        return (await self._described())[0].scales_loss

    async def _loss_scale(self, role: Role) -> float:
        return self._scales[role].value if await self._scales_loss() else 1.0

    async def _step_once(self, lr: float, role: Role) -> float:
        self._in_gradient = [each for each in self._in_gradient if each.role != role]
        return (await self._each("/optim_step", OptimStep(lr, role, await self._loss_scale(role)), float))[0]

    async def _run(self, asked: _Pass) -> list[np.ndarray]:
        """Runs a pass and returns its outputs. After memory has run out, the earlier passes of the gradient run too."""
        _check_extras([part.segments[0] for part in asked.parts])
        async with self._one_batch:
            waiting, halvings = [asked], 0
            while waiting:
                if (outputs := await self._run_once(waiting[0])) is not None:
                    done = waiting.pop(0)
                    self._in_gradient += [done] if done.loss else []
                    continue
                waiting, self._in_gradient = [*self._in_gradient, *waiting], []
                if (halvings := halvings + 1) > MOST_HALVINGS:
                    raise WorkerError(OUT_OF_MEMORY)
                log.warning(
                    f"the trainer ran out of GPU memory, and goes on with micro-batches of {self._budget.tokens:,} "
                    "tokens (trainer.micro_batch_tokens); the gradient is the same"
                )
        assert outputs is not None
        return outputs

    async def _run_once(self, asked: _Pass) -> list[np.ndarray] | None:
        """Returns a pass's outputs or, if memory ran out, halves the budget and returns None.

        No rank starts before all have their micro-batches, so a call that is abandoned until then changes nothing.
        """
        segments, infos = [part.segments[0] for part in asked.parts], await self._described()
        shares, packing = _shares(self._clients, infos), infos[0].packing
        cp = self._config.cp  # the budget is one rank's
        packed = pack([segment.keys for segment in segments], len(shares), cp * self._budget.tokens, packing)
        sizes = [_largest(segments, round_, packing, cp) for round_ in zip(*packed, strict=True)]
        call = next(self._calls)
        await together(
            self._send(share, _messages(call, asked.parts, micro_batches))
            for share, micro_batches in zip(shares, packed, strict=True)
        )
        if asked.loss:
            recompute = [self._budget.recompute(*size) for size in sizes]
            request = ForwardBackward(call, asked.role, asked.loss, recompute, await self._loss_scale(asked.role))
            passed = await self._each("/forward_backward", request, Passed)
            if not all(each.finite for each in passed):
                self._spoiled.add(asked.role)
        else:
            passed = await self._each("/forward", Forward(call, asked.role, asked.temperature), Passed)
        if passed[0].out_of_memory:
            self._budget = self._budget.halved(*max(sizes))
            return None
        orders = [list(itertools.chain(*micro_batches)) for micro_batches in packed]
        fetched = await together(
            self._fetch(share, call, [segments[index].sampled_count for index in order])
            for share, order in zip(shares, orders, strict=True)
        )
        outputs = dict(zip(itertools.chain(*orders), itertools.chain(*fetched), strict=True))
        return [outputs[index] for index in range(len(segments))]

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


def _largest(
    segments: Sequence[Trajectory], micro_batches: Iterable[Sequence[int]], packing: Packing, cp: int
) -> tuple[int, int]:
    """Returns the most tokens that a rank computes for any of the micro-batches, and the most sampled tokens."""
    members = [[segments[index] for index in indices] for indices in micro_batches]
    tokens = max(computed_tokens([segment.keys for segment in some], packing) for some in members)
    targets = max(sum(segment.sampled_count for segment in some) for some in members)
    return math.ceil(tokens / cp), math.ceil(targets / cp)


def _messages(call: int, parts: Sequence[Example], micro_batches: Iterable[Sequence[int]]) -> Iterator[bytes]:
    """Yields one share's `Enqueue` messages. Each is encoded only when it is asked for."""
    waiting: list[Any] = []
    size, sent = 0, set[str]()
    for indices in micro_batches:
        encoded = codec.encode([_in_float32(_with_new_images(parts[index], sent)) for index in indices])
        if waiting and size + len(encoded) > MESSAGE_BYTES:
            yield codec.encode(Enqueue(call, waiting))
            waiting, size = [], 0
        waiting.append(msgspec.Raw(encoded))
        size += len(encoded)
    yield codec.encode(Enqueue(call, waiting))


def _with_new_images(part: Example, sent: set[str]) -> Example:
    """Leaves out the data of the images whose digests are among those `sent`, and adds the others' to them."""
    [segment], images = part.segments, []
    for image in segment.images:
        images.append(msgspec.structs.replace(image, data=b"") if image.digest in sent else image)
        sent.add(image.digest)
    return msgspec.structs.replace(part, segments=[msgspec.structs.replace(segment, images=images)]) if images else part


@np.errstate(over="ignore")  # an infinity makes the ranks skip the update
def _in_float32(example: Example) -> Example:
    arrays = {name: each for name, each in msgspec.structs.asdict(example).items() if isinstance(each, np.ndarray)}
    return msgspec.structs.replace(example, **{name: np.asarray(each, np.float32) for name, each in arrays.items()})


def _trimmed(part: Example, loss: LossSpec, role: Role) -> Example:
    """Returns an example of one segment without the arrays that the call's loss cannot read."""
    [segment] = part.segments
    if role == "value":
        values = part.values if loss.value_clip else None
        return Example([_bare(segment, role)], part.weight, returns=part.returns, values=values)
    segments = [segment if reads_sampling_logprobs(loss) else _bare(segment, role)]
    reference = part.reference if reads_reference(loss) else None
    return msgspec.structs.replace(part, segments=segments, reference=reference, returns=None, values=None)


def _bare(segment: Trajectory, role: Role) -> Trajectory:
    """Leaves out the engine's logprobs. Its experts are only for the policy: other models route for themselves."""
    extras = {name: rows for name, rows in segment.extras.items() if role == "policy" or name != ROUTED_EXPERTS}
    return msgspec.structs.replace(segment, logprobs=segment.logprobs[:0], extras=extras)


def _check_extras(segments: Sequence[Trajectory]) -> None:
    """Refuses extras that cannot be stacked. A rank would find that out while the others wait for it in the pass."""

    def described(segment: Trajectory) -> str:
        kinds = []
        for name, rows in sorted(segment.extras.items()):
            token = "token" if len(rows) == len(segment.tokens) else "sampled token"
            row = "ragged" if isinstance(rows, Ragged) else f"{rows.dtype}{list(rows.shape[1:])}"
            kinds.append(f"{name} ({row} for each {token})")
        return ", ".join(kinds) or "none"

    kinds = sorted(set(map(described, segments)))
    if len(kinds) > 1:
        raise InputError(
            f"a batch's trajectories must have the same extras, but one has {kinds[0]}; another {kinds[1]}"
        )


def _by_example(examples: Sequence[Example], outputs: Iterable[np.ndarray]) -> list[np.ndarray]:
    rest = iter(outputs)
    return [joined([next(rest) for _ in example.segments]) for example in examples]
