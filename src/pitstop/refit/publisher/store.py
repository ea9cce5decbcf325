"""Holds the version that one publisher rank offers, and the leases that keep it from being overwritten.

A staged version is read from a snapshot, and a streamed one passes through windows.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from pitstop.refit.archive import Manifest
from pitstop.refit.errors import RefitError
from pitstop.refit.layout.boxes import Part
from pitstop.refit.layout.buckets import Bucket, Subscriptions
from pitstop.refit.layout.shards import Shards, by_name, dtype_named
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Deadline
from pitstop.refit.ops import memory
from pitstop.refit.ops.digest import method_for
from pitstop.refit.ops.peaks import peaks_of
from pitstop.refit.publisher.deltas import DeltaCache
from pitstop.refit.publisher.snapshots import Snapshot, SnapshotPool
from pitstop.refit.publisher.source import Copier
from pitstop.refit.publisher.windows import WindowPool
from pitstop.refit.transports import Region, Transport


@dataclass
class _Lease:
    """Records one receiver's claim on a version, which lasts until it is released or expires."""

    version: int
    snapshot: Snapshot | None  # None where the version is the model's own memory
    expiry: Deadline
    buckets: list[int]  # the indices of those that the receiver takes
    shards: Shards | None = None  # looked up when streaming begins
    base: Snapshot | None = None  # the snapshot that patches are being made from
    as_base: bool | None = None  # once the receiver has a copy: whether the next patches should start from it


