"""Presents all ranks of a replica to the scheduler as one model, which rank 0 drives and samples from."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO

import msgspec
import numpy as np
import torch

from pitstop.engines.megatron import commands
from pitstop.engines.megatron.batch import capacity_for
from pitstop.engines.megatron.rank import Rank
from pitstop.inspection import Inspect, RankReading


class MegatronRunner:
    """Implements `Runner` and `ServedWeights` by sending each call to every rank as a command."""

    def __init__(self, first: Rank, others: Sequence[IO[bytes]]) -> None:
        self._first, self._others, self._numbers = first, others, itertools.count()
        model = first.architecture
        self.device, self.vocabulary = first.device, model.vocabulary
        self.context: int | None = model.context
        kv_heads = max(1, model.kv_heads // (1 + len(others)))
        self.token_bytes = model.layers * kv_heads * (model.head_size + model.value_size) * first.dtype.itemsize

    @property
    def whole(self) -> bool:
        return self._first.weights.whole

    def cache_tokens(self, rows: int, width: int) -> int:
        return rows * capacity_for(width)

    def reserve(self, tokens: int, budget: int) -> None:
        """Does nothing, because each batch allocates its own cache."""

    def cached(self, context: np.ndarray) -> int:
        return 0

    def clear_prefixes(self) -> None:
        """Does nothing, because this engine has no prefix cache."""

    def prefill(self, contexts: Sequence[np.ndarray], sampled: Sequence[int] = ()) -> "_BatchHandle":
        number = next(self._numbers)
        self.broadcast(commands.StartBatch(number, [each.tolist() for each in contexts], max(sampled, default=0)))
        return _BatchHandle(self, number)

    def continuation_logits(self, prompt: list[int], rows: list[list[int]], chunk: int) -> Iterator[torch.Tensor]:
        batch, inputs = self.prefill([np.array(prompt)] * len(rows)), [row[:-1] for row in rows]
        try:
            yield self.logits(batch.number)
            for start in range(0, len(inputs[0]), chunk):
                self.broadcast(commands.Extend(batch.number, [row[start : start + chunk] for row in inputs]))
                yield self.logits(batch.number)
        finally:
            batch.keep([])

    def logits(self, batch: int) -> torch.Tensor:
        return self._first.batches[batch].logits[..., : self.vocabulary]  # the rest is padding

    def attach(self, address: str, replica: str, timeout_s: float) -> None:
        self.broadcast(commands.Attach(address, replica, timeout_s))

    def commit(self, version: int) -> None:
        self.broadcast(commands.Commit(version))

    def inspect(self, request: Inspect) -> list[RankReading]:
        self._send(request)
        return self._first.weights.inspect(request)

    def release(self) -> None:
        self.broadcast(commands.ReleaseWeights())

    def restore(self) -> None:
        self.broadcast(commands.RestoreWeights())

    def broadcast(self, command: commands.Command) -> None:
        self._send(command)
        self._first.execute(command)

    def _send(self, command: commands.Command) -> None:
        line = msgspec.json.encode(command) + b"\n"
        for pipe in self._others:
            pipe.write(line)
            pipe.flush()


@dataclass(frozen=True)
class _BatchHandle:
    """Implements `Batch` for a batch of which every rank holds a part."""

    runner: MegatronRunner
    number: int

    @property
    def logits(self) -> torch.Tensor:
        return self.runner.logits(self.number)[:, -1]

    def advance(self, tokens: Sequence[int]) -> None:
        self.runner.broadcast(commands.Advance(self.number, list(tokens)))

    def keep(self, rows: Sequence[int], to_cache: Sequence[int] = ()) -> None:
        self.runner.broadcast(commands.Keep(self.number, list(rows)))

    def join(self, contexts: Sequence[np.ndarray], sampled: Sequence[int] = ()) -> bool:
        self.runner.broadcast(commands.Merge(self.number, self.runner.prefill(contexts, sampled).number))
        return True
