"""Contexts that advance together through a transformers model, one row each, padded on the left."""

import inspect
from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from pitstop.errors import InputError
from pitstop.models import context_of


class Runner:
    """Calls a model the way its class expects."""

    def __init__(self, model: Any) -> None:
        self.model, self.device = model, model.device
        self.vocabulary, self.context = model.get_input_embeddings().weight.shape[0], context_of(model.config)
        self._arguments = inspect.signature(model.forward).parameters.keys()
        if not self._arguments & {"cache", "past_key_values"}:  # its name in newer and in older transformers
            raise InputError(f"the built-in engine cannot run {type(model).__name__}, which has no key-value cache")
        layers = DynamicCache(config=model.config).layers
        # Keys and values can be padded and joined; a recurrent state cannot, so such rows keep to their own batch.
        self.can_absorb = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        with torch.inference_mode():
            self.token_bytes = max(1, self.prefill([[0]]).cache_bytes)

    def prefill(self, contexts: Sequence[Sequence[int]]) -> "Batch":
        return Batch(self, contexts)

    def new_cache(self) -> Any:
        return DynamicCache() if self.can_absorb else DynamicCache(config=self.model.config)

    def last_logits(self, tokens: torch.Tensor, mask: torch.Tensor, cache: Any) -> torch.Tensor:
        positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"cache": cache, "past_key_values": cache, "position_ids": positions, "logits_to_keep": 1}
        extra = {name: value for name, value in optional.items() if name in self._arguments}
        return self.model(tokens, attention_mask=mask, use_cache=True, **extra).logits[:, -1]


class Batch:
    """`logits` [rows, vocabulary] are those of each row's next token."""

    def __init__(self, runner: Runner, contexts: Sequence[Sequence[int]]) -> None:
        """Computes each distinct context once, however many rows have it."""
        distinct = {context: index for index, context in enumerate(dict.fromkeys(map(tuple, contexts)))}
        width, device = max(map(len, distinct)), runner.device
        tokens = torch.tensor([(0,) * (width - len(context)) + context for context in distinct], device=device)
        self._runner, self._cache = runner, runner.new_cache()
        self._lengths = [len(context) for context in distinct]
        self._mask = torch.tensor([[0] * (width - n) + [1] * n for n in self._lengths], device=device)
        self.logits = runner.last_logits(tokens, self._mask, self._cache)
        self.keep([distinct[tuple(context)] for context in contexts])

    @property
    def cache_bytes(self) -> int:
        return sum(layer.keys.nbytes + layer.values.nbytes for layer in self._attention_layers())

    def advance(self, tokens: Sequence[int]) -> None:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        self._lengths = [length + 1 for length in self._lengths]
        column = torch.tensor(tokens, device=self._mask.device)[:, None]
        self.logits = self._runner.last_logits(column, self._mask, self._cache)

    def keep(self, rows: Sequence[int]) -> None:
        if not rows or list(rows) == list(range(len(self._lengths))):
            return
        index = torch.tensor(rows, device=self._mask.device)
        self._cache.reorder_cache(index)
        self._mask, self.logits = self._mask[index], self.logits[index]
        self._lengths = [self._lengths[row] for row in rows]
        if self._runner.can_absorb:
            self._resize(max(self._lengths))

    def absorb(self, other: Self) -> None:
        """Appends the rows of `other`. The runner must say that it can."""
        self._lengths += other._lengths
        for batch in (self, other):
            batch._resize(max(self._lengths))
        for ours, theirs in zip(self._attention_layers(), other._attention_layers(), strict=True):
            ours.keys, ours.values = torch.cat([ours.keys, theirs.keys]), torch.cat([ours.values, theirs.values])
        self._mask, self.logits = torch.cat([self._mask, other._mask]), torch.cat([self.logits, other.logits])

    def _resize(self, width: int) -> None:
        """Adds or removes padding."""
        if change := width - self._mask.shape[1]:
            self._mask = F.pad(self._mask, (change, 0))
            for layer in self._attention_layers():  # [rows, heads, width, head size]
                layer.keys, layer.values = (F.pad(part, (0, 0, change, 0)) for part in (layer.keys, layer.values))

    def _attention_layers(self) -> list[Any]:
        return [layer for layer in self._cache.layers if getattr(layer, "keys", None) is not None]
