"""The staged mode: a whole version is at hand, and verified, before anything is written."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from pitstop.refit.errors import RefitError, RefusedError
from pitstop.refit.layout.buckets import HEADER_BYTES, Bucket, stamp_in
from pitstop.refit.layout.shards import Shards, by_name, unpack
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Deadline
from pitstop.refit.ops.copies import Copies
from pitstop.refit.ops.digest import digester
from pitstop.refit.receiver.connections import Link, PublisherClient
from pitstop.refit.receiver.readback import Digests, Readback
from pitstop.refit.receiver.staging_buffer import StagingBuffer
from pitstop.refit.receiver.target import Target
from pitstop.refit.transports.mapping import MappingReader


@dataclass
class _Replay:
    """The copies out of one place where versions are staged. They are worked out while the engine still generates."""

    sources: Shards
    digests: Callable[[], Digests]  # that the model must have afterwards
    copies: Copies
    addresses: list[int] | None  # the target's, which is a new list whenever it is wired again
    settled: frozenset[str]  # the tensors that it leaves out
    dtypes: list[torch.dtype]  # the target's


@dataclass
class _Mapped:
    """This receiver's part of one of a publisher rank's snapshots, less the buckets that it has no more need of."""

    header: torch.Tensor
    indices: list[int]  # among the link's buckets
    buckets: list[Bucket]
    contents: list[torch.Tensor]
    digests: Callable[[], list[int]]


class StagedRefit:
    """Stages in `copy` or, without one, by mapping the publisher's snapshot, which then stays leased."""

    mode = "staged"

    def __init__(self, links: PublisherClient, target: Target, readback: Readback, copy: StagingBuffer | None) -> None:
        self._links, self._target, self._readback, self._copy = links, target, readback, copy
        self._undigested: _Replay | None = None
        self._replays: dict[Hashable, _Replay] = {}
        self._valid_for: object = None
        self._views: Sequence[messages.SnapshotView] = ()
        self._replay: _Replay | None = None
        self._mapped: dict[bytes, _Mapped] = {}
        self._copied: list[list[torch.Tensor]] | None = None  # each link's buckets in `copy`, once they are all there
        self._stamps: list[torch.Tensor] = []  # in the publisher's own memory, where that is what was staged
        self._renew_after = Deadline(0)

    @property
    def has_room(self) -> bool:
        """Whether staging needs no more memory than it has."""
        return self._copy is None or self._copy.allocated

    @property
    def dense_bytes(self) -> int:
        return sum(bucket.nbytes for link in self._links.each for bucket in link.buckets)

    @property
    def traffic(self) -> tuple[int, int]:
        """The bytes that the version takes, and how many of them come from relays."""
        if self._copy:
            return self._copy.bytes, self._copy.relayed
        settled = self._target.settled
        return sum(b.nbytes for link in self._links.each for b in link.buckets if not b.only_of(settled)), 0

    def begin(self, views: Sequence[messages.SnapshotView], deadline: Deadline, defer: bool) -> None:
        """Fetches the leased version, or with `defer` leaves the whole buckets to `check`."""
        self._views, self._replay, self._stamps, self._copied = views, None, [], None
        self._undigested = None
        self._renew_after = Deadline(self._links.timeout_s / 2)
        if self._copy:
            self._copy.begin(views, self._target.device, deadline)
        if not defer:
            self._fetch(deadline)
            self.note_digests()

    def note_digests(self) -> None:
        """Tells the readback what has been fetched. After a fetch that paused the engine, it can wait until later."""
        if self._undigested:
            self._readback.expected |= self._undigested.digests()
            self._undigested = None

    def check(self) -> None:
        replay = self._replay
        if replay is None or replay.settled != self._target.settled or replay.dtypes is not self._target.dtypes:
            replay = self._fetch(Deadline(self._links.timeout_s))
            if not self._copy:  # the commit ends the lease
                self.note_digests()
        if self._stamps and not self._renew_after.left:
            try:
                self._links.renew(Deadline(1))
            except RefusedError:
                raise
            except RefitError:  # the publisher is gone or stopped, and its snapshot is still mapped: the stamps decide
                self._links.disconnect()
        if not self._intact():
            raise RefitError("the lease ran out and the snapshot was overwritten; stage again")
        if replay.addresses is not self._target.addresses:
            replay.copies, replay.addresses = self._target.copies_from(replay.sources, replay.settled)

    def write(self) -> None:
        assert self._replay
        sources = self._replay.sources
        self._target.write(self._replay.copies.run, lambda whole: Copies([whole], sources).run())
        if not self._intact():
            raise RefitError("the lease ran out and the publisher overwrote the snapshot")

    def close(self) -> None:
        self._replay, self._undigested, self._stamps, self._copied = None, None, [], None
        self._replays, self._mapped = {}, {}
        if self._copy:
            self._copy.close()

    def _intact(self) -> bool:
        return all(stamp_in(region) == view.stamp for region, view in zip(self._stamps, self._views, strict=False))

    def _fetch(self, deadline: Deadline) -> _Replay:
        links, settled, dtypes = self._links.each, self._target.settled, self._target.dtypes
        layouts = [(link.channel, link.layout) for link in links]
        if self._copy:
            fetched = self._copied = self._copied or self._copy.finish(deadline)
            buckets = [link.buckets for link in links]
            place = tuple(contents[0].data_ptr() for contents in fetched if contents)
            self._forget_unless((layouts, place, settled, dtypes))
        else:
            live = frozenset(region for view in self._views for region in view.live_regions)
            self._forget_unless((layouts, live, settled, dtypes))
            mapped = [self._map(link, view, live, settled) for link, view in zip(links, self._views, strict=True)]
            self._stamps, fetched = [each.header for each in mapped], [each.contents for each in mapped]
            buckets = [each.buckets for each in mapped]
            place = tuple(header.data_ptr() for header in self._stamps)
        if place not in self._replays:
            shards = [shard for shards in map(unpack, buckets, fetched) for shard in shards]
            sources, digests = by_name(shards), self._readback.digester(s for s in shards if s.name not in settled)
            self._replays[place] = _Replay(
                sources, digests, *self._target.copies_from(sources, settled), settled, dtypes
            )
        self._replay = self._undigested = self._replays[place]
        return self._replay

    def _forget_unless(self, valid_for: object) -> None:
        if self._valid_for != valid_for:
            self._valid_for, self._replays, self._mapped = valid_for, {}, {}

    def _map(self, link: Link, view: messages.SnapshotView, live: frozenset[bytes], settled: frozenset[str]) -> _Mapped:
        if view.region not in self._mapped:
            reader = self._links.reader
            assert isinstance(reader, MappingReader)
            indices = [index for index, bucket in enumerate(link.buckets) if not bucket.only_of(settled)]
            buckets = [link.buckets[index] for index in indices]
            spans = [(0, HEADER_BYTES), *((bucket.offset, bucket.nbytes) for bucket in buckets)]
            header, *contents = reader.map(self._links.address.peer(link.rank), view.region, spans, live)
            self._mapped[view.region] = _Mapped(header, indices, buckets, contents, digester(contents, view.method))
        mapped = self._mapped[view.region]
        self._links.verify(link, mapped.buckets, [view.digests[index] for index in mapped.indices], mapped.digests())
        return mapped
