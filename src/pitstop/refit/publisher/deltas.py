"""Makes a publisher rank's deltas: a patch for each bucket, made when a receiver first asks and kept for the others.

They are made on the thread of a receiver's connection, so the trainer does not wait for them.
"""

import threading
import timeit

import torch

from pitstop.refit.layout.buckets import aligned
from pitstop.refit.net import messages
from pitstop.refit.ops import delta, threads
from pitstop.refit.ops.digest import digest
from pitstop.refit.publisher.snapshots import Snapshot
from pitstop.refit.transports import Region, Transport

_SAMPLE_BYTES = 1 << 10  # bytes that a sample takes from one place
_SAMPLED = 1 / 128  # the share of a snapshot that is sampled
_BOTH_SIDES = 2  # the time to make, apply and verify a patch, over the time to make one in a warm cache


class DeltaCache:
    """Keeps the patches that lead to one snapshot.

    A later snapshot's patches replace them. A receiver that was still reading then fails, and fetches whole buckets.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._lock = threading.Lock()
        self.region: Region | None = None
        self._stream: torch.cuda.Stream | None = None
        self._stamp = 0
        self._patches: list[messages.Patch | None] = []

    def patches_for(self, snapshot: Snapshot, base: Snapshot | None, link_rate: float | None) -> messages.Patches:
        """Returns an entry for every bucket.

        With `link_rate`, in bytes a second, it makes no patches unless they would save time.
        """
        if (device := snapshot.region.data.device).type == "cuda":  # beside the trainer's kernels, not behind them
            self._stream = self._stream or torch.cuda.Stream(device)
            torch.cuda.set_stream(self._stream)
        with self._lock:
            if self._stamp != snapshot.stamp:
                if (
                    not base
                    or snapshot.stamp < self._stamp
                    or (link_rate and not _saves_time(base, snapshot, link_rate))
                ):
                    return messages.Patches(b"", [None] * len(snapshot.contents))
                self._stamp = 0
                self._patches, self._stamp = self._make(base, snapshot), snapshot.stamp
            return messages.Patches(self.region.handle if self.region else b"", self._patches)

    def close(self) -> None:
        if self.region:
            self.region.close()
        self.region = None

    def _make(self, base: Snapshot, snapshot: Snapshot) -> list[messages.Patch | None]:
        def encode(index: int) -> bytes | None:
            wanted = snapshot.layout.audiences[index] and base.digests[index] != snapshot.digests[index]
            return delta.encode(base.contents[index], snapshot.contents[index]) if wanted else None

        coded = threads.spread(encode, range(len(snapshot.contents)), snapshot.region.data.device, lane="patches")
        patches: list[messages.Patch | None] = []
        packed = bytearray()
        for patch, before in zip(coded, base.digests, strict=True):
            if patch is None:
                patches.append(None)
                continue
            padded = bytearray(patch).ljust(aligned(len(patch)), b"\0")
            found = digest(torch.frombuffer(padded, dtype=torch.uint8))
            patches.append(messages.Patch(before, len(packed), len(patch), found))
            packed += padded
        if packed:
            self._write_region(torch.frombuffer(packed, dtype=torch.uint8))
        return patches

    def _write_region(self, packed: torch.Tensor) -> None:
        if self.region is None or len(self.region.data) < len(packed):
            self.close()
            self.region = self._transport.allocate(aligned(len(packed) * 5 // 4), torch.device("cpu"))
        self.region.data[: len(packed)].copy_(packed)
        self.region.flush(len(packed))


def _saves_time(base: Snapshot, snapshot: Snapshot, link_rate: float) -> bool:
    """Estimates whether patches beat whole buckets, by encoding an even sample of the snapshot."""
    samples, device = snapshot.layout.nbytes // _SAMPLE_BYTES, snapshot.region.data.device
    step = max(round(1 / _SAMPLED), samples * _SAMPLE_BYTES // delta.stretch_bytes(device)) | 1  # odd, to cross rows
    old, new = (each.region.data[: samples * _SAMPLE_BYTES].view(torch.int64) for each in (base, snapshot))
    old, new = (words.view(samples, _SAMPLE_BYTES // 8)[1::step].flatten().view(torch.uint8) for words in (old, new))
    patch = delta.encode(old, new)  # untimed, because in so short a run cold code would count for most
    seconds = _BOTH_SIDES * timeit.timeit(lambda: delta.encode(old, new), number=1) / threads.THREADS
    return patch is not None and seconds + len(patch) / link_rate < new.nbytes / link_rate
