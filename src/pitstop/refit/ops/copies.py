"""Copies between two sets of shards. The copies are worked out once and run in a few batched calls."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator

import torch

from pitstop.refit.layout.shards import Shard, Shards
from pitstop.refit.ops import threads
from pitstop.refit.ops.gpu import kernels_for
from pitstop.refit.ops.memory import bytes_of

Batch = list[tuple[torch.Tensor, torch.Tensor]]  # each target, with its source
_SMALL = 16 << 10  # bytes; torch takes longer to start a smaller copy than to make it
_SHARE = 4 << 20  # bytes that one thread takes at a time


class Copies:
    """Fills each destination from the sources that overlap it, casting where dtypes differ.

    It goes by addresses, so the tensors must stay where they are for as long as it is used.
    """

    def __init__(self, destinations: Iterable[Shard], sources: Shards) -> None:
        self._batches: dict[Hashable, Batch] = defaultdict(list)
        for destination in destinations:
            for source in sources.get(destination.name, ()):
                if box := source.box & destination.box:
                    to, of = destination.cut(box), source.cut(box)
                    self._batches[to.dtype, of.dtype, to.device, of.device, _copier(to, of)].append((to, of))
        self._on_host: list[Callable[[], object]] = []
        self._on_gpus: list[Callable[[], object]] = []
        self._gpus: set[torch.device] = set()
        for batch in self._batches.values():
            copier, gpus = _copier(*batch[0]), {tensor.device for tensor in batch[0] if tensor.is_cuda}
            self._gpus |= gpus
            if gpus:
                self._on_gpus.append(copier(batch))
            else:
                self._on_host += map(copier, _shares(batch))

    def run(self) -> None:
        """Makes the copies, and returns when they have finished on every device."""
        with torch.inference_mode():
            for call in self._on_gpus:
                call()
        threads.spread(operator.call, self._on_host, torch.device("cpu"))
        for device in self._gpus:
            torch.cuda.current_stream(device).synchronize()


def _copier(to: torch.Tensor, of: torch.Tensor) -> Callable[[Batch], Callable[[], object]]:
    """Picks the fastest function that can copy between tensors like these."""
    if to.is_cuda and of.is_cuda and to.device != of.device:
        return _through_buffers
    if to.device != of.device or not (to.is_contiguous() and of.is_contiguous()):
        return _by_torch
    if to.is_cpu:
        return _as_bytes if to.dtype == of.dtype and to.nbytes < _SMALL else _by_torch
    suits = to.dtype == of.dtype or (of.dtype == torch.float32 and to.dtype in (torch.bfloat16, torch.float16))
    aligned = not (to.data_ptr() | of.data_ptr() | to.nbytes) % 16
    return _by_kernel if suits and aligned and kernels_for(to.device) else _by_torch


def _by_torch(batch: Batch) -> Callable[[], object]:
    """Queues the copies, so that those over PCIe follow each other without a gap, and casts are made on the GPU."""
    targets, sources = zip(*batch, strict=True)
    return functools.partial(torch._foreach_copy_, targets, sources, non_blocking=True)


def _through_buffers(batch: Batch) -> Callable[[], object]:
    """Copies between two GPUs by way of plain memory on the target's.

    torch would write from the source's GPU, and the memory of an engine that can sleep is closed to all but its own.
    """
    return lambda: [to.copy_(of.to(to.device)) for to, of in batch]


def _by_kernel(batch: Batch) -> Callable[[], object]:
    kernels = kernels_for(batch[0][0].device)
    assert kernels
    return kernels.BatchedCopy(*zip(*batch, strict=True))


def _as_bytes(batch: Batch) -> Callable[[], object]:
    targets, sources = (list(map(bytes_of, side)) for side in zip(*batch, strict=True))
    return lambda: list(map(memoryview.__setitem__, targets, itertools.repeat(slice(None)), sources))


def _shares(batch: Batch) -> Iterator[Batch]:
    share: Batch = []
    nbytes = 0
    for pair in batch:
        share.append(pair)
        nbytes += pair[0].nbytes
        if nbytes >= _SHARE:
            yield share
            share, nbytes = [], 0
    if share:
        yield share
