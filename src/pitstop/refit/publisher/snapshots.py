"""Keeps one rank's snapshots: copies of a version, laid out in buckets, in memory that a transport can reach."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch

from pitstop.refit.layout.buckets import SnapshotLayout, restamp
from pitstop.refit.layout.shards import Shard, Shards, unpack
from pitstop.refit.ops import threads
from pitstop.refit.ops.digest import digest, digester, method_for
from pitstop.refit.publisher.source import Copier, Prepared
from pitstop.refit.transports import Region, Transport


@dataclass(eq=False)
class Snapshot:
    """Holds one version of a rank's shards in a region, with a digest for each bucket. Later versions reuse it."""

    region: Region
    layout: SnapshotLayout
    layout_id: int
    contents: list[torch.Tensor]  # each bucket's bytes
    pieces: list[list[Shard]]  # each bucket's pieces, as views of those bytes
    stamp: int = 0
    digests: list[int] = field(default_factory=list)
    _source: Shards | None = None
    _copies: list[Prepared] = field(default_factory=list)

    @property
    def shards(self) -> list[Shard]:
        return [shard for pieces in self.pieces for shard in pieces]

    def write(self, source: Shards, source_device: torch.device, copier: Copier) -> None:
        """Copies and digests the source."""
        if source is not self._source:
            self._prepare(source, copier)
        self.stamp = restamp(self.region.data)
        if self.region.data.is_cpu:
            self.digests = threads.spread(self._write_bucket, range(len(self.contents)), source_device)
        else:
            self._copies[0].run()
            self.digests = self._digester()

    def forget_source(self) -> None:
        """Drops the prepared copies, which would keep alive a source that owns its memory."""
        self._source, self._copies = None, []

    def _prepare(self, source: Shards, copier: Copier) -> None:
        parts = self.pieces if self.region.data.is_cpu else [self.shards]
        self._copies, self._source = [copier(part, source) for part in parts], source

    @functools.cached_property
    def _digester(self) -> Callable[[], list[int]]:
        return digester(self.contents, method_for(self.region.data.device))

    def _write_bucket(self, index: int) -> int:
        """Copies a bucket, and hashes it while it is still in the cache."""
        self._copies[index].run()
        return digest(self.contents[index])


class SnapshotPool:
    """Reuses snapshots. It keeps one while receivers keep up, and more only while older ones are in use."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport, self._device = transport, device
        self.all: list[Snapshot] = []

    def vacant(self, layout: SnapshotLayout, layout_id: int, busy: Collection[object]) -> Snapshot:
        """Returns a snapshot with this layout that is not among the `busy`, and so can be written."""
        fitting = [other for other in self.all if other not in busy and other.layout_id == layout_id][:2]
        self.keep([*busy, *fitting])  # the second stays as a spare
        return fitting[0] if fitting else self._allocate(layout, layout_id)

    def keep(self, wanted: Collection[object]) -> None:
        """Frees every snapshot but those that are `wanted`."""
        for snapshot in [snapshot for snapshot in self.all if snapshot not in wanted]:
            self.all.remove(snapshot)
            snapshot.region.close()

    def _allocate(self, layout: SnapshotLayout, layout_id: int) -> Snapshot:
        region = self._transport.allocate(layout.nbytes, self._device)
        contents = [region.data[bucket.offset : bucket.offset + bucket.nbytes] for bucket in layout.buckets]
        pieces = [unpack([bucket], [content]) for bucket, content in zip(layout.buckets, contents, strict=True)]
        self.all.append(Snapshot(region, layout, layout_id, contents, pieces))
        return self.all[-1]
