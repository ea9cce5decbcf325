"""Quantises weights to FP8 by block, with the same bits on a CPU and on a GPU.

1. A weight is rounded to half precision, so master weights give the same result as the model that is saved from them.
2. A block's scale is the least power of two, from 2**-60 up, that brings all its weights within 448, the range of e4m3.
   A block at a ragged edge has only the weights that exist.
3. Each weight is divided by its scale, which is exact, and rounded to the nearest e4m3 value, with ties to even.

A block with a NaN or an infinity becomes zeros with a scale of NaN, so that it cannot pass for a sound one.

The usual scale, the largest weight over 448, would move with that weight, and all the block's bytes with it. A power of
two seldom moves, which keeps deltas small. It costs no precision, since e4m3 has an exponent of its own.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from pitstop.refit.layout.blocks import BLOCK, SCALE_SUFFIX, blocks_touching, scales_shape
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard, Shards
from pitstop.refit.ops import threads
from pitstop.refit.ops.copies import Copies
from pitstop.refit.ops.gpu import kernels_for

E4M3 = torch.float8_e4m3fn
_LEAST_EXPONENT = 127 - 60  # as float32 stores it; a GPU may flush far smaller numbers to zero


class BlockSpan(NamedTuple):
    """Pairs a box of unquantised weights with the scales of its blocks and, to quantise it, with where it goes."""

    box: Box
    source: torch.Tensor
    scales: torch.Tensor  # of the whole tensor; their device does the work
    target: torch.Tensor | None = None


def half_precision(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    """Returns what to round weights of these dtypes to before they are quantised."""
    return torch.float16 if torch.float16 in dtypes else torch.bfloat16


def quantise(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns a whole matrix in FP8, and its scales."""
    scales = torch.zeros(scales_shape(weight.shape), dtype=torch.float32, device=weight.device)
    target = torch.empty(weight.shape, dtype=E4M3, device=weight.device)
    span, dtype = BlockSpan(Box.whole(weight.shape), weight.detach(), scales), half_precision([weight.dtype])
    BlockPeaks([span]).run()
    peaks_to_scales(scales, dtype)
    _Codes([span._replace(target=target)], dtype).run()
    return target, scales


def peaks_to_scales(peaks: torch.Tensor, dtype: torch.dtype) -> None:
    """Replaces each block's largest magnitude, a float32, with its scale. Rounding to `dtype` keeps it the largest."""
    rounded = peaks.to(dtype).float()
    # 448 is 1.75 * 2**8, and the addition carries into the exponent if the mantissa is above 1.75.
    exponents = ((rounded.view(torch.int32) + 0x1FFFFF) >> 23) - 8
    scales = (exponents.clamp_(min=_LEAST_EXPONENT) << 23).view(torch.float32)
    peaks.copy_(scales.masked_fill_(~rounded.isfinite(), torch.nan))


class BlockPeaks:
    """Raises each block's entry among the `scales` to the largest magnitude that the spans have in that block.

    It compares bits as integers, which puts a NaN above all else. The tensors must stay where they are.
    """

    def __init__(self, spans: Iterable[BlockSpan]) -> None:
        self._launches, self._stretches = _divided(spans, torch.float32)

    def run(self) -> None:
        for launch in self._launches:
            launch()
        if not self._stretches:
            return
        found = threads.spread(_peaks, self._stretches, self._stretches[0].scales.device)
        for stretch, peaks in zip(self._stretches, found, strict=True):  # on one thread, since two may share a block
            _scales_of(stretch).view(torch.int32).clamp_(min=peaks)


class QuantisingCopies:
    """Fills destinations as `Copies` does, and quantises for those in FP8 whose sources are not.

    `sources` has all the scales of such a tensor as one shard. Weights are first rounded to `dtype`.
    """

    def __init__(self, destinations: Iterable[Shard], sources: Shards, dtype: torch.dtype) -> None:
        plain, spans = [], []
        for destination in destinations:
            found = sources.get(destination.name, ())
            if destination.data.dtype != E4M3 or all(source.data.dtype == E4M3 for source in found):
                plain.append(destination)
                continue
            [scales] = sources[destination.name + SCALE_SUFFIX]
            overlaps = ((source, box) for source in found if (box := source.box & destination.box))
            spans += [BlockSpan(box, source.cut(box), scales.data, destination.cut(box)) for source, box in overlaps]
        self._codes, self._copies = _Codes(spans, dtype), Copies(plain, sources)

    def run(self) -> None:
        """Makes the copies, and returns when they have finished on every device."""
        self._codes.run()
        self._copies.run()


