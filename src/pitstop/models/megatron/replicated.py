"""Supplies the layers that every tensor-parallel rank holds whole.

Under sequence parallelism each rank applies them to its own tokens. Without Transformer Engine, Megatron has none that
allows that.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


def replicated(*shape: int, config: Any) -> nn.Parameter:
    """Returns a parameter with no values yet, marked so that Megatron adds up the ranks' gradients of it."""
    parameter: Any = nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
    parameter.sequence_parallel = config.sequence_parallel
    return parameter


def rms_norm(*, config: Any, hidden_size: int, eps: float) -> nn.Module:
    norm = nn.RMSNorm(hidden_size, eps)
    norm.weight = replicated(hidden_size, config=config)
    return norm


class ReplicatedLinear(nn.Module):
    """Is a linear layer. Like Megatron's, it multiplies in `_forward_impl`, which LoRA replaces."""

    def __init__(self, inputs: int, outputs: int, config: Any) -> None:
        super().__init__()
        self.weight = replicated(outputs, inputs, config=config)
        self._forward_impl = F.linear

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self._forward_impl(input=hidden, weight=self.weight, bias=None)
