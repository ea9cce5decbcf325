"""Spreads master weights over their rounding intervals, so that a half-precision model follows small updates.

A checkpoint in bfloat16 puts each master weight in the middle of its interval, and an update of RL is far smaller than
half of that. So for many steps the rounded model, which samples and is saved, would hardly move. From a random place in
its interval, a weight that moves by a hundredth of it rounds differently one time in a hundred. That is stochastic
rounding whose noise is drawn once, and so a weight that does not move never changes.
"""

import functools
import math
import zlib
from collections.abc import Iterable

import torch

from pitstop.refit.layout.shards import Shard

_CHUNK = 1 << 24  # elements, which bounds the temporary tensors


@torch.no_grad()
def dither(masters: Iterable[Shard], dtype: torch.dtype) -> None:
    """Moves each float32 value that `dtype` holds exactly, except zero, to a random one that rounds to it.

    The outcome depends on the tensor's name and the element's place in it, and not on how ranks share the tensor.
    """
    if dtype == torch.float32:
        return
    dropped = round(math.log2(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps))  # bits that rounding drops
    for name, box, data in masters:
        if not data.ndim or not data.numel():
            continue
        first, *others = (_keys(name, dim, data, box.start[dim]) for dim in range(data.ndim))
        rows = max(1, _CHUNK // data[0].numel())
        for values, keys in zip(data.split(rows), first.split(rows), strict=True):
            # The top bits of a product of random odd numbers are uniform, and independent for any two elements.
            offsets = functools.reduce(torch.mul, others, keys) >> (32 - dropped)
            # Adding to the bits also suits a power of two, whose interval is narrower below it. No odd offset is a tie.
            offsets.bitwise_or_(1).mul_((values == values.to(dtype)) & (values != 0))
            values.view(torch.int32).add_(offsets)


def _keys(name: str, dim: int, data: torch.Tensor, start: int) -> torch.Tensor:
    """Returns a random odd number for each of the shard's indices in one dimension, shaped to broadcast."""
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name}/{dim}".encode()))
    keys = torch.randint(-(2**31), 2**31, (start + data.shape[dim],), generator=generator, dtype=torch.int32)[start:]
    return (keys | 1).to(data.device).view(-1, *[1] * (data.ndim - dim - 1))
