"""What one publisher rank has on offer, and the leases that keep it from being overwritten."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from pitstop.refit.archive import Manifest
from pitstop.refit.errors import RefitError
from pitstop.refit.layout.boxes import Part
from pitstop.refit.layout.buckets import HEADER_BYTES, Bucket, Subscriptions, restamp
from pitstop.refit.layout.shards import Shards, by_name, unpack
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Deadline
from pitstop.refit.ops import memory
from pitstop.refit.ops.copies import Copies
from pitstop.refit.ops.digest import digest, method_for
from pitstop.refit.publisher.deltas import DeltaCache
from pitstop.refit.publisher.snapshots import Snapshot, Snapshots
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

    def fill(self, holder: Hashable, bucket: Bucket, shards: Shards) -> messages.Filled:
        if not 0 < bucket.nbytes <= self._bucket_bytes:
            raise RefitError(f"a bucket of {bucket.nbytes} bytes does not fit a window of {self._bucket_bytes}")
        if len(self.lent) == len(self.all):
            self.all.append(self._transport.allocate(HEADER_BYTES + self._bucket_bytes, self._device))
        self.lent[holder] = window = next(window for window in self.all if window not in self.lent.values())
        stamp, data = restamp(window.data), window.data.narrow(0, HEADER_BYTES, bucket.nbytes)
        Copies(unpack([bucket], [data]), shards).run()
        method = method_for(data.device)
        return messages.Filled(
            window.handle, stamp, [other.handle for other in self.all], method, [digest(data, method)]
        )

    def close(self) -> None:
        self.lent.clear()
        while self.all:
            self.all.pop().close()


@dataclass
class _Lease:
    version: int
    snapshot: Snapshot | None  # None where the version is the model's own memory
    expiry: Deadline
    buckets: list[int]  # the receiver's
    shards: Shards | None = None  # looked up when streaming begins
    base: Snapshot | None = None  # that patches are being made from
    as_base: bool | None = None  # once the receiver has a copy: whether the next patches should start from it


class SnapshotStore:
    """Called by the trainer's thread and by one thread for each receiver.

    `model` gives the shards as they lie at that moment. None is kept longer than a lease, so offloading frees them.
    """

    def __init__(
        self, transport: Transport, offer: messages.Offer, device: torch.device, model: Callable[[], Shards]
    ) -> None:
        self._offer, self._device, self._model = offer, device, model
        self._subscriptions = Subscriptions(offer.held, _snapshot_bucket_bytes(offer))
        self._snapshots = Snapshots(transport, device)
        self._windows = Windows(transport, device, offer.bucket_bytes)
        self._patches = DeltaCache(transport)
        self._changed = threading.Condition()
        self._closed = False
        self._version: int | None = None
        self._newest: Snapshot | None = None
        self._leases: dict[Hashable, _Lease] = {}
        self._bases: dict[Hashable, Snapshot] = {}  # what each receiver that takes deltas has a copy of

    def put(self, version: int, shards: Shards | None) -> None:
        """Offers a snapshot of `shards` or, without them, the model itself."""
        with self._changed:
            if self._closed:
                raise RefitError("the publisher is closed")
            self._version = self._newest = None  # free to be overwritten, unless it is leased
            self._keep_one_base()
            if shards is not None:
                self._take(version, shards)
            self._version = version
            self._changed.notify_all()

    def subscribe(self, holder: Hashable, parts: Sequence[Part]) -> None:
        with self._changed:
            self._subscriptions.add(holder, parts)

    def lease(self, holder: Hashable, request: messages.Lease) -> messages.Grant:
        def ready() -> bool:
            return self._closed or (self._version is not None and self._version >= request.at_least)

        with self._changed:
            self.release(holder)
            if not self._changed.wait_for(ready, request.wait_s):
                what = f"version {request.at_least} was not" if request.at_least else "nothing was"
                raise RefitError(f"{what} published within {request.wait_s:.3g} s")
            if self._version is None:
                raise RefitError("the publisher is closed")
            mine = self._subscriptions.buckets_of(holder) if self._newest else []
            grant = messages.Grant(self._version, self._describe(mine, self._version, request.known_layout))
            self._leases[holder] = _Lease(self._version, self._newest, Deadline(request.lease_s), mine)
            return grant

    def renew(self, holder: Hashable, seconds: float) -> None:
        """It does not wait for a snapshot that is being written: the receiver's engine is paused."""
        lease = self._lease_of(holder)
        lease.expiry = Deadline(seconds)
        if not lease.snapshot:
            with self._changed:
                lease.shards = self._model()

    def diff(self, holder: Hashable, request: messages.Diff) -> messages.Patches:
        with self._changed:
            self._expire()
            lease = self._lease_of(holder)
            if (snapshot := lease.snapshot) is None:
                raise RefitError("a version that is streamed has no deltas")
            alike = [base for base in self._bases.values() if base.layout_id == snapshot.layout_id]
            lease.base = _latest([base for base in alike if base.stamp < snapshot.stamp])
        made = self._patches.to(snapshot, lease.base, request.link_rate)
        lease.base = None
        return messages.Patches(made.region, [made.patches[index] for index in lease.buckets])

    def copied(self, holder: Hashable, as_base: bool) -> None:
        """It does not wait for a snapshot that is being written. The lease ends when leases are next looked at."""
        if lease := self._leases.get(holder):
            lease.as_base, lease.expiry = as_base, Deadline(0)

    def fill(self, holder: Hashable, request: messages.Fill) -> messages.Filled:
        with self._changed:
            self.vacate(holder)
            deadline = Deadline(request.wait_s)
            while not self._windows.vacant:
                if not deadline.left:
                    raise RefitError(f"other receivers held its windows for {request.wait_s:.3g} s")
                self._changed.wait(min(deadline.left, 0.1))
                self._expire()
            lease = self._lease_of(holder)
            lease.shards = lease.shards or (by_name(lease.snapshot.shards) if lease.snapshot else self._model())
            return self._windows.fill(holder, request.bucket, lease.shards)

    def vacate(self, holder: Hashable) -> None:
        with self._changed:
            self._windows.lent.pop(holder, None)
            self._changed.notify_all()

    def region(self, holder: Hashable, handle: bytes) -> Region:
        """One that this receiver may read now."""
        with self._changed:
            snapshot = self._lease_of(holder).snapshot
            for region in (self._windows.lent.get(holder), snapshot and snapshot.region, self._patches.region):
                if region and region.handle == handle:
                    return region
        raise RefitError("there is no such region to read")

    def release(self, holder: Hashable) -> None:
        with self._changed:
            if (lease := self._leases.pop(holder, None)) and lease.as_base is not None:
                self._bases.pop(holder, None)
                if lease.as_base and lease.snapshot:
                    self._bases[holder] = lease.snapshot
            self.vacate(holder)

    def forget(self, holder: Hashable) -> None:
        with self._changed:
            self.release(holder)
            self._bases.pop(holder, None)
            self._subscriptions.remove(holder)

    def close(self) -> None:
        with self._changed:
            self._closed, self._version, self._newest = True, None, None
            self._leases.clear()
            self._bases.clear()
            self._patches.close()
            self._snapshots.keep([])
            self._windows.close()
            self._changed.notify_all()

    def _lease_of(self, holder: Hashable) -> _Lease:
        lease = self._leases.get(holder)
        if lease is None or not (lease.snapshot or lease.version == self._version):
            raise RefitError("the lease ran out, or a later version has replaced the model that was being streamed")
        return lease

    def _expire(self) -> None:
        for holder in [holder for holder, lease in self._leases.items() if not lease.expiry.left]:
            self.release(holder)

    def _busy(self) -> list[Snapshot | None]:
        self._expire()
        leased = [snapshot for lease in self._leases.values() for snapshot in (lease.snapshot, lease.base)]
        return [self._newest, *leased, *self._bases.values()]

    def _keep_one_base(self) -> None:
        """A receiver that is further behind gets whole buckets. With `auto`, so do all if there is no room."""
        self._expire()
        base = _latest(list(self._bases.values()))
        if base and self._offer.delta == "auto" and len(self._snapshots.all) == 1:
            base = base if memory.fits_at_peak(base.layout.nbytes, base.region.data.device) else None
        self._bases = {holder: held for holder, held in self._bases.items() if held is base}

    def _take(self, version: int, shards: Shards) -> None:
        layout, offer = self._subscriptions.layout(), self._offer
        snapshot = self._snapshots.vacant(layout, self._subscriptions.layout_id, self._busy())
        snapshot.layout = layout
        snapshot.write(shards, self._device)
        snapshot.region.seal(
            lambda: Manifest(
                version=version,
                rank=offer.rank,
                ranks=offer.ranks,
                tensors={entry.name: (entry.shape, entry.dtype) for entry in offer.held},
                aliases=offer.aliases,
                buckets=layout.buckets,
                method=method_for(snapshot.region.data.device),
                digests=snapshot.digests,
            )
        )
        self._newest = snapshot

    def _describe(self, mine: list[int], version: int, known_layout: int) -> messages.SnapshotView | None:
        if self._newest is None:
            return None
        layout_id = self._subscriptions.layout_id
        if self._newest.layout_id != layout_id:
            # A new kind of receiver came after the publish. The trainer has moved on, so recut the snapshot.
            self._take(version, by_name(self._newest.shards))
            self._newest.forget_source()
            self._snapshots.keep(self._busy())
        buckets = self._newest.layout.buckets
        regions = [*(snapshot.region for snapshot in self._snapshots.all), self._patches.region]
        return messages.SnapshotView(
            region=self._newest.region.handle,
            stamp=self._newest.stamp,
            live_regions=[region.handle for region in regions if region],
            method=method_for(self._newest.region.data.device),
            digests=[self._newest.digests[index] for index in mine],
            layout=layout_id,
            buckets=None if known_layout == layout_id else [buckets[index] for index in mine],
        )


def _latest(snapshots: list[Snapshot]) -> Snapshot | None:
    return max(snapshots, key=lambda snapshot: snapshot.stamp, default=None)


def _snapshot_bucket_bytes(offer: messages.Offer) -> int:
    """Small enough for copying, hashing, sending and passing on to overlap, and too few for Python's time to count."""
    nbytes = sum(entry.box.numel * entry.itemsize for entry in offer.held)
    return min(offer.bucket_bytes, max(4 << 20, nbytes // 128))
