"""The staged mode: a whole version is at hand, and verified, before anything is written."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch

from pitstop.refit import wire
from pitstop.refit.copies import Copies
from pitstop.refit.errors import RefitError
from pitstop.refit.links import Links, Want
from pitstop.refit.shards import Shard, by_name, unpack
from pitstop.refit.stamps import stamp_in
from pitstop.refit.target import Target
from pitstop.refit.wire import Deadline
from pitstop.refit.wiring import Wiring


@dataclass
class _Replay:
    """The copies out of one place where versions are staged. They are worked out while the engine still generates."""

    sources: Mapping[str, list[Shard]]
    wiring: Wiring
    copies: Copies


class Staging:
    mode = "staged"

    def __init__(self, links: Links, target: Target) -> None:
        self._links, self._target = links, target
        self._replays: dict[Hashable, _Replay] = {}
        self._valid_for: object = None
        self._views: Sequence[wire.SnapshotView] = ()
        self._replay: _Replay | None = None
        self._stamps: list[torch.Tensor] = []  # in the publisher's own memory, where that is what was staged
        self._renew_after = Deadline(0)

    @property
    def has_room(self) -> bool:
        """Whether staging needs no more memory than it has."""
        return self._links.reader.shared or bool(self._replays)

    @property
    def bytes(self) -> int:
        return sum(bucket.nbytes for link in self._links.each for bucket in link.buckets)

    def begin(self, views: Sequence[wire.SnapshotView], deadline: Deadline, defer: bool) -> None:
        """Fetches the leased version, or with `defer` leaves that to `check`."""
        self._views, self._replay, self._stamps = views, None, []
        self._renew_after = Deadline(self._links.timeout_s / 2)
        if not defer:
            self._fetch(deadline)

    def check(self) -> None:
        replay = self._replay or self._fetch(Deadline(self._links.timeout_s))
        if self._stamps and not self._renew_after.left:
            try:
                self._links.renew(Deadline(1))
            except RefitError:  # the stamps decide: a publisher that does not answer overwrites nothing
                self._links.disconnect()
        if not self._intact():
            raise RefitError("the lease ran out and the snapshot was overwritten; stage again")
        if replay.wiring is not self._target.wiring:
            replay.wiring, replay.copies = self._target.wiring, Copies(self._target.wiring.copies, replay.sources)

    def write(self) -> None:
        assert self._replay
        sources = self._replay.sources
        self._target.write(self._replay.copies.run, lambda whole: Copies([whole], sources).run())
        if not self._intact():
            raise RefitError("the lease ran out and the publisher overwrote the snapshot")

    def close(self) -> None:
        self._replays, self._replay, self._stamps = {}, None, []

    def _intact(self) -> bool:
        return all(stamp_in(span) == view.stamp for span, view in zip(self._stamps, self._views, strict=False))

    def _fetch(self, deadline: Deadline) -> _Replay:
        links = self._links.each
        live = frozenset(region for view in self._views for region in view.live_regions)
        if self._valid_for != (valid_for := (live, [(link.channel, link.layout) for link in links])):
            self._valid_for, self._replays = valid_for, {}
        wants = [Want(link, view, link.buckets) for link, view in zip(links, self._views, strict=True)]
        fetched = self._links.read(wants, live, deadline)
        if self._links.reader.shared:
            self._stamps = [stamp for stamp, *_ in fetched]
        else:
            self._links.release()

        place = tuple(span.data_ptr() for spans in fetched for span in spans)
        if place not in self._replays:
            if not self._links.reader.shared:  # the reader has a new buffer, so let go of the old one
                self._replays.clear()
            pairs = zip(links, fetched, strict=True)
            sources = by_name(shard for link, (_, *contents) in pairs for shard in unpack(link.buckets, contents))
            self._replays[place] = _Replay(sources, self._target.wiring, Copies(self._target.wiring.copies, sources))
        self._replay = self._replays[place]
        return self._replay
