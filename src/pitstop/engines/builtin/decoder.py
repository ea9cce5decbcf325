"""Decodes on a KV cache at a fixed address, so that no step copies the cache and a CUDA graph can replay a step."""

import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer

from pitstop.engines.builtin.graphs import Graphs
from pitstop.engines.builtin.images import ContextImages
from pitstop.engines.builtin.model import Model, Probe, passes
from pitstop.engines.builtin.prefix_cache import PrefixCache

log = logging.getLogger(__name__)
PREFILL_CHUNK_TOKENS = 8192  # of a long context at a time, which bounds its activations and its mask


class Shape(NamedTuple):
    """Gives the size of the cache: how many sequences it holds, and how many tokens of each."""

    slots: int
    width: int


class Decoder:
    """Owns the static KV cache, and runs the model on it.

    Every shape is a view of the start of the same memory. That is allocated whole when it is first needed, because
    growing it would take the old and the new at once. The prefix cache has what the shape leaves of the budget, and
    fills that from the far end.
    """

    def __init__(self, model: Model, probe: Probe) -> None:
        self.model, self._probe = model, probe
        self._memory: list[torch.Tensor] = []  # flat, one for each of the cache's parts
        self._slots = self._tokens = self.budget = 0  # that there is room for
        self.prefixes = PrefixCache(0)
        self._graphs: Graphs[Shape] | None = None
        if model.device.type == "cuda" and model.can_replay:
            self._graphs = self._graphs_that_work()

    def reserve(self, tokens: int, budget: int) -> None:
        """Sets the size of the cache, and the part of it in which prefixes may lie. No batch may be running."""
        self.release()
        self._tokens, self.budget, self.prefixes = tokens, budget, PrefixCache(budget)

    def shape_for(self, rows: int, width: int) -> Shape:
        """Rounds a size up to one of a few shapes, as each change costs a copy of the cache, and perhaps a graph."""
        if self._graphs:
            return Shape(_round_up(rows, 1), _round_up(width, 128))
        return Shape(rows, _round_up(width, 16))

    def lay_out(self, shape: Shape) -> list[torch.Tensor]:
        """Makes `shape` the one that advances, and returns its parts for the caller to fill."""
        if not self._memory:
            self._memory = [part.new_empty(self._tokens * part.numel()) for part in self._probe.parts]
        if shape.slots > self._slots:
            self._make_slots(shape.slots)
        self._shape = shape
        return self._parts(shape)

    def by_token(self) -> list[torch.Tensor]:
        """Returns the same memory as the prefix cache sees it, with each part as [tokens, heads, head size]."""
        sizes = ((self._tokens, part.shape[1], part.shape[3]) for part in self._probe.parts)
        return [flat.view(size) for flat, size in zip(self._memory, sizes, strict=True)]

    def index_of(self, places: np.ndarray) -> torch.Tensor:
        """Returns where places of the prefix cache are in `by_token`."""
        return torch.from_numpy(self.budget - 1 - places).to(self.model.device)

    def extend(
        self,
        first: int,
        tokens: np.ndarray,
        lengths: Sequence[int],
        end: int,
        images: ContextImages | None = None,
        shifts: torch.Tensor | int = 0,
    ) -> torch.Tensor:
        """Computes the last tokens of rows in the slots from `first` on, in place. Returns their next tokens' logits.

        `tokens` is [rows, new tokens], padded on the left. With them, the rows have `lengths` and end before `end`.
        """
        device, width, count = self.model.device, max(lengths), tokens.shape[1]
        padding = width - torch.tensor(lengths, device=device)[:, None]
        columns, inputs = torch.arange(width, device=device), torch.from_numpy(tokens).to(device)
        mask, positions = (columns >= padding).long(), (columns[width - count :] - padding).clamp(min=0)
        parts = [part[first : first + len(lengths), :, end - width : end] for part in self._parts(self._shape)]
        cache = DynamicCache()
        cache.layers = self._probe.layers([_FillingLayer(*pair, width - count) for pair in _pairs(parts)])
        for read in passes(width - count, width, PREFILL_CHUNK_TOKENS, images):
            chunk, seen = slice(read.start - width + count, read.stop - width + count), mask[:, : read.stop]
            logits = self.model.logits(inputs[:, chunk], seen, cache, 1, positions[:, chunk], images, shifts)
            if self.model.routing:
                parts[-1][:, :, width - count :][:, :, chunk] = self.model.routing.of(inputs[:, chunk])
        return logits[:, 0]

    def advance(
        self, slots: list[int], tokens: Sequence[int], positions: list[int], shifts: list[int], column: int
    ) -> torch.Tensor:
        """Writes each token at `column` of its slot, after as many earlier ones as its position. Returns logits.

        Without graphs, the slots must be the first ones, in any order.
        """
        if not self._graphs:
            order = np.argsort(slots)
            lengths = [positions[row] + 1 for row in order]
            ordered = torch.from_numpy(np.array(shifts)[order, None]).to(self.model.device)
            return self.extend(0, np.array(tokens, np.int64)[order, None], lengths, column + 1, shifts=ordered)[slots]
        inputs = torch.zeros(self._inputs.shape, dtype=torch.long)
        inputs[:3, slots], inputs[3] = torch.tensor([tokens, positions, shifts]), column
        inputs[4, : len(slots)] = torch.tensor(slots)
        self._inputs.copy_(inputs, non_blocking=True)
        self._graphs(self._shape)
        return self._logits.index_select(0, self._inputs[4, : len(slots)])

    def release(self) -> None:
        with torch.inference_mode():
            self._memory = []
            self.prefixes.clear()
            self._make_slots(0)

    def _graphs_that_work(self) -> Graphs[Shape] | None:
        graphs = Graphs(self._step, self.model.device)
        shape = Shape(2, 16)
        self.reserve(math.prod(shape), budget=0)
        self.lay_out(shape)
        try:
            graphs.try_out(shape)
        except RuntimeError as error:
            log.warning("this model generates without CUDA graphs, and so more slowly: %s", error)
            return None
        return graphs

    def _make_slots(self, slots: int) -> None:
        if self._graphs:
            self._graphs.clear()
        self._slots, logits = slots, self._probe.logits
        self._inputs = logits.new_zeros(5, slots, dtype=torch.long)  # token, position, shift, column; the slots in use
        self._logits = logits.new_empty(slots, logits.shape[1])

    def _parts(self, shape: Shape) -> list[torch.Tensor]:
        sizes = ((shape.slots, part.shape[1], shape.width, part.shape[3]) for part in self._probe.parts)
        return [flat[: math.prod(size)].view(size) for flat, size in zip(self._memory, sizes, strict=True)]

    def _step(self, shape: Shape) -> None:
        tokens, positions, shifts, column = self._inputs[:4, : shape.slots, None]
        columns, parts = torch.arange(shape.width, device=column.device), self._parts(shape)
        mask = (column - positions <= columns) & (columns <= column)
        cache = Cache(layers=self._probe.layers([_StepLayer(*pair, column[0]) for pair in _pairs(parts)]))
        self._logits[: shape.slots] = self.model.logits(tokens, mask, cache, positions=positions, shifts=shifts)[:, 0]
        if self.model.routing:
            parts[-1].index_copy_(2, column[0], self.model.routing.of(tokens))


