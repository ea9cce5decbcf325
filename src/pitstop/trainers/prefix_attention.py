"""Computes causal attention over the row of a PrefixLayout, with fused kernels where the device has them.

Elsewhere it takes a tile of queries at a time, copies out the keys that they attend to, and does so again in the
backward pass. What is kept between the passes is no more than the row's own queries, keys and values.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from pitstop.trainers.flash_attention import flash_attend, flash_takes
from pitstop.trainers.prefix_layout import PrefixLayout, Tile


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
    if layout.bundles is not None and flash_takes(query):
        output = flash_attend(query, key, value, layout.bundles, scale, window)
    else:
        output = _in_tiles(query, key, value, layout, scale, window)
    return output[..., :size] if size < output.shape[-1] else output


@torch.compiler.disable
def _in_tiles(*arguments: Any) -> torch.Tensor:
    query, key, value, layout, scale, window = arguments
    return _InTiles.apply(query, key, value, layout.tiles, partial(_masked, layout, scale, window))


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


def _inputs(tile: Tile, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    return [query[tile.queries].contiguous(), key.index_select(0, tile.keys), value.index_select(0, tile.keys)]


def _heads_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1)[None]
