"""Windows: regions of one bucket each, through which a version is streamed."""

from collections.abc import Hashable

import torch

from pitstop.refit import wire
from pitstop.refit.buckets import Bucket
from pitstop.refit.copies import Copies
from pitstop.refit.digest import digest, method_for
from pitstop.refit.errors import RefitError
from pitstop.refit.shards import Shards, unpack
from pitstop.refit.stamps import HEADER_BYTES, restamp
from pitstop.refit.transports import Region, Transport

_MOST = 2  # the second is made only when receivers stream at the same time


class Windows:
    """A receiver has at most one at a time, so none waits for another in a circle."""

    def __init__(self, transport: Transport, device: torch.device, bucket_bytes: int) -> None:
        self._transport, self._device, self._bucket_bytes = transport, device, bucket_bytes
        self.all: list[Region] = []
        self.lent: dict[Hashable, Region] = {}

    @property
    def vacant(self) -> bool:
        return len(self.lent) < _MOST

    def fill(self, holder: Hashable, bucket: Bucket, shards: Shards) -> wire.Filled:
        if not 0 < bucket.nbytes <= self._bucket_bytes:
            raise RefitError(f"a bucket of {bucket.nbytes} bytes does not fit a window of {self._bucket_bytes}")
        if len(self.lent) == len(self.all):
            self.all.append(self._transport.allocate(HEADER_BYTES + self._bucket_bytes, self._device))
        self.lent[holder] = window = next(window for window in self.all if window not in self.lent.values())
        stamp, data = restamp(window.data), window.data.narrow(0, HEADER_BYTES, bucket.nbytes)
        Copies(unpack([bucket], [data]), shards).run()
        method = method_for(data.device)
        return wire.Filled(window.handle, stamp, [other.handle for other in self.all], method, [digest(data, method)])

    def close(self) -> None:
        self.lent.clear()
        while self.all:
            self.all.pop().close()
