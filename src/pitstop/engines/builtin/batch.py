"""Runs contexts through a transformers model on the model's own KV cache, one row each, padded on the left."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F

from pitstop.engines.builtin.model import Model

PREFILL_CHUNK_TOKENS = 8192  # of a long context at a time, which bounds its activations and its mask


@dataclass(frozen=True)
class Prefill:
    """Holds the KV cache and next-token logits of new contexts. A context that several rows have is computed once."""

    cache: Any
    mask: torch.Tensor  # [contexts, width]
    logits: torch.Tensor  # [contexts, vocabulary]
    lengths: list[int]
    rows: list[int]  # the context of each row

    @classmethod
    def of(cls, model: Model, contexts: Sequence[Sequence[int]]) -> Self:
        distinct = {context: index for index, context in enumerate(dict.fromkeys(map(tuple, contexts)))}
        lengths, cache = [len(context) for context in distinct], model.new_cache()
        width = max(lengths)
        tokens = torch.tensor([(0,) * (width - len(context)) + context for context in distinct], device=model.device)
        mask = torch.tensor([[0] * (width - n) + [1] * n for n in lengths], device=model.device)
        rows = [distinct[tuple(context)] for context in contexts]
        chunk = (
            PREFILL_CHUNK_TOKENS if model.can_merge else width
        )  # some recurrent layers take several tokens only once
        for start in range(0, width, chunk):
            logits = model.logits(tokens[:, start : start + chunk], mask[:, : start + chunk], cache)
        return cls(cache, mask, logits[:, 0], lengths, rows)

    @property
    def parts(self) -> list[torch.Tensor]:
        """Returns the keys and the values of each layer in turn, as [contexts, heads, width, head size]."""
        return [part for layer in _attention_layers(self.cache) for part in (layer.keys, layer.values)]


class GrowingBatch:
    """Decodes on a cache that grows. Any model can run this way, but its whole cache is copied for each token."""

    def __init__(self, model: Model, prefill: Prefill) -> None:
        self._model, self._cache, self._mask = model, prefill.cache, prefill.mask
        self._lengths, self.logits = list(prefill.lengths), prefill.logits
        self.keep(prefill.rows)

    def advance(self, tokens: Sequence[int]) -> None:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        self._lengths = [length + 1 for length in self._lengths]
        column = torch.tensor(tokens, device=self._mask.device)[:, None]
        self.logits = self._model.logits(column, self._mask, self._cache)[:, 0]

    def keep(self, rows: Sequence[int]) -> None:
        if not rows or list(rows) == list(range(len(self._lengths))):
            return
        index = torch.tensor(rows, device=self._mask.device)
        self._cache.reorder_cache(index)
        self._mask, self.logits = self._mask[index], self.logits[index]
        self._lengths = [self._lengths[row] for row in rows]
        if self._model.can_merge:
            self._resize(max(self._lengths))

    def merge(self, other: Self) -> None:
        """Appends the rows of `other`. It needs a model whose `can_merge` is true."""
        self._lengths += other._lengths
        for batch in (self, other):
            batch._resize(max(self._lengths))
        for ours, theirs in zip(_attention_layers(self._cache), _attention_layers(other._cache), strict=True):
            ours.keys, ours.values = torch.cat([ours.keys, theirs.keys]), torch.cat([ours.values, theirs.values])
        self._mask, self.logits = torch.cat([self._mask, other._mask]), torch.cat([self.logits, other.logits])

    def _resize(self, width: int) -> None:
        """Adds or removes padding."""
        if change := width - self._mask.shape[1]:
            self._mask = F.pad(self._mask, (change, 0))
            for layer in _attention_layers(self._cache):  # [rows, heads, width, head size]
                layer.keys, layer.values = (F.pad(part, (0, 0, change, 0)) for part in (layer.keys, layer.values))


def _attention_layers(cache: Any) -> list[Any]:
    return [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]