class _FillingLayer(DynamicLayer):
    """Acts as transformers' growing cache of one layer, but fills given memory, whose first `length` tokens are set."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, length: int) -> None:
        super().__init__()
        self._room, self.is_initialized = (keys, values), True
        self.keys, self.values = keys[:, :, :length], values[:, :, :length]

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.keys.shape[2]
        self.keys, self.values = (part[:, :, : start + keys.shape[2]] for part in self._room)
        self.keys[:, :, start:], self.values[:, :, start:] = keys, values
        return self.keys, self.values


class _StepLayer(DynamicLayer):
    """Stands for one layer's cache in a graph. Its length is a tensor, so the host need not wait for the device."""

    is_compileable = True  # or transformers would look at the mask's values, to see whether it can be left out

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, column: torch.Tensor) -> None:
        super().__init__()
        self.keys, self.values, self._column, self.is_initialized = keys, values, column, True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, torch.Tensor]:
        return self.keys.index_copy_(2, self._column, keys), self.values.index_copy_(2, self._column, values)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> torch.Tensor:
        return self._column[0]


def _pairs(parts: list[torch.Tensor]) -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
    """Returns each layer's keys and values, without any last part of routed experts."""
    return zip(parts[:-1:2], parts[1::2], strict=True)


def _round_up(size: int, least_step: int) -> int:
    """Rounds up to a multiple of `least_step` or, for larger sizes, by at most a quarter."""
    step = max(least_step, 1 << max(0, size.bit_length() - 3))
    return math.ceil(size / step) * step
