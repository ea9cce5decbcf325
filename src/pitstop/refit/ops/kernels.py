"""Defines Triton kernels that go over many tensors in one launch. `copies.py` and `digest.py` have torch references.

A kernel finds each tensor by its distance, in 16-byte units, from the table that lists it. Triton knows that the table
is aligned, and so uses its widest loads.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

_BLOCK, _WARPS = 4096, 8  # elements that one program copies
_TILE = 1 << 17  # elements to a row of the table
_PROGRAMS = 256  # that share the digest of one bucket, unless there are a great many
_ALL_PROGRAMS = 1 << 17


@triton.jit
def _copy(
    table: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    SOURCE_UNIT: tl.constexpr,
    TARGET_UNIT: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    program = tl.program_id(0)
    row = table + 3 * (program // BLOCKS).to(tl.int64)
    source, target = sources + tl.load(row) * SOURCE_UNIT, targets + tl.load(row + 1) * TARGET_UNIT
    index = program % BLOCKS * BLOCK + tl.arange(0, BLOCK)
    inside = index < tl.load(row + 2).to(tl.int32) * 8
    tl.store(target + index, tl.load(source + index, mask=inside).to(targets.dtype.element_ty), mask=inside)


@triton.jit
def _mix(
    table: tl.tensor, sums: tl.tensor, K0: tl.constexpr, K1: tl.constexpr, K2: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    bucket, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row = table + 3 * bucket
    words, length, origin = table + tl.load(row) * 2, tl.load(row + 1) * 2, tl.load(row + 2) * 2
    total = tl.zeros([BLOCK], tl.int64)
    for first in range(share.to(tl.int64) * BLOCK, length, shares * BLOCK):
        index = first + tl.arange(0, BLOCK).to(tl.int64)
        x = tl.load(words + index, mask=index < length) + (origin + index) * K0
        x = (x ^ (x >> 33 & 0x7FFFFFFF)) * K1
        x = (x ^ (x >> 33 & 0x7FFFFFFF)) * K2
        total += tl.where(index < length, x ^ (x >> 33 & 0x7FFFFFFF), 0)
    tl.store(sums + bucket * shares + share, tl.sum(total))


class BatchedCopy:
    """Copies, in one launch, between dense, 16-byte aligned tensors of one GPU whose sizes are multiples of 16 bytes.

    The two lists have a dtype each. It does not keep the tensors alive.
    """

    def __init__(self, targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
        cast = sources[0].dtype != targets[0].dtype
        self._from, self._to = (sources[0].dtype, targets[0].dtype) if cast else (torch.int16, torch.int16)
        lengths = np.array([target.nbytes for target in targets]) // self._to.itemsize
        tiles = -(-lengths // _TILE)
        whose = np.repeat(np.arange(len(targets)), tiles)
        first = (np.arange(len(whose)) - (tiles.cumsum() - tiles)[whose]) * _TILE

        self._table = torch.empty(3 * len(whose), dtype=torch.int64, device=targets[0].device)
        columns = [
            (np.array([tensor.data_ptr() for tensor in tensors])[whose] + first * size - self._table.data_ptr()) // 16
            for tensors, size in ((sources, self._from.itemsize), (targets, self._to.itemsize))
        ]
        columns.append(np.minimum(lengths[whose] - first, _TILE) // 8)
        self._table.copy_(torch.from_numpy(np.stack(columns, axis=1).ravel()))
        self._typed = self._table.view(self._from), self._table.view(self._to)
        self._launch(0)  # compiles it now, and not while an engine is paused

    def __call__(self) -> None:
        self._launch(len(self._table) // 3)

    def _launch(self, tiles: int) -> None:
        units = 16 // self._from.itemsize, 16 // self._to.itemsize
        with torch.cuda.device_of(self._table):
            _copy[(tiles * _TILE // _BLOCK,)](
                self._table, *self._typed, *units, _TILE // _BLOCK, _BLOCK, num_warps=_WARPS
            )


class MixedSums:
    """Computes the sums behind the `mix` digests of many buckets in one launch."""

    def __init__(self, buckets: Sequence[torch.Tensor], origins: Sequence[int], keys: Sequence[int]) -> None:
        self._buckets, self._keys = buckets, keys
        self._table = torch.empty(3 * len(buckets), dtype=torch.int64, device=buckets[0].device)
        distances = [bucket.data_ptr() - self._table.data_ptr() for bucket in buckets]
        rows = np.stack([distances, [bucket.nbytes for bucket in buckets], origins], axis=1) // 16
        self._table.copy_(torch.from_numpy(rows.ravel()))
        self._sums = self._table.new_empty(len(buckets), max(4, min(_PROGRAMS, _ALL_PROGRAMS // len(buckets))))

    def __call__(self) -> list[int]:
        with torch.cuda.device_of(self._table):
            _mix[tuple(self._sums.shape)](self._table, self._sums, *self._keys, 2048, num_warps=8)
        return self._sums.sum(1).tolist()
