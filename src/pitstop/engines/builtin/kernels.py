"""Replaces the operations of a model that are slow in decoding. Its parameters stay as they are."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

_ATTENTION = "pitstop_sdpa"
_sdpa = AttentionInterface()["sdpa"]


def use_faster_kernels(model: Any) -> None:
    if model.config._attn_implementation == "sdpa" and model.is_backend_compatible():
        AttentionInterface.register(_ATTENTION, _attention)
        AttentionMaskInterface.register(_ATTENTION, AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_ATTENTION)
    if model.device.type == "cpu" and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for module in model.modules():
            if type(module) is nn.Linear and module.weight.dtype == torch.float32:
                module.forward = functools.partial(_linear, module)  # type: ignore[method-assign]


def _attention(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Attends to a cache without copying it for each query head, which transformers does if there is a mask."""
    rows, heads, length, size = query.shape
    scale, uncached = options.get("scaling"), key.shape[2] == length
    if uncached or attention_mask is None or attention_mask.shape[1] > 1 or options.get("position_bias") is not None:
        return _sdpa(module, query, key, value, attention_mask, **options)
    if length == 1:  # a group's query heads can pass for tokens of one head
        grouped = query.reshape(rows, key.shape[1], -1, size)
        output = F.scaled_dot_product_attention(grouped, key, value, attention_mask, scale=scale)
        return output.reshape(rows, 1, heads, -1), None
    if query.device.type == "cpu":
        output = F.scaled_dot_product_attention(query, key, value, attention_mask, scale=scale, enable_gqa=True)
    else:
        output = attend_in_turns(query, key, value, attention_mask, scale)
    return output.transpose(1, 2).contiguous(), None


def attend_in_turns(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor, scale: float | None
) -> torch.Tensor:
    """Takes one query head of each group at a time, since CUDA's fast kernels take a mask or groups but not both."""
    members = query.unflatten(1, (key.shape[1], -1)).unbind(2)
    outputs = [F.scaled_dot_product_attention(member, key, value, mask, scale=scale) for member in members]
    return torch.stack(outputs, 2).flatten(1, 2)


def _linear(module: nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    """Multiplies with oneDNN rather than MKL. Both rearrange their second operand, so it is given the smaller one."""
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous()
    multiply = torch.ops.mkldnn._linear_pointwise
    if len(rows) > 64:
        return multiply(inputs, module.weight, module.bias, "none", [], "")
    output = multiply(module.weight, rows, None, "none", [], "").T.contiguous()
    return (output if module.bias is None else output + module.bias).view(*inputs.shape[:-1], -1)