class SnapshotStore:
    """Takes snapshots and leases them to receivers. The trainer's thread and one thread for each receiver call it.

    `model` gives the shards as they lie at that moment. None is kept longer than a lease, so offloading frees them.
    """

    def __init__(
        self,
        transport: Transport,
        offer: messages.Offer,
        device: torch.device,
        model: Callable[[], Shards],
        copier: Copier,
    ) -> None:
        self._offer, self._device, self._model, self._copier = offer, device, model, copier
        self._subscriptions = Subscriptions(offer.held, _snapshot_bucket_bytes(offer))
        self._snapshots = SnapshotPool(transport, device)
        self._windows = WindowPool(transport, device, offer.bucket_bytes, copier)
        self._deltas = DeltaCache(transport)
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
                self._write_snapshot(version, shards)
            self._version = version
            self._changed.notify_all()

    def subscribe(self, receiver: Hashable, parts: Sequence[Part]) -> None:
        with self._changed:
            self._subscriptions.add(receiver, parts)

    def lease(self, receiver: Hashable, request: messages.Lease) -> messages.Grant:
        """Ends the receiver's last lease, waits for a version that is new enough, and leases it."""
        with self._changed:
            self.release(receiver)
            if not self._changed.wait_for(lambda: self._closed or self._offers(request.at_least), request.wait_s):
                what = f"version {request.at_least} was not" if request.at_least else "nothing was"
                raise RefitError(f"{what} published within {request.wait_s:.3g} s")
            if self._version is None:
                raise RefitError("the publisher is closed")
            mine = self._subscriptions.buckets_of(receiver) if self._newest else []
            grant = messages.Grant(self._version, self._describe(mine, self._version, request.known_layout))
            self._leases[receiver] = _Lease(self._version, self._newest, Deadline(request.lease_s), mine)
            return grant

    def peaks(self, version: int, wait_s: float) -> dict[str, float]:
        """Waits for a version, and returns the largest magnitude in each of its tensors, as it is published."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._offers(version), wait_s)
            if self._version != version:
                raise RefitError(
                    f"it does not offer version {version} after {wait_s:.3g} s; every rank must publish it"
                )
            if self._newest:
                return peaks_of((shard.name, shard.data) for shard in self._newest.shards)
            peaks = peaks_of((name, shard.data) for name, shards in self._model().items() for shard in shards)
        for entry in self._offer.held:
            if entry.name in peaks and entry.itemsize > 1:  # a cast may overflow, but quantising does not
                peaks[entry.name] = torch.tensor(peaks[entry.name], dtype=dtype_named(entry.dtype)).item()
        return peaks

    def renew(self, receiver: Hashable, seconds: float) -> None:
        """Extends a lease. It does not wait for a snapshot that is being written: the receiver's engine is paused."""
        lease = self._lease_of(receiver)
        lease.expiry = Deadline(seconds)
        if not lease.snapshot:
            with self._changed:
                lease.shards = self._model()

    def patches(self, receiver: Hashable, request: messages.GetPatches) -> messages.Patches:
        """Returns the patches to the receiver's buckets, from the newest earlier snapshot that is kept as a base."""
        with self._changed:
            self._expire()
            lease = self._lease_of(receiver)
            if (snapshot := lease.snapshot) is None:
                raise RefitError("a version that is streamed has no deltas")
            alike = [base for base in self._bases.values() if base.layout_id == snapshot.layout_id]
            lease.base = _latest([base for base in alike if base.stamp < snapshot.stamp])
        made = self._deltas.patches_for(snapshot, lease.base, request.link_rate)
        lease.base = None
        return messages.Patches(made.region, [made.patches[index] for index in lease.buckets])

    def copied(self, receiver: Hashable, as_base: bool) -> None:
        """Marks a lease as over, without waiting for a snapshot that is being written. `_expire` removes it later."""
        if lease := self._leases.get(receiver):
            lease.as_base, lease.expiry = as_base, Deadline(0)

    def fill(self, receiver: Hashable, request: messages.FillWindow) -> messages.Filled:
        """Waits for a free window, and copies a bucket of the leased version into it."""
        with self._changed:
            self.release_window(receiver)
            deadline = Deadline(request.wait_s)
            while not self._windows.vacant:
                if not deadline.left:
                    raise RefitError(f"other receivers held its windows for {request.wait_s:.3g} s")
                self._changed.wait(min(deadline.left, 0.1))
                self._expire()
            return self._windows.lend(receiver, request.bucket, self._shards_for(receiver))

    def fill_ahead(self, receiver: Hashable, bucket: Bucket) -> None:
        """Fills the other window while a lone receiver reads one. Several receivers keep both busy by themselves."""
        with self._changed, suppress(Exception):  # `fill` will meet the error, and has a reply in which to say so
            if len(self._leases) == 1 and self._windows.vacant:
                self._windows.fill_ahead(bucket, self._shards_for(receiver))

    def release_window(self, receiver: Hashable) -> None:
        with self._changed:
            self._windows.lent.pop(receiver, None)
            self._changed.notify_all()

    def region(self, receiver: Hashable, handle: bytes) -> Region:
        """Returns the region with this handle, if the receiver may read it now."""
        with self._changed:
            snapshot = self._lease_of(receiver).snapshot
            for region in (self._windows.lent.get(receiver), snapshot and snapshot.region, self._deltas.region):
                if region and region.handle == handle:
                    return region
        raise RefitError("there is no such region to read")

    def release(self, receiver: Hashable) -> None:
        with self._changed:
            if (lease := self._leases.pop(receiver, None)) and lease.as_base is not None:
                self._bases.pop(receiver, None)
                if lease.as_base and lease.snapshot:
                    self._bases[receiver] = lease.snapshot
            self._windows.ahead = None
            self.release_window(receiver)

    def forget(self, receiver: Hashable) -> None:
        with self._changed:
            self.release(receiver)
            self._bases.pop(receiver, None)
            self._subscriptions.remove(receiver)

    def close(self) -> None:
        with self._changed:
            self._closed, self._version, self._newest = True, None, None
            self._leases.clear()
            self._bases.clear()
            self._deltas.close()
            self._snapshots.keep([])
            self._windows.close()
            self._changed.notify_all()

    def _offers(self, at_least: int) -> bool:
        return self._version is not None and self._version >= at_least

    def _lease_of(self, receiver: Hashable) -> _Lease:
        lease = self._leases.get(receiver)
        if lease is None or not (lease.snapshot or lease.version == self._version):
            raise RefitError("the lease ran out, or a later version has replaced the model that was being streamed")
        return lease

    def _shards_for(self, receiver: Hashable) -> Shards:
        lease = self._lease_of(receiver)
        lease.shards = lease.shards or (by_name(lease.snapshot.shards) if lease.snapshot else self._model())
        return lease.shards

    def _expire(self) -> None:
        for receiver in [receiver for receiver, lease in self._leases.items() if not lease.expiry.left]:
            self.release(receiver)

    def _busy(self) -> list[Snapshot | None]:
        self._expire()
        leased = [snapshot for lease in self._leases.values() for snapshot in (lease.snapshot, lease.base)]
        return [self._newest, *leased, *self._bases.values()]

    def _keep_one_base(self) -> None:
        """Keeps only the newest base for deltas, so a receiver that is further behind gets whole buckets.

        With `auto` it keeps none if there is no room for a second snapshot.
        """
        self._expire()
        base = _latest(list(self._bases.values()))
        if base and self._offer.delta == "auto" and len(self._snapshots.all) == 1:
            base = base if memory.fits_at_peak(base.layout.nbytes, base.region.data.device) else None
        self._bases = {receiver: held for receiver, held in self._bases.items() if held is base}

    def _write_snapshot(self, version: int, shards: Shards) -> None:
        layout, offer = self._subscriptions.layout(), self._offer
        snapshot = self._snapshots.vacant(layout, self._subscriptions.layout_id, self._busy())
        snapshot.layout = layout
        snapshot.write(shards, self._device, self._copier)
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
            self._write_snapshot(version, by_name(self._newest.shards))
            self._newest.forget_source()
            self._snapshots.keep(self._busy())
        buckets = self._newest.layout.buckets
        regions = [*(snapshot.region for snapshot in self._snapshots.all), self._deltas.region]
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
    """Splits a snapshot into about 128 buckets of at least 4 MiB, unless the offer asks for smaller ones.

    That is enough for copying, hashing, sending and relaying to overlap, and too few for Python's time to count.
    """
    nbytes = sum(entry.box.numel * entry.itemsize for entry in offer.held)
    return min(offer.bucket_bytes, max(4 << 20, nbytes // 128))
