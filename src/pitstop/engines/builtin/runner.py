"""Runs a transformers model for the scheduler."""

import math
from collections.abc import Iterator, Sequence
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch

from pitstop.engines.builtin.decoder import Decoder
from pitstop.engines.builtin.growing_batch import GrowingBatch
from pitstop.engines.builtin.kernels import use_faster_kernels
from pitstop.engines.builtin.model import Model, Probe, passes
from pitstop.engines.builtin.static_batch import StaticBatch
from pitstop.models.huggingface import context_of
from pitstop.models.image_processor import Pixels


class TransformersRunner:
    """Implements `Runner`, on a static cache if the model allows that and otherwise on one that grows."""

    def __init__(self, module: Any, records_routing: bool = False) -> None:
        use_faster_kernels(module)
        self.pixels: WeakValueDictionary[int, Pixels] = WeakValueDictionary()  # by key, while a request holds them
        self._model = model = Model(module, records_routing, self.pixels)
        self.records_routing = records_routing
        self.device = model.device
        self.vocabulary, self.context = module.get_input_embeddings().weight.shape[0], context_of(module.config)
        with torch.inference_mode():
            probe = Probe(model)
            self.token_bytes = max(1, sum(part.nbytes for part in probe.parts))
            self._state_tokens = probe.state_bytes // self.token_bytes  # what a row's recurrent states come to
            self.decoder = Decoder(model, probe) if model.can_merge else None

    def cache_tokens(self, rows: int, width: int) -> int:
        return math.prod(self.decoder.shape_for(rows, width)) if self.decoder else rows * (width + self._state_tokens)

    def reserve(self, tokens: int, budget: int) -> None:
        if self.decoder:
            self.decoder.reserve(tokens, budget if self._model.can_reuse else 0)

    def cached(self, context: np.ndarray) -> int:
        return self.decoder.prefixes.length(context[:-1]) if self.decoder else 0

    def clear_prefixes(self) -> None:
        if self.decoder:
            self.decoder.prefixes.clear()

    def prefill(self, contexts: Sequence[np.ndarray], sampled: Sequence[int] = ()) -> GrowingBatch | StaticBatch:
        return StaticBatch(self.decoder, contexts, sampled) if self.decoder else GrowingBatch(self._model, contexts)

    def continuation_logits(self, prompt: list[int], rows: list[list[int]], chunk: int) -> Iterator[torch.Tensor]:
        model, tokens = self._model, torch.tensor([prompt + row[:-1] for row in rows], device=self.device)
        mask, cache, start = torch.ones_like(tokens), model.new_cache(), len(prompt) - 1
        images = model.images_of([np.array(prompt + row) for row in rows], tokens.shape[1] + 1)
        goes_on = model.can_merge and not (images and images.end_of_pass(start) > start)
        if start and goes_on:
            model.logits(tokens[:1, :start], mask[:1, :start], cache, images=images)
            cache.reorder_cache(tokens.new_zeros(len(rows)))
        for read in passes(start, tokens.shape[1], chunk, images):
            count, seen = read.stop - read.start, mask[:, : read.stop]
            if goes_on:
                yield model.logits(tokens[:, read], seen, cache, count, images=images)
            else:  # some recurrent layers take several tokens only at the start, and would forget their state
                yield model.logits(tokens[:, : read.stop], seen, model.new_cache(), count, images=images)

    def release(self) -> None:
        """Gives up all that is kept between batches. It must precede any move of the weights."""
        if self.decoder:
            self.decoder.release()
