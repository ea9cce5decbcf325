"""Implements the staged mode, in which a whole version is at hand, and verified, before anything is written."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch

from pitstop.refit.errors import RefitError, RefusedError
from pitstop.refit.layout.buckets import HEADER_BYTES, stamp_in
from pitstop.refit.layout.shards import Shards, by_name, unpack
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Deadline
from pitstop.refit.ops.copies import Copies
from pitstop.refit.ops.digest import digester
from pitstop.refit.receiver.connections import PublisherClient, Sender
from pitstop.refit.receiver.readback import Digests, Readback
from pitstop.refit.receiver.staging_buffer import StagingBuffer
from pitstop.refit.receiver.target import Target
from pitstop.refit.transports.mapping import MappingReader


@dataclass
class _Replay:
    """Holds the copies out of one place where versions are staged. They are prepared while the engine generates."""

    sources: Shards
    digests: Callable[[], Digests]  # gives the digests that the model must have afterwards
    copies: Copies
    addresses: list[int] | None  # the target's, which is a new list whenever its load plan is made again
    dtypes: list[torch.dtype]  # the target's


@dataclass
class _Mapped:
    """Holds this receiver's part of a publisher rank's snapshot."""

    header: torch.Tensor
    contents: list[torch.Tensor]
    digests: Callable[[], list[int]]


class StagedRefit:
    """Stages a version in `buffer` or, without one, by mapping the publisher's snapshot, which then stays leased."""

    mode = "staged"

    def __init__(
        self, client: PublisherClient, target: Target, readback: Readback, buffer: StagingBuffer | None
    ) -> None:
        self._client, self._target, self._readback, self._buffer = client, target, readback, buffer
        self._undigested: _Replay | None = None
        self._replays: dict[Hashable, _Replay] = {}
        self._valid_for: object = None
        self._views: Sequence[messages.SnapshotView] = ()
        self._replay: _Replay | None = None
        self._mapped: dict[bytes, _Mapped] = {}
        self._copied: list[list[torch.Tensor]] | None = None  # each sender's buckets, once all are in the buffer
        self._stamps: list[torch.Tensor] = []  # in the publisher's own memory, where that is what was staged
        self._renew_after = Deadline(0)

    @property
    def traffic(self) -> tuple[int, int]:
        """Returns the bytes that the version takes, and how many of them come from relays."""
        if self._buffer:
            return self._buffer.bytes, self._buffer.relayed
        return sum(bucket.nbytes for sender in self._client.senders for bucket in sender.buckets), 0

    def begin(self, views: Sequence[messages.SnapshotView], deadline: Deadline, defer: bool) -> bool:
        """Fetches the leased version, or with `defer` leaves the whole buckets to `check`. Says if there was room."""
        self._views, self._replay, self._stamps, self._copied = views, None, [], None
        self._renew_after = Deadline(self._client.timeout_s / 2)
        if self._buffer:
            if not (device := self._buffer.room_for(views)):
                return False
            self._buffer.begin(views, device, deadline)
        if not defer:
            self._fetch(deadline)
            self.note_digests()
        return True

    def note_digests(self) -> None:
        """Tells the readback what has been fetched. After a fetch that paused the engine, it can wait until later."""
        if self._undigested:
            self._readback.expected |= self._undigested.digests()
            self._undigested = None

    def forget_digests(self) -> None:
        """Drops those that are still to be noted, of a commit that nobody verified."""
        self._undigested = None

    def check(self) -> None:
        """Fetches whatever is still missing, and raises if a mapped snapshot has been overwritten."""
        replay = self._replay
        if replay is None or replay.dtypes is not self._target.dtypes:
            replay = self._fetch(Deadline(self._client.timeout_s))
        if self._stamps and not self._renew_after.left:
            try:
                self._client.renew(Deadline(1))
            except RefusedError:
                raise
            except RefitError:  # the publisher is gone or stopped, and its snapshot is still mapped: the stamps decide
                self._client.disconnect()
        if not self._intact():
            raise RefitError("the lease ran out and the snapshot was overwritten; stage again")
        if replay.addresses is not self._target.addresses:
            replay.copies, replay.addresses = self._target.copies_from(replay.sources)

    def write(self) -> None:
        assert self._replay
        sources = self._replay.sources
        self._target.write(self._replay.copies.run, lambda whole: Copies([whole], sources).run())
        if not self._intact():
            raise RefitError("the lease ran out and the publisher overwrote the snapshot")

    def close(self) -> None:
        self._replay, self._undigested, self._stamps, self._copied = None, None, [], None
        self._replays, self._mapped = {}, {}
        if self._buffer:
            self._buffer.close()

    def _intact(self) -> bool:
        return all(stamp_in(region) == view.stamp for region, view in zip(self._stamps, self._views, strict=False))

    def _fetch(self, deadline: Deadline) -> _Replay:
        senders, dtypes = self._client.senders, self._target.dtypes
        layouts = [(sender.channel, sender.layout) for sender in senders]
        if self._buffer:
            fetched = self._copied = self._copied or self._buffer.finish(deadline)
            place = tuple(contents[0].data_ptr() for contents in fetched if contents)
            self._forget_unless((layouts, place, dtypes))
        else:
            live = frozenset(region for view in self._views for region in view.live_regions)
            self._forget_unless((layouts, live, dtypes))
            mapped = [self._map(sender, view, live) for sender, view in zip(senders, self._views, strict=True)]
            self._stamps, fetched = [each.header for each in mapped], [each.contents for each in mapped]
            place = tuple(header.data_ptr() for header in self._stamps)
        if place not in self._replays:
            shards = [shard for shards in map(unpack, (each.buckets for each in senders), fetched) for shard in shards]
            buckets = (bucket for sender in senders for bucket in sender.buckets)
            sources, digests = by_name(shards), self._readback.digester(buckets, shards)
            self._replays[place] = _Replay(sources, digests, *self._target.copies_from(sources), dtypes)
        self._replay = self._undigested = self._replays[place]
        if not self._buffer:
            self._verify_mapped()
        return self._replay

    def _verify_mapped(self) -> None:
        self.note_digests()
        buckets = (bucket for sender in self._client.senders for bucket in sender.buckets)
        sent = [digest for view in self._views for digest in view.digests]
        if self._views[0].method != "mix" or not self._readback.adds_up_to(buckets, sent):
            for sender, view in zip(self._client.senders, self._views, strict=True):
                self._client.verify(sender, sender.buckets, view.digests, self._mapped[view.region].digests())

    def _forget_unless(self, valid_for: object) -> None:
        if self._valid_for != valid_for:
            self._valid_for, self._replays, self._mapped = valid_for, {}, {}

    def _map(self, sender: Sender, view: messages.SnapshotView, live: frozenset[bytes]) -> _Mapped:
        if view.region not in self._mapped:
            reader = self._client.reader
            assert isinstance(reader, MappingReader)
            spans = [(0, HEADER_BYTES), *((bucket.offset, bucket.nbytes) for bucket in sender.buckets)]
            header, *contents = reader.map(self._client.address.peer(sender.rank), view.region, spans, live)
            self._mapped[view.region] = _Mapped(header, contents, digester(contents, view.method))
        return self._mapped[view.region]
