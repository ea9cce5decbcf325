"""Calls a transformers model the way its class expects."""

import functools
import inspect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from pitstop.engines.builtin.images import ContextImages
from pitstop.engines.builtin.routing import RoutingRecorder
from pitstop.errors import InputError
from pitstop.models.image_processor import Pixels
from pitstop.models.vision import Vision, position_shifts


class Model:
    """Gives every transformers causal model one way to be called, and says what its cache allows."""

    def __init__(self, module: Any, records_routing: bool = False, pixels: Mapping[int, Pixels] | None = None) -> None:
        """With `pixels`, a context may have the keys of those images, as `images.keyed` gives them."""
        self._pixels = {} if pixels is None else pixels
        self._module, self.device = module, module.device
        self.routing = RoutingRecorder(module) if records_routing else None
        self._arguments = inspect.signature(module.forward).parameters.keys()
        if not self._arguments & {"cache", "past_key_values"}:  # its name in newer and in older transformers
            raise InputError(f"the built-in engine cannot run {type(module).__name__}, which has no key-value cache")
        layers = DynamicCache(config=module.config).layers
        # Keys and values can be padded and joined; a recurrent state cannot, so such rows keep to their own batch.
        self.can_merge = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        # Transformers' mark on the models whose steps can all have one shape, as a CUDA graph needs.
        self.can_replay = self.can_merge and module._can_compile_fullgraph and "position_ids" in self._arguments
        # LongRoPE rotates every key differently once a context is long, so a prefix's keys depend on what follows.
        rope = getattr(module.config.get_text_config(), "rope_parameters", None)
        self.can_reuse = self.can_merge and "longrope" not in str(rope)

    def new_cache(self) -> Any:
        return DynamicCache() if self.can_merge else DynamicCache(config=self._module.config)

    def images_of(self, contexts: Sequence[np.ndarray], new: int) -> ContextImages | None:
        """Encodes the images among the last `new` tokens of the contexts. Returns None if they have no image at all."""
        if not any(context.min() < 0 for context in contexts):
            return None
        width = max(map(len, contexts))
        return ContextImages(Vision(self._module), self._pixels, padded(contexts, width), width - new)

    def shift_after(self, context: np.ndarray) -> int:
        """Returns what the context's images add to the position of each token that follows it."""
        return int(position_shifts(np.append(context, 0), self._pixels)[-1, 0]) if context.min() < 0 else 0

    def logits(
        self,
        tokens: torch.Tensor,  # [rows, new tokens]
        mask: torch.Tensor,  # [rows, all tokens], zero at padding
        cache: Any,
        count: int = 1,
        positions: torch.Tensor | None = None,  # as `tokens`; by default they are the mask's last
        images: ContextImages | None = None,
        shifts: torch.Tensor | int = 0,  # [rows, 1]: each one's `shift_after`, for a pass without `images`
    ) -> torch.Tensor:
        """Returns the logits that follow each of the last `count` tokens, as [rows, count, vocabulary]."""
        if positions is None:
            positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {
            "cache": cache,
            "past_key_values": cache,
            "position_ids": positions + shifts,
            "logits_to_keep": count,
        }
        extra = {name: value for name, value in optional.items() if name in self._arguments}
        run = functools.partial(images.run, self._module) if images else self._module
        return run(tokens, attention_mask=mask, use_cache=True, **extra).logits[:, -count:]


class Probe:
    """Runs one token through a model, to learn the shapes of its logits and its KV cache."""

    def __init__(self, model: Model) -> None:
        cache, token = model.new_cache(), torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self.logits = model.logits(token, torch.ones_like(token), cache)[:, 0]
        self._attends = [getattr(layer, "keys", None) is not None for layer in cache.layers]
        layers = itertools.compress(cache.layers, self._attends)
        # The keys and the values of each layer in turn, as [1, heads, 1, head size].
        self.parts: list[torch.Tensor] = [part for layer in layers for part in (layer.keys, layer.values)]
        held = (leaf for layer in cache.layers for leaf in tree_leaves(vars(layer)) if torch.is_tensor(leaf))
        self.state_bytes = sum(each.nbytes for each in held) - sum(part.nbytes for part in self.parts)  # of a row
        if model.routing:  # as a last part, a token's experts go wherever its keys go
            self.parts.append(model.routing.of(token))

    def layers(self, attending: list[Any]) -> list[Any]:
        """Returns a cache's layers: the given ones in turn, with an empty one wherever the model stores nothing."""
        given = iter(attending)
        return [next(given) if attends else DynamicLayer() for attends in self._attends]


def passes(start: int, end: int, size: int, images: ContextImages | None) -> Iterator[slice]:
    """Splits columns into passes of `size`, or of more where an image must be read whole."""
    while start < end:
        stop = min(images.end_of_pass(start + size) if images else start + size, end)
        yield slice(start, stop)
        start = stop


def distinct(contexts: Sequence[np.ndarray]) -> tuple[list[np.ndarray], list[int]]:
    """Returns the contexts without repeats, and the index among those of each one given."""
    keys = [context.tobytes() for context in contexts]
    unique = dict(zip(keys, contexts, strict=True))
    index = {key: number for number, key in enumerate(unique)}
    return list(unique.values()), [index[key] for key in keys]


def padded(rows: Sequence[np.ndarray], width: int) -> np.ndarray:
    """Returns the last `width` values of each row, padded on the left with zeros, as [rows, width]."""
    table = np.zeros((len(rows), width), np.int64)
    for target, row in zip(table, rows, strict=True):
        target[max(0, width - len(row)) :] = row[-width:]
    return table
