"""Runs contexts through a model with recurrent layers on the model's own cache, one row each, padded on the left."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from pitstop.engines.builtin.model import Model, distinct, padded


class GrowingBatch:
    """Implements `Batch` on a cache that grows. Any model can run this way, but its keys are copied for each token.

    No row joins it and none is cached: a recurrent state can be neither padded nor cut back to a prefix.
    """

    logits: torch.Tensor

    def __init__(self, model: Model, contexts: Sequence[np.ndarray]) -> None:
        """Computes each distinct context once, in one pass: some recurrent layers take several tokens only once."""
        contexts, rows = distinct(contexts)
        width = max(map(len, contexts))
        self._model, self._cache = model, model.new_cache()
        self._mask = torch.from_numpy(padded([np.ones_like(context) for context in contexts], width)).to(model.device)
        tokens = torch.from_numpy(padded(contexts, width)).to(model.device)
        self._routing: list[torch.Tensor] = []  # of each pass, if the model records it
        self._shifts = torch.tensor([[model.shift_after(context)] for context in contexts], device=model.device)
        self._run(tokens, images=model.images_of(contexts, width))
        self.keep(rows)

    def advance(self, tokens: Sequence[int]) -> None:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        self._run(torch.tensor(tokens, device=self._mask.device)[:, None], shifts=self._shifts)

    def keep(self, rows: Sequence[int], to_cache: Sequence[int] = ()) -> None:
        if rows and list(rows) != list(range(len(self._mask))):
            index = torch.tensor(rows, device=self._mask.device)
            self._cache.reorder_cache(index)
            self._mask, self._shifts, self.logits = self._mask[index], self._shifts[index], self.logits[index]
            self._routing = [torch.cat(self._routing, 2)[index]] if self._routing else []

    def join(self, contexts: Sequence[np.ndarray], sampled: Sequence[int] = ()) -> bool:
        return False

    def routing(self, row: int) -> torch.Tensor:
        return torch.cat([each[row] for each in self._routing], 1).transpose(0, 1)[self._mask[row].bool()]

    def _run(self, tokens: torch.Tensor, **options: Any) -> None:
        self.logits = self._model.logits(tokens, self._mask, self._cache, **options)[:, 0]
        if self._model.routing:
            self._routing.append(self._model.routing.of(tokens))
