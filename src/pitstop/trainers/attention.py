"""Causal attention over a row that holds each common prefix once.

It copies out the keys that a part of the row attends to, and does so again in the backward pass. What is kept between
the passes is no more than the row's own queries, keys and values.
"""

from typing import Any

import torch
import torch.nn.functional as F

from pitstop.trainers.layout import Layout, Tile


def attend(
    query: torch.Tensor,  # [tokens, heads, head size]
    key: torch.Tensor,  # [tokens, key-value heads, head size]
    value: torch.Tensor,  # [tokens, key-value heads, value size]
    layout: Layout,
    scale: float | None = None,
    window: int | None = None,  # how many tokens each attends to at most, itself included
) -> torch.Tensor:
    """[tokens, heads, value size]"""
    size = value.shape[-1]
    if size < key.shape[-1]:  # fused kernels want one size
        value = F.pad(value, (0, key.shape[-1] - size))
    output = _Tiled.apply(query, key, value, layout, scale, window)
    return output[..., :size] if size < output.shape[-1] else output


class _Tiled(torch.autograd.Function):
    """For any device and dtype: a few queries at a time, under a mask that is only as high as they are."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        query, key, value, ctx.layout, ctx.scale, ctx.window = arguments
        ctx.save_for_backward(query, key, value)
        return torch.cat([_Tiled._one(ctx, tile, *_inputs(tile, query, key, value)) for tile in ctx.layout.tiles])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        whole, of_queries = [tensor.detach() for tensor in ctx.saved_tensors], []
        # A prefix's keys and values get a gradient from every branch, which is added up in float32.
        of_keys, of_values = (part.new_zeros(part.shape, dtype=torch.float32) for part in whole[1:])
        for tile in ctx.layout.tiles:
            inputs = [tensor.requires_grad_() for tensor in _inputs(tile, *whole)]
            with torch.enable_grad():
                output = _Tiled._one(ctx, tile, *inputs)
            query, key, value = torch.autograd.grad(output, inputs, gradient[tile.queries])
            of_queries.append(query)
            of_keys.index_add_(0, tile.keys, key.float())
            of_values.index_add_(0, tile.keys, value.float())
        return torch.cat(of_queries), of_keys.to(gradient.dtype), of_values.to(gradient.dtype), None, None, None

    @staticmethod
    def _one(ctx: Any, tile: Tile, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        query, key, value = map(_heads_first, (query, key, value))
        visible = ctx.layout.visible(tile, ctx.window)
        output = F.scaled_dot_product_attention(query, key, value, visible, scale=ctx.scale, enable_gqa=True)
        return output[0].transpose(0, 1)


def _inputs(tile: Tile, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    return [query[tile.queries].contiguous(), key.index_select(0, tile.keys), value.index_select(0, tile.keys)]


def _heads_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1)[None]
