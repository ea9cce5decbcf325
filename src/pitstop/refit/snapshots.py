"""One rank's snapshots: copies of a version, laid out in buckets, in memory that a transport can reach."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import torch

from pitstop.refit import threads
from pitstop.refit.buckets import Layout
from pitstop.refit.copies import Copies
from pitstop.refit.digest import digest, digester, method_for
from pitstop.refit.shards import Shard, Shards, unpack
from pitstop.refit.stamps import restamp
from pitstop.refit.transports import Region, Transport


@dataclass(eq=False)
class Snapshot:
    region: Region
    layout: Layout
    layout_id: int
    contents: list[torch.Tensor]  # each bucket's bytes
    pieces: list[list[Shard]]  # each bucket's
    stamp: int = 0
    digests: list[int] = field(default_factory=list)
    _source: Shards | None = None
    _copies: list[Copies] = field(default_factory=list)

    @property
    def shards(self) -> list[Shard]:
        return [shard for pieces in self.pieces for shard in pieces]

    @functools.cached_property
    def _digester(self) -> Callable[[], list[int]]:
        return digester(self.contents, method_for(self.region.data.device))

    def write(self, source: Shards, source_device: torch.device) -> None:
        device = self.region.data.device
        if source is not self._source:
            self._copies = [Copies(part, source) for part in (self.pieces if device.type == "cpu" else [self.shards])]
            self._source = source
        self.stamp = restamp(self.region.data)
        if device.type == "cpu":
            self.digests = threads.spread(self._write_bucket, range(len(self.contents)), source_device)
        else:
            self._copies[0].run()
            self.digests = self._digester()

    def forget_source(self) -> None:
        """For a source that owns its memory, which the copies would keep alive."""
        self._source, self._copies = None, []

    def _write_bucket(self, index: int) -> int:
        """Hashes it while it is still in the cache."""
        self._copies[index].run()
        return digest(self.contents[index])


class Snapshots:
    """Keeps one while receivers keep up, and more only while older ones are in use."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self._transport, self._device = transport, device
        self.all: list[Snapshot] = []

    def vacant(self, layout: Layout, layout_id: int, busy: Collection[object]) -> Snapshot:
        """One to write, which is not among the `busy`."""
        fitting = [other for other in self.all if other not in busy and other.layout_id == layout_id][:2]
        self.keep([*busy, *fitting])  # the second stays as a spare
        return fitting[0] if fitting else self._allocate(layout, layout_id)

    def keep(self, wanted: Collection[object]) -> None:
        for snapshot in [snapshot for snapshot in self.all if snapshot not in wanted]:
            self.all.remove(snapshot)
            snapshot.region.close()

    def _allocate(self, layout: Layout, layout_id: int) -> Snapshot:
        region = self._transport.allocate(layout.nbytes, self._device)
        contents = [region.data[bucket.offset : bucket.offset + bucket.nbytes] for bucket in layout.buckets]
        pieces = [unpack([bucket], [content]) for bucket, content in zip(layout.buckets, contents, strict=True)]
        self.all.append(Snapshot(region, layout, layout_id, contents, pieces))
        return self.all[-1]
