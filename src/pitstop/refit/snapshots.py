"""One rank's snapshots: copies of a version, laid out in buckets, in memory that a transport can reach."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch

from pitstop.refit.buckets import Layout
from pitstop.refit.copies import Copies
from pitstop.refit.digest import digests, method_for
from pitstop.refit.shards import Shard, by_name, unpack
from pitstop.refit.stamps import restamp
from pitstop.refit.transports import Region, Transport


@dataclass(eq=False)
class Snapshot:
    region: Region
    layout_id: int
    contents: list[torch.Tensor]  # each bucket's bytes
    shards: list[Shard]
    stamp: int = 0
    digests: list[int] = field(default_factory=list)


class Snapshots:
    """Keeps one while receivers keep up, and more only while older ones are in use."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport, self._device = transport, device
        self.all: list[Snapshot] = []

    def take(self, shards: Sequence[Shard], layout: Layout, layout_id: int, busy: Collection[object]) -> Snapshot:
        """Writes `shards` into a snapshot that is not among the `busy`."""
        fitting = [other for other in self.all if other not in busy and other.layout_id == layout_id][:2]
        self.keep([*busy, *fitting])  # the second stays as a spare
        snapshot = fitting[0] if fitting else self._allocate(layout, layout_id)
        snapshot.stamp = restamp(snapshot.region.data)
        Copies(snapshot.shards, by_name(shards)).run()
        snapshot.digests = digests(snapshot.contents, method_for(snapshot.region.data.device))
        return snapshot

    def keep(self, wanted: Collection[object]) -> None:
        for snapshot in [snapshot for snapshot in self.all if snapshot not in wanted]:
            self.all.remove(snapshot)
            snapshot.region.close()

    def _allocate(self, layout: Layout, layout_id: int) -> Snapshot:
        region = self._transport.allocate(layout.nbytes, self._device)
        contents = [region.data[bucket.offset : bucket.offset + bucket.nbytes] for bucket in layout.buckets]
        self.all.append(Snapshot(region, layout_id, contents, unpack(layout.buckets, contents)))
        return self.all[-1]
