"""Calls a transformers model the way its class expects."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from pitstop.engines.builtin.routing import RoutingRecorder
from pitstop.errors import InputError


class Model:
    """Gives every transformers causal model one way to be called, and says what its cache allows."""

    def __init__(self, module: Any, records_routing: bool = False) -> None:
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

    def logits(
        self,
        tokens: torch.Tensor,  # [rows, new tokens]
        mask: torch.Tensor,  # [rows, all tokens], zero at padding
        cache: Any,
        count: int = 1,
        positions: torch.Tensor | None = None,  # as `tokens`; by default they are the mask's last
    ) -> torch.Tensor:
        """Returns the logits that follow each of the last `count` tokens, as [rows, count, vocabulary]."""
        if positions is None:
            positions = (mask.cumsum(-1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        optional = {"cache": cache, "past_key_values": cache, "position_ids": positions, "logits_to_keep": count}
        extra = {name: value for name, value in optional.items() if name in self._arguments}
        return self._module(tokens, attention_mask=mask, use_cache=True, **extra).logits[:, -count:]


class Probe:
    """Runs one token through a model, to learn the shapes of its logits and its KV cache."""

    def __init__(self, model: Model) -> None:
        cache, token = model.new_cache(), torch.zeros(1, 1, dtype=torch.long, device=model.device)
        self.logits = model.logits(token, torch.ones_like(token), cache)[:, 0]
        self._attends = [getattr(layer, "keys", None) is not None for layer in cache.layers]
        layers = itertools.compress(cache.layers, self._attends)
        # The keys and the values of each layer in turn, as [1, heads, 1, head size].
        self.parts: list[torch.Tensor] = [part for layer in layers for part in (layer.keys, layer.values)]
        if model.routing:  # as a last part, a token's experts go wherever its keys go
            self.parts.append(model.routing.of(token))

    def layers(self, attending: list[Any]) -> list[Any]:
        """Returns a cache's layers: the given ones in turn, with an empty one wherever the model stores nothing."""
        given = iter(attending)
        return [next(given) if attends else DynamicLayer() for attends in self._attends]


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
