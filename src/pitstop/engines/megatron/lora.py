"""Gives one rank of a Megatron model the adapter that refits will write."""

import functools
from typing import Any

import torch

from pitstop.engines.common.lora import Adapter, multiply
from pitstop.messages import LoraSpec
from pitstop.models.megatron.weights import MegatronWeights


def adapt(model: Any, weights: MegatronWeights, spec: LoraSpec) -> Adapter:
    adapter = Adapter(spec, model, weights.inventory().shards)
    for layer in adapter.layers:
        layer._forward_impl = functools.partial(_multiply, layer)
    return adapter


def _multiply(
    layer: Any, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, **_: Any
) -> torch.Tensor:
    """Leaves out Megatron's other arguments, which are for gradients and for sequence parallelism."""
    return multiply(layer, input, weight, bias)
