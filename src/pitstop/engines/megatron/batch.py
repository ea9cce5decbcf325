"""Runs contexts through one rank of a Megatron model, one row each, padded on the left."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.inference.model_inference_wrappers.gpt.gpt_inference_wrapper import GPTInferenceWrapper
from megatron.core.inference.utils import InferenceMode

_ROOM = 64  # tokens by which the cache grows


def capacity_for(width: int) -> int:
    return math.ceil(width / _ROOM) * _ROOM


class RankBatch:
    """Holds one rank's KV cache and logits for a batch.

    Megatron's static context has one position for all rows. Rows of any length can still share it and move within it:
    it stores keys before they are rotated, and attention depends only on the distance between two positions.
    """

    def __init__(self, model: Any, contexts: Sequence[Sequence[int]], device: torch.device, sampled: int = 0) -> None:
        """Computes each distinct context once, however many rows have it.

        The last `sampled` tokens of every row get a pass of their own, so that a group's rows are alike in the first.
        """
        apart = sampled if sampled < min(map(len, contexts)) else 0
        heads = [tuple(context[: len(context) - apart]) for context in contexts]
        distinct = {head: index for index, head in enumerate(dict.fromkeys(heads))}
        self._device, self._lengths = device, [len(head) for head in distinct]
        width = max(self._lengths)
        self._context = StaticInferenceContext(len(distinct), width)
        self._wrapper = GPTInferenceWrapper(model, self._context)
        self._run([(0,) * (width - len(head)) + head for head in distinct])
        self._context.enable_decode_mode()
        self.keep([distinct[head] for head in heads])
        if apart:
            self.extend([context[-apart:] for context in contexts])
        self._context.config.materialize_only_last_token_logits = False

    def advance(self, tokens: Sequence[int]) -> None:
        self.extend([[token] for token in tokens])

    def extend(self, rows: Sequence[Sequence[int]]) -> None:
        """Appends the same number of tokens to every row, and keeps the logits of each new token."""
        count = len(rows[0])
        if self._context.sequence_len_offset + count > self._context.max_sequence_length:
            self._lay_out(max(self._lengths), room=count)
        self._lengths = [length + count for length in self._lengths]
        self._run(rows)

    def keep(self, rows: Sequence[int]) -> None:
        if list(rows) != list(range(len(self._lengths))):
            self._lengths = [self._lengths[row] for row in rows]
            index = torch.tensor(rows, device=self._device)
            self.logits: torch.Tensor = self.logits[index]
            self._lay_out(max(self._lengths), index)

    def merge(self, other: Self) -> None:
        self._lengths += other._lengths
        for batch in (self, other):
            batch._lay_out(max(self._lengths))
        ours = self._context.key_value_memory_dict
        for layer, theirs in other._context.key_value_memory_dict.items():
            ours[layer] = tuple(torch.cat(parts, dim=1) for parts in zip(ours[layer], theirs, strict=True))
        self._context.max_batch_size = len(self._lengths)
        self.logits = torch.cat([self.logits, other.logits])

    def _run(self, tokens: Sequence[Sequence[int]]) -> None:
        start, masked = self._context.sequence_len_offset, None
        width = start + len(tokens[0])
        if min(self._lengths) < width or 0 < start < width - 1:
            keys = torch.arange(width, device=self._device)
            queries, padding = keys[start:, None], width - torch.tensor(self._lengths, device=self._device)
            # Padding sees itself: a position that sees nothing would put NaN in the cache.
            masked = (keys > queries) | ((keys < padding[:, None, None, None]) & (keys != queries))
        inputs = {"tokens": torch.tensor(tokens, device=self._device), "position_ids": None, "attention_mask": masked}
        with InferenceMode.active():
            self.logits = self._wrapper.run_one_forward_step(inputs)  # [rows, tokens just read, vocabulary]

    def _lay_out(self, width: int, rows: torch.Tensor | slice = slice(None), room: int = 1) -> None:
        """Makes the cache that of `rows`, pads or trims it on the left to `width`, and leaves room on the right."""
        context, capacity = self._context, capacity_for(width + room)
        filled, cache = context.sequence_len_offset, context.key_value_memory_dict
        padding = (0, 0, 0, 0, 0, 0, width - filled, capacity - width)
        for layer, parts in cache.items():  # keys and values, each [positions, rows, heads, head size]
            cache[layer] = tuple(F.pad(part[:filled, rows], padding) for part in parts)
        context.sequence_len_offset, context.max_sequence_length = width, capacity
        context.max_batch_size = len(self._lengths)
