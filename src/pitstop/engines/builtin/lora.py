"""Gives a transformers model the adapter that refits will write."""

import functools
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from pitstop.engines.common.lora import Adapter, multiply
from pitstop.messages import LoraSpec
from pitstop.models.experts import add_factors, experts_of, take_over
from pitstop.models.lora import factor_names
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard


def adapt(model: Any, spec: LoraSpec) -> Adapter:
    weights = {name: _weight(layer) for name, layer in model.named_modules() if name in spec.layers}
    adapter = Adapter(spec, model, (Shard(f"{name}.weight", Box.whole(w.shape), w) for name, w in weights.items()))
    for layer in adapter.layers:
        if layer.weight.dtype == torch.float32:
            layer.register_forward_hook(_add_afterwards)
        else:
            layer.forward = functools.partial(_forward, layer)
    for name in spec.experts:
        experts, weight = experts_of(model, name)
        take_over(experts)
        for key, factor in zip(factor_names(name), add_factors(experts, weight, spec.rank, spec.scale), strict=True):
            adapter.add_whole(key, factor.requires_grad_(False))
    return adapter


def _forward(layer: Any, inputs: torch.Tensor) -> torch.Tensor:
    return multiply(layer, inputs, _weight(layer), layer.bias)


def _add_afterwards(layer: Any, arguments: tuple[torch.Tensor], outputs: torch.Tensor) -> torch.Tensor:
    """Leaves the layer its own product, which on a CPU is a faster one. In float32 that rounds nothing away."""
    return outputs.add(arguments[0] @ layer.lora_down.T @ layer.lora_up.T, alpha=layer.lora_scale)


def _weight(layer: Any) -> torch.Tensor:
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight
