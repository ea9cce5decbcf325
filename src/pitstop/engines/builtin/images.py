"""Gives the model the images of the contexts that it computes.

No features outlive a prefill, so a refit has none to drop. It is the prefix cache that saves encoding an image again.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from pitstop.models.image_processor import Pixels
from pitstop.models.vision import Vision


class ContextImages:
    """Holds the encoded images of some contexts, for the passes that compute their columns from `first` on."""

    def __init__(self, vision: Vision, pixels: Mapping[int, Pixels], contexts: np.ndarray, first: int) -> None:
        """`contexts` is [rows, width], padded on the left, with keys for placeholders."""
        self._vision, self._is_image = vision, contexts < 0
        keys = np.unique(contexts[:, first:][self._is_image[:, first:]]).tolist()
        self._features, marks = vision.joined({key: vision.encode(pixels[key]) for key in keys}, list(contexts), pixels)
        self._marks = torch.from_numpy(np.stack(marks)).to(self._features.device)

    def end_of_pass(self, stop: int) -> int:
        """Returns where to end a pass that would end before `stop`. No token can attend to what a later pass writes."""
        while self._vision.family.bidirectional and self._is_image[:, stop - 1 : stop + 1].sum(1).max() == 2:
            stop += 1
        return stop

    def run(self, model: Callable[..., Any], tokens: torch.Tensor, **arguments: Any) -> Any:
        """Calls the model on the last columns of the rows that its mask covers, which are the first."""
        rows, stop = arguments["attention_mask"].shape
        if self._vision.family.bidirectional:
            arguments["token_type_ids"] = torch.from_numpy(self._is_image[:rows, :stop]).to(tokens)
        marks = self._marks[:rows, stop - tokens.shape[1] : stop]
        return self._vision.run(model, self._features, marks, tokens, **arguments)
