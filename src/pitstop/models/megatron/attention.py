"""Supplies the attention kernel of Megatron's layers."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn


class TorchAttention(nn.Module):
    """Attends with torch's fused kernels.

    Megatron's plain attention stores every score, rounds it to the model's dtype, and masks with -10000, a value that
    some models' real scores fall below.
    """

    def __init__(self, softmax_scale: float | None = None, **_: Any) -> None:
        super().__init__()
        self.scale = softmax_scale

    def forward(
        self,
        query: torch.Tensor,  # [new tokens, rows, heads, head size]
        key: torch.Tensor,  # [all tokens, rows, key-value heads, head size]
        value: torch.Tensor,  # likewise, but perhaps of another size
        masked: torch.Tensor | None,  # [rows, 1, new tokens, all tokens], true where not to look; by default, ahead
        **_: Any,
    ) -> torch.Tensor:
        length, rows, heads, size = query.shape
        query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
        visible = None if masked is None else ~masked
        attend = functools.partial(F.scaled_dot_product_attention, attn_mask=visible, scale=self.scale)
        if length == 1:  # a group's heads pass for tokens of one head, which saves copying the cache for each
            return attend(query.reshape(rows, key.shape[1], -1, size), key, value).reshape(1, rows, -1)
        key, value = (part.repeat_interleave(heads // part.shape[1], dim=1) for part in (key, value))
        output = attend(query.contiguous(), key, value, is_causal=masked is None)
        return output.permute(2, 0, 1, 3).reshape(length, rows, -1).contiguous()