class _Codes:
    """Writes the spans' targets, from their sources and their scales."""

    def __init__(self, spans: Sequence[BlockSpan], dtype: torch.dtype) -> None:
        self._launches, self._stretches = _divided(spans, dtype)
        self._dtype, self._device = dtype, spans[0].scales.device if spans else torch.device("cpu")

    def run(self) -> None:
        for launch in self._launches:
            launch()
        threads.spread(functools.partial(_quantise, dtype=self._dtype), self._stretches, self._device)
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()


def _divided(spans: Iterable[BlockSpan], dtype: torch.dtype) -> tuple[list[Callable[[], None]], list[BlockSpan]]:
    """Returns kernel launches for the spans that suit one, and the others in stretches for torch."""
    batches: dict[torch.dtype, list[BlockSpan]] = defaultdict(list)
    stretches: list[BlockSpan] = []
    for span in spans:
        if _suits_the_kernel(span):
            batches[span.source.dtype].append(span)
        else:
            stretches += _stretches(span)
    if not batches:
        return [], stretches
    from pitstop.refit.ops.fp8_kernels import BatchedBlocks

    return [BatchedBlocks(dtype, *zip(*batch, strict=True)) for batch in batches.values()], stretches


def _suits_the_kernel(span: BlockSpan) -> bool:
    device, tensors = span.scales.device, [each for each in (span.source, span.target) if each is not None]
    aligned = not (span.box.start[1] | span.box.stop[1]) % 16 and all(
        each.device == device and each.stride(1) == 1 and not (each.data_ptr() | each.stride(0)) % 16
        for each in tensors
    )
    return aligned and span.source.itemsize <= 4 and kernels_for(device) is not None


def _stretches(span: BlockSpan) -> Iterator[BlockSpan]:
    """Cuts a span between rows of blocks, which bounds the temporary tensors."""
    (top, _), (bottom, _) = span.box.start, span.box.stop
    elements = 1 << 18 if span.scales.is_cpu else 1 << 22
    height = max(1, elements // span.box.shape[1] // BLOCK) * BLOCK
    for first in range(top - top % BLOCK, bottom, height):
        box = span.box.along(0, max(first, top), min(first + height, bottom))
        rows = box.within(span.box)
        yield BlockSpan(box, span.source[rows], span.scales, None if span.target is None else span.target[rows])


def _scales_of(span: BlockSpan) -> torch.Tensor:
    return span.scales[blocks_touching(span.box).within(Box.whole(span.scales.shape))]


def _in_blocks(span: BlockSpan, values: torch.Tensor) -> torch.Tensor:
    """Pads a span's values with zeros to whole blocks, and gives them the shape [blocks, rows, blocks, columns]."""
    (top, left), (bottom, right) = span.box.start, span.box.stop
    if any(padding := (left % BLOCK, -right % BLOCK, top % BLOCK, -bottom % BLOCK)):
        values = F.pad(values, padding)
    return values.reshape(values.shape[0] // BLOCK, BLOCK, -1, BLOCK)


def _peaks(span: BlockSpan) -> torch.Tensor:
    magnitudes = span.source.to(span.scales.device).float().view(torch.int32) & 0x7FFFFFFF
    return _in_blocks(span, magnitudes).amax(1).amax(2)


def _quantise(span: BlockSpan, dtype: torch.dtype) -> None:
    assert span.target is not None
    values = span.source.to(span.scales.device).to(dtype).float()
    scaled = (_in_blocks(span, values) / _scales_of(span)[:, None, :, None]).nan_to_num_(0.0)
    (top, left), (rows, columns) = span.box.start, span.box.shape
    padded = scaled.to(E4M3).reshape(len(scaled) * BLOCK, -1)
    span.target.copy_(padded.narrow(0, top % BLOCK, rows).narrow(1, left % BLOCK, columns))
