"""Computes causal attention over the row of a PrefixLayout, with fused kernels where the device has them.

Elsewhere it takes a tile of queries at a time, copies out the keys that they attend to, and does so again in the
backward pass. What is kept between the passes is no more than the row's own queries, keys and values.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from pitstop.trainers.context_parallel import over_whole_row
from pitstop.trainers.flash_attention import flash_attend, flash_takes
from pitstop.trainers.prefix_layout import PrefixLayout, Tile


def attend(
    query: torch.Tensor,  # [tokens, heads, head size]
    key: torch.Tensor,  # [tokens, key-value heads, head size]
    value: torch.Tensor,  # [tokens, key-value heads, value size]
    layout: PrefixLayout,
    scale: float | None = None,
    window: int | None = None,  # how many tokens each attends to at most, itself included
    sinks: torch.Tensor | None = None,  # [heads]: one more score in each softmax, which has no value
) -> torch.Tensor:
    """Returns the attention's output for this rank's tokens, as [tokens, heads, value size]."""
    return over_whole_row(partial(_attend, layout, scale, window), layout.context, (query, key, value), (sinks,))


def _attend(layout: PrefixLayout, scale: float | None, window: int | None, *inputs: Any) -> torch.Tensor:
    query, key, value, sinks = inputs
    size = value.shape[-1]
    if size < key.shape[-1]:  # fused kernels want one size
        value = F.pad(value, (0, key.shape[-1] - size))
    if layout.bundles is not None and flash_takes(query) and size <= key.shape[-1]:
        output = flash_attend(query, key, value, layout.bundles, scale, window, sinks)
    else:
        output = _in_tiles(query, key, value, sinks, layout, scale, window)
    if layout.bidirectional:
        output = _with_blocks(output, query, key, value, sinks, layout, scale, window)
    return output[..., :size] if size < output.shape[-1] else output


@torch.compiler.disable
def _in_tiles(*arguments: Any) -> torch.Tensor:
    *inputs, layout, scale, window = arguments
    return _InTiles.apply(*inputs, layout.tiles, partial(_masked, layout, scale, window))


@torch.compiler.disable
def _with_blocks(causal: torch.Tensor, *arguments: Any) -> torch.Tensor:
    """Computes the outputs of the images' tokens again, this time with all of their image in view."""
    *inputs, layout, scale, window = arguments
    places = torch.cat([torch.arange(block.queries.start, block.queries.stop) for block in layout.blocks])
    outputs = _InTiles.apply(*inputs, layout.blocks, partial(_masked, layout, scale, window))
    return causal.index_copy(0, places.to(causal.device), outputs)


class _InTiles(torch.autograd.Function):
    """Runs an attention kernel one tile at a time, and recomputes each tile in the backward pass."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *whole, ctx.tiles, ctx.kernel = arguments
        ctx.save_for_backward(*whole)
        return torch.cat([ctx.kernel(tile, *_inputs(tile, *whole)) for tile in ctx.tiles])

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        whole = [tensor.detach() for tensor in ctx.saved_tensors if tensor is not None]
        grad_queries, grad_sinks = torch.zeros_like(whole[0]), []
        # A prefix's keys and values get a gradient from every branch, which is added up in float32.
        grad_keys, grad_values = (part.new_zeros(part.shape, dtype=torch.float32) for part in whole[1:3])
        of_tiles = gradient.split([tile.queries.stop - tile.queries.start for tile in ctx.tiles])
        for tile, of_tile in zip(ctx.tiles, of_tiles, strict=True):
            inputs = [tensor.requires_grad_() for tensor in _inputs(tile, *whole)]
            with torch.enable_grad():
                output = ctx.kernel(tile, *inputs)
            query, key, value, *sinks = torch.autograd.grad(output, inputs, of_tile)
            grad_queries[tile.queries] = query
            grad_sinks += sinks
            grad_keys.index_add_(0, tile.keys, key.float())
            grad_values.index_add_(0, tile.keys, value.float())
        gradients = grad_queries, grad_keys.to(gradient.dtype), grad_values.to(gradient.dtype)
        return *gradients, torch.stack(grad_sinks).sum(0) if grad_sinks else None, None, None


def _masked(
    layout: PrefixLayout, scale: float | None, window: int | None, tile: Tile, *inputs: torch.Tensor
) -> torch.Tensor:
    """Attends with a few queries at a time, under a mask of their own. It works on any device and dtype."""
    query, key, value = map(_heads_first, inputs[:3])
    visible = layout.visible(tile, window)
    for sinks in inputs[3:]:  # a key and a value of zeros, whose score is all in the mask
        key, value = (F.pad(part, (0, 0, 0, 1)) for part in (key, value))
        masks = torch.where(visible, 0.0, -torch.inf).expand(len(sinks), -1, -1)
        visible = torch.cat([masks, sinks[:, None, None].expand(-1, len(visible), 1)], -1).to(query.dtype)[None]
    return F.scaled_dot_product_attention(query, key, value, visible, scale=scale, enable_gqa=True)[0].transpose(0, 1)


def _inputs(
    tile: Tile, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sinks: torch.Tensor | None = None
) -> list[torch.Tensor]:
    parts = [query[tile.queries].contiguous(), key.index_select(0, tile.keys), value.index_select(0, tile.keys)]
    return parts if sinks is None else [*parts, sinks]


def _heads_first(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(0, 1)[None]
