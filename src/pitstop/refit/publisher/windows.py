"""Keeps the windows through which a streamed version passes. Each is a region that holds one bucket."""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.layout.buckets import HEADER_BYTES, Bucket, restamp
from pitstop.refit.layout.shards import Shards, unpack
from pitstop.refit.net import messages
from pitstop.refit.ops.digest import digest, method_for
from pitstop.refit.publisher.source import Copier
from pitstop.refit.transports import Region, Transport

_MAX_WINDOWS = 2


class _Contents(NamedTuple):
    """Says which bucket of which shards a window has been filled with."""

    window: Region
    bucket: Bucket
    shards: Shards
    filled: messages.Filled


class WindowPool:
    """Lends windows to receivers that stream. Each has at most one at a time, so none waits for another in a circle."""

    def __init__(self, transport: Transport, device: torch.device, bucket_bytes: int, copier: Copier) -> None:
        self._transport, self._device, self._bucket_bytes, self._copier = transport, device, bucket_bytes, copier
        self._all: list[Region] = []
        self.lent: dict[Hashable, Region] = {}
        self.ahead: _Contents | None = None  # of a vacant window

    @property
    def vacant(self) -> bool:
        return len(self.lent) < _MAX_WINDOWS

    def lend(self, receiver: Hashable, bucket: Bucket, shards: Shards) -> messages.Filled:
        """Lends a vacant window, with that bucket in it."""
        contents, self.ahead = self.ahead, None
        if not (contents and contents.shards is shards and contents.bucket == bucket):
            contents = self._fill(bucket, shards)
        self.lent[receiver] = contents.window
        return contents.filled

    def fill_ahead(self, bucket: Bucket, shards: Shards) -> None:
        """Fills a vacant window with the bucket that is likely to be asked for next. The window stays vacant."""
        self.ahead = None
        self.ahead = self._fill(bucket, shards)

    def close(self) -> None:
        self.lent, self.ahead = {}, None
        while self._all:
            self._all.pop().close()

    def _fill(self, bucket: Bucket, shards: Shards) -> _Contents:
        if not 0 < bucket.nbytes <= self._bucket_bytes:
            raise RefitError(f"a bucket of {bucket.nbytes} bytes does not fit a window of {self._bucket_bytes}")
        if len(self.lent) == len(self._all):
            self._all.append(self._transport.allocate(HEADER_BYTES + self._bucket_bytes, self._device))
        window = next(window for window in self._all if window not in self.lent.values())
        stamp, data = restamp(window.data), window.data.narrow(0, HEADER_BYTES, bucket.nbytes)
        self._copier(unpack([bucket], [data]), shards).run()
        method, live = method_for(data.device), [other.handle for other in self._all]
        return _Contents(
            window, bucket, shards, messages.Filled(window.handle, stamp, live, method, [digest(data, method)])
        )
