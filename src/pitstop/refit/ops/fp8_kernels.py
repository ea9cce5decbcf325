"""Defines the Triton kernels that measure and quantise many tensors in one launch. `fp8.py` has torch references.

One program takes one row of blocks. As in `kernels.py`, it finds its tensors by their distance from the table.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from pitstop.refit.layout.blocks import BLOCK
from pitstop.refit.layout.boxes import Box

_WARPS = 8
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


@triton.jit
def _e4m3(values: tl.tensor) -> tl.tensor:
    """Rounds float32 values within 448 to e4m3's bits. Only GPUs from Ada on have an instruction for that."""
    bits = values.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    normal = (magnitude + (0x7FFFF - (120 << 23)) + (magnitude >> 20 & 1)) >> 20
    # Near 2**14, float32 values are 2**-9 apart, as e4m3's are below 2**-6.
    subnormal = (tl.abs(values) + 16384.0).to(tl.int32, bitcast=True) - (141 << 23)
    return (tl.where(magnitude < (121 << 23), subnormal, normal) | (bits >> 24 & 0x80)).to(tl.uint8)


@triton.jit
def _blocks(
    table: tl.tensor,
    sources: tl.tensor,
    scales: tl.tensor,
    targets: tl.tensor,
    SOURCE_UNIT: tl.constexpr,
    ROUND_TO: tl.constexpr,
    MEASURE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    entry = table + 8 * tl.program_id(0).to(tl.int64)
    rows = tl.arange(0, BLOCK)[:, None]
    source = sources + tl.load(entry) * SOURCE_UNIT + rows * (tl.load(entry + 1) * 16)
    target = targets + tl.load(entry + 2) * 16 + rows * (tl.load(entry + 3) * 16)
    scale = scales + tl.load(entry + 4)  # as the bits of a float32
    height = tl.load(entry + 5).to(tl.int32)
    left, width = tl.load(entry + 6).to(tl.int32) * 16, tl.load(entry + 7).to(tl.int32) * 16
    for block in range(tl.cdiv(left + width, BLOCK)):
        columns = (block * BLOCK - left + tl.arange(0, BLOCK))[None, :]
        inside = (rows < height) & (columns >= 0) & (columns < width)
        values = tl.load(source + columns, mask=inside, other=0.0)
        if MEASURE:
            peak = tl.max(values.to(tl.float32).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
            tl.atomic_max(scale + block, peak, sem="relaxed")
        else:
            bits = tl.load(scale + block)
            inverse = ((254 << 23) - bits).to(tl.float32, bitcast=True)  # of a power of two
            codes = _e4m3(values.to(ROUND_TO).to(tl.float32) * inverse)
            tl.store(target + columns, tl.where(bits >> 23 == 255, 0, codes).to(tl.uint8), mask=inside)


class BatchedBlocks:
    """Quantises boxes into their targets in one launch or, without targets, raises their blocks' peaks.

    All are on one GPU, the sources have one dtype, and each row is dense, aligned, and a multiple of 16 elements. It
    does not keep the tensors alive.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        boxes: Sequence[Box],
        sources: Sequence[torch.Tensor],
        scales: Sequence[torch.Tensor],
        targets: Sequence[torch.Tensor | None],
    ) -> None:
        self._measure, self._from = targets[0] is None, sources[0].dtype
        self._round_to = _DTYPES[dtype]
        top, left, bottom, right = np.array([(*box.start, *box.stop) for box in boxes]).T
        counts = -(-bottom // BLOCK) - top // BLOCK
        whose = np.repeat(np.arange(len(boxes)), counts)
        top, left, bottom, right = top[whose], left[whose], bottom[whose], right[whose]
        block = top // BLOCK + np.arange(len(whose)) - (counts.cumsum() - counts)[whose]
        first, last = np.maximum(block * BLOCK, top), np.minimum((block + 1) * BLOCK, bottom)
        self._table = torch.empty(8 * len(whose), dtype=torch.int64, device=sources[0].device)

        def located(tensors: Sequence[torch.Tensor], rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """Returns each row's distance from the table in bytes, and its tensor's stride in elements."""
            starts, strides = np.array([(tensor.data_ptr(), tensor.stride(0)) for tensor in tensors])[whose].T
            return starts - self._table.data_ptr() + rows * strides * tensors[0].itemsize, strides

        written = [target for target in targets if target is not None] or sources
        columns = [column // 16 for side in (sources, written) for column in located(side, first - top)]
        columns += [located(scales, block)[0] // 4 + left // BLOCK, last - first]
        columns += [left % BLOCK // 16, (right - left) // 16]
        self._table.copy_(torch.from_numpy(np.stack(columns, axis=1).ravel()))

    def __call__(self) -> None:
        typed = [self._table.view(dtype) for dtype in (self._from, torch.int32, torch.uint8)]
        with torch.cuda.device_of(self._table):
            _blocks[(len(self._table) // 8,)](
                self._table, *typed, 16 // self._from.itemsize, self._round_to, self._measure, BLOCK, num_warps=_WARPS
            )
