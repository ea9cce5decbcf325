"""One rank's snapshots, and the leases that keep them from being overwritten."""

import itertools
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch

from pitstop.refit import wire
from pitstop.refit.boxes import Held, Part
from pitstop.refit.buckets import Layout, lay_out
from pitstop.refit.copies import Copies
from pitstop.refit.digest import digests, method_for
from pitstop.refit.errors import RefitError
from pitstop.refit.shards import Shard, by_name, unpack
from pitstop.refit.transports import Region, Transport
from pitstop.refit.wire import Deadline

# A snapshot starts with a stamp that changes before any other byte does. A receiver that maps the snapshot reads the
# stamp after its commit, so even one that outstayed its lease knows whether what it copied was whole.
STAMP_BYTES = 8
HEADER_BYTES = 256

Wants = tuple[Part, ...]


@dataclass(eq=False)
class _Snapshot:
    region: Region
    layout_id: int
    contents: list[torch.Tensor]  # each bucket's bytes
    shards: list[Shard]
    version: int = -1
    stamp: int = 0
    digests: list[int] = field(default_factory=list)


class Snapshots:
    """Keeps one snapshot while receivers keep up, and more only while older ones are leased."""

    def __init__(self, transport: Transport, held: Sequence[Held], device: torch.device, bucket_bytes: int) -> None:
        self._transport, self._held, self._device, self._bucket_bytes = transport, held, device, bucket_bytes
        self._changed = threading.Condition()
        self._stamps = itertools.count(1)
        self._closed = False
        self._snapshots: list[_Snapshot] = []
        self._newest: _Snapshot | None = None
        self._leases: dict[Hashable, tuple[_Snapshot, Deadline]] = {}
        self._subscribers: dict[Hashable, Wants] = {}
        self._kinds: list[Wants] = []  # the distinct wants that the layout serves
        self._audience: dict[Hashable, int] = {}  # each subscriber's index in `_kinds`
        self._layout: Layout | None = None
        self._layout_id = 0

    def write(self, version: int, shards: Sequence[Shard]) -> None:
        with self._changed:
            if self._closed:
                raise RefitError("the publisher is closed")
            self._plan_layout()
            self._newest = None  # free to be overwritten, unless it is leased
            self._take(version, shards)

    def subscribe(self, holder: Hashable, parts: Sequence[Part]) -> None:
        dimensions = {entry.name: len(entry.shape) for entry in self._held}
        if any(not len(part.box.start) == len(part.box.stop) == dimensions.get(part.name) for part in parts):
            raise RefitError("the receiver asked for a box that this rank does not hold")
        with self._changed:
            self._subscribers[holder] = tuple(parts)
            self._audience.pop(holder, None)

    def lease(self, holder: Hashable, request: wire.Lease) -> wire.Grant:
        def ready() -> bool:
            return self._closed or (self._newest is not None and self._newest.version >= request.at_least)

        with self._changed:
            self._leases.pop(holder, None)
            if holder not in self._subscribers:
                raise RefitError("a receiver must subscribe before it takes a lease")
            if not self._changed.wait_for(ready, request.wait_s):
                what = f"version {request.at_least} was not" if request.at_least else "nothing was"
                raise RefitError(f"{what} published within {request.wait_s:.3g} s")
            if self._newest is None:
                raise RefitError("the publisher is closed")
            layout = self._plan_layout()
            if self._newest.layout_id != self._layout_id:
                # A new kind of receiver came after the publish. The trainer has moved on, so recut the snapshot.
                self._take(self._newest.version, self._newest.shards)
            snapshot = self._newest
            self._leases[holder] = snapshot, Deadline(request.lease_s)
            mine = [index for index, audience in enumerate(layout.audiences) if self._audience[holder] in audience]
            return wire.Grant(
                version=snapshot.version,
                stamp=snapshot.stamp,
                region=snapshot.region.handle,
                live_regions=[other.region.handle for other in self._snapshots],
                layout=self._layout_id,
                buckets=None if request.known_layout == self._layout_id else [layout.buckets[i] for i in mine],
                method=method_for(snapshot.region.data.device),
                digests=[snapshot.digests[index] for index in mine],
            )

    def renew(self, holder: Hashable, seconds: float) -> None:
        with self._changed:
            if holder in self._leases:
                self._leases[holder] = self._leases[holder][0], Deadline(seconds)

    def release(self, holder: Hashable) -> None:
        with self._changed:
            self._leases.pop(holder, None)

    def forget(self, holder: Hashable) -> None:
        with self._changed:
            for table in (self._leases, self._subscribers, self._audience):
                table.pop(holder, None)

    def close(self) -> None:
        with self._changed:
            self._closed, self._newest = True, None
            self._leases.clear()
            self._drop(self._snapshots)
            self._changed.notify_all()

    def _plan_layout(self) -> Layout:
        """Lays the snapshot out again only if a subscriber wants something that no earlier one did."""
        newcomers = {holder: wants for holder, wants in self._subscribers.items() if holder not in self._audience}
        if self._layout is None or any(wants not in self._kinds for wants in newcomers.values()):
            self._kinds, newcomers = list(dict.fromkeys(self._subscribers.values())), self._subscribers
            earlier, self._layout = self._layout, lay_out(self._held, self._kinds, self._bucket_bytes, HEADER_BYTES)
            if earlier is None or earlier.buckets != self._layout.buckets:
                self._layout_id += 1
        self._audience |= {holder: self._kinds.index(wants) for holder, wants in newcomers.items()}
        return self._layout

    def _take(self, version: int, shards: Sequence[Shard]) -> None:
        snapshot = self._vacant()
        snapshot.stamp = next(self._stamps)
        snapshot.region.data[:STAMP_BYTES].view(torch.int64).fill_(snapshot.stamp)
        Copies(snapshot.shards, by_name(shards)).run()
        snapshot.digests = digests(snapshot.contents, method_for(snapshot.region.data.device))
        snapshot.version = version
        self._newest = snapshot
        self._drop([other for other in self._idle() if other.layout_id != self._layout_id])
        self._changed.notify_all()

    def _idle(self) -> list[_Snapshot]:
        self._leases = {holder: lease for holder, lease in self._leases.items() if lease[1].left}
        busy = [self._newest, *(snapshot for snapshot, _ in self._leases.values())]
        return [snapshot for snapshot in self._snapshots if snapshot not in busy]

    def _vacant(self) -> _Snapshot:
        fitting = [snapshot for snapshot in self._idle() if snapshot.layout_id == self._layout_id][:2]
        self._drop([snapshot for snapshot in self._idle() if snapshot not in fitting])  # one stays as a spare
        if fitting:
            return fitting[0]
        assert self._layout is not None
        region = self._transport.allocate(self._layout.nbytes, self._device)
        contents = [region.data[bucket.offset : bucket.offset + bucket.nbytes] for bucket in self._layout.buckets]
        self._snapshots.append(_Snapshot(region, self._layout_id, contents, unpack(self._layout.buckets, contents)))
        return self._snapshots[-1]

    def _drop(self, snapshots: Sequence[_Snapshot]) -> None:
        self._snapshots = [snapshot for snapshot in self._snapshots if snapshot not in snapshots]
        for snapshot in snapshots:
            snapshot.region.close()
