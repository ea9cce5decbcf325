"""Calls a transformers model the way its class expects."""

import inspect
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from pitstop.errors import InputError


class Model:
    """Gives every transformers causal model one way to be called, and says what its cache allows."""

    def __init__(self, module: Any) -> None:
        self._module, self.device = module, module.device
        self._arguments = inspect.signature(module.forward).parameters.keys()
        if not self._arguments & {"cache", "past_key_values"}:  # its name in newer and in older transformers
            raise InputError(f"the built-in engine cannot run {type(module).__name__}, which has no key-value cache")
        layers = DynamicCache(config=module.config).layers
        # Keys and values can be padded and joined; a recurrent state cannot, so such rows keep to their own batch.
        self.can_merge = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        # Transformers' mark on the models that work with a cache of fixed size.
        self.can_be_static = self.can_merge and module._can_compile_fullgraph and "position_ids" in self._arguments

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
