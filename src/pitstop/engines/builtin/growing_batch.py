"""Runs contexts through a model with recurrent layers on the model's own cache, one row each, padded on the left."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from pitstop.engines.builtin.model import Model, distinct, padded


class GrowingBatch:
    """Implements `Batch` on a cache that grows. Any model can run this way, but its keys are copied for each token.

    No row joins it and none is cached: a recurrent state can be neither padded nor cut back to a prefix.
    """

    def __init__(self, model: Model, contexts: Sequence[np.ndarray]) -> None:
        """Computes each distinct context once, in one pass: some recurrent layers take several tokens only once."""
        contexts, rows = distinct(contexts)
        width = max(map(len, contexts))
        self._model, self._cache = model, model.new_cache()
        self._mask = torch.from_numpy(padded([np.ones_like(context) for context in contexts], width)).to(model.device)
        tokens = torch.from_numpy(padded(contexts, width)).to(model.device)
        self.logits = model.logits(tokens, self._mask, self._cache)[:, 0]
        self.keep(rows)

    def advance(self, tokens: Sequence[int]) -> None:
        self._mask = F.pad(self._mask, (0, 1), value=1)
        column = torch.tensor(tokens, device=self._mask.device)[:, None]
        self.logits = self._model.logits(column, self._mask, self._cache)[:, 0]

    def keep(self, rows: Sequence[int], to_cache: Sequence[int] = ()) -> None:
        if rows and list(rows) != list(range(len(self._mask))):
            index = torch.tensor(rows, device=self._mask.device)
            self._cache.reorder_cache(index)
            self._mask, self.logits = self._mask[index], self.logits[index]

    def join(self, contexts: Sequence[np.ndarray], sampled: Sequence[int] = ()) -> bool:
        return False
