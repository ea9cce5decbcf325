"""Computes causal attention over a row that holds each common prefix once.

It copies out the keys that a part of the row attends to, and does so again in the backward pass. What is kept between
the passes is no more than the row's own queries, keys and values.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from pitstop.trainers.prefix_layout import Bundle, PrefixLayout, Tile


def attend(
    query: torch.Tensor,  # [tokens, heads, head size]
    key: torch.Tensor,  # [tokens, key-value heads, head size]
    value: torch.Tensor,  # [tokens, key-value heads, value size]
    layout: PrefixLayout,
    scale: float | None = None,
    window: int | None = None,  # how many tokens each attends to at most, itself included
) -> torch.Tensor:
    """Returns the attention's output, as [tokens, heads, value size]."""
    size = value.shape[-1]
    if size < key.shape[-1]:  # fused kernels want one size
        value = F.pad(value, (0, key.shape[-1] - size))
    if _flash_takes(query, key, value):
        output = _InTiles.apply(query, key, value, layout.bundles, partial(_flash, scale, window))
    else:
        output = _InTiles.apply(query, key, value, layout.tiles, partial(_masked, layout, scale, window))
    return output[..., :size] if size < output.shape[-1] else output


class _InTiles(torch.autograd.Function):
    """Runs an attention kernel one tile at a time, and recomputes each tile in the backward pass."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        query, key, value, ctx.tiles, ctx.kernel = arguments
        ctx.save_for_backward(query, key, value)
        return torch.cat([ctx.kernel(tile, *_inputs(tile, query, key, value)) for tile in ctx.tiles])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        whole, grad_queries = [tensor.detach() for tensor in ctx.saved_tensors], []
        # A prefix's keys and values get a gradient from every branch, which is added up in float32.
        grad_keys, grad_values = (part.new_zeros(part.shape, dtype=torch.float32) for part in whole[1:])
        for tile in ctx.tiles:
            inputs = [tensor.requires_grad_() for tensor in _inputs(tile, *whole)]
            with torch.enable_grad():
                output = ctx.kernel(tile, *inputs)
            query, key, value = torch.autograd.grad(output, inputs, gradient[tile.queries])
            grad_queries.append(query)
            grad_keys.index_add_(0, tile.keys, key.float())
            grad_values.index_add_(0, tile.keys, value.float())
        return torch.cat(grad_queries), grad_keys.to(gradient.dtype), grad_values.to(gradient.dtype), None, None


def _masked(
    layout: PrefixLayout, scale: float | None, window: int | None, tile: Tile, *inputs: torch.Tensor
) -> torch.Tensor:
    """Attends with a few queries at a time, under a mask of their own. It works on any device and dtype."""
    query, key, value = map(_heads_first, inputs)
    visible = layout.visible(tile, window)
    return F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def _flash(scale: float | None, window: int | None, bundle: Bundle, *inputs: torch.Tensor) -> torch.Tensor:
    """Attends with FlashAttention, which lines up each branch's last query with its last key.

    It calls the operator directly, because torch's `varlen_attn` changes with each release.
    """
    max_queries = max(2, bundle.max_queries)  # at 1 it takes a path for decoding, which has no gradient
    sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(
        *inputs,
        *bundle.bounds,
        max_queries,
        bundle.max_keys,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        **sides,
    )[0]


def _flash_takes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    """Returns whether FlashAttention can run, which needs half precision and a GPU no older than Ampere."""
    if not query.is_cuda or query.shape[-1] % 8:
        return False
    asked = SDPAParams(_heads_first(query), _heads_first(key), _heads_first(value), None, 0.0, False, True)
    return can_use_flash_attention(asked)


def _inputs(tile: Tile, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    return [query[tile.queries].contiguous(), key.index_select(0, tile.keys), value.index_select(0, tile.keys)]


def _heads_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1)[None]
