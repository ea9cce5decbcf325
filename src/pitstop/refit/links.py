"""A receiver's connections to the ranks of one publisher, and the verified reads that go over them."""

from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pitstop.refit import wire
from pitstop.refit.boxes import Part
from pitstop.refit.buckets import Bucket
from pitstop.refit.digest import digests
from pitstop.refit.errors import RefitError, listing
from pitstop.refit.stamps import STAMP_SPAN
from pitstop.refit.transports import Read, Reader
from pitstop.refit.wire import Address, Channel, Deadline


@dataclass
class Link:
    rank: int
    parts: list[Part]
    channel: Channel | None = None
    session: dict[str, Any] = field(default_factory=dict)  # the transport's
    layout: int = 0
    buckets: list[Bucket] = field(default_factory=list)


class Want(NamedTuple):
    link: Link
    filled: wire.Filled
    buckets: Sequence[Bucket]


def describe(address: Address, deadline: Deadline) -> tuple[list[wire.Offer], str]:
    """What each rank offers, and this host's address on the way to rank 0."""
    offers, host = [], ""
    for rank in range(len(address.endpoints)):
        channel = address.dial(rank, deadline)
        try:
            offers.append(channel.call(wire.Describe(), wire.Offer, deadline))
            host = host or channel.local_host
        finally:
            channel.close()
    return offers, host


class Links:
    """After any failure the connections are dropped, which frees their leases, and are made again when next needed."""

    def __init__(self, address: Address, wanted: Sequence[list[Part]], reader: Reader, timeout_s: float) -> None:
        self._address, self.reader, self.timeout_s = address, reader, timeout_s
        self.each = [Link(rank, parts) for rank, parts in enumerate(wanted) if parts] or [Link(0, [])]

    def connect(self) -> None:
        deadline = Deadline(self.timeout_s)
        for link in self.each:
            self.channel(link, deadline)

    def channel(self, link: Link, deadline: Deadline) -> Channel:
        if link.channel is None:
            link.channel, link.layout = self._address.dial(link.rank, deadline), 0
            link.channel.call(wire.Subscribe(link.parts), wire.Done, deadline)
        return link.channel

    def lease(self, at_least: int, deadline: Deadline) -> list[wire.Grant]:
        """Leases one version from every rank. Ranks publish one by one, so those behind are asked again."""
        grants: dict[int, wire.Grant] = {}
        while behind := [link for link in self.each if link.rank not in grants or grants[link.rank].version < at_least]:
            for link in behind:
                # The publisher gives up just before we would, because it can say why.
                request = wire.Lease(at_least, 0.95 * deadline.left, self.timeout_s, link.layout)
                self.channel(link, deadline).send(request, deadline)
            for link in behind:
                grants[link.rank] = grant = self.channel(link, deadline).receive(wire.Grant, deadline)
                if grant.snapshot and grant.snapshot.buckets is not None:
                    link.layout, link.buckets = grant.snapshot.layout, grant.snapshot.buckets
                at_least = max(at_least, grant.version)
        return [grants[link.rank] for link in self.each]

    def read(self, wants: Sequence[Want], live: Set[bytes], deadline: Deadline) -> list[list[torch.Tensor]]:
        """For each want, its region's stamp and then each bucket's bytes, which have matched their digests."""
        fetched = self.reader.fetch([self._read_of(want, deadline) for want in wants], live, deadline)
        for (link, filled, buckets), (_, *contents) in zip(wants, fetched, strict=True):
            for bucket, got, sent in zip(buckets, digests(contents, filled.method), filled.digests, strict=True):
                if got != sent:
                    names = listing(piece.name for piece in bucket.pieces)
                    raise RefitError(f"wrong digest: {self._address.peer(link.rank)} sent damaged bytes among {names}")
        return fetched

    def renew(self, deadline: Deadline) -> None:
        for link in self.each:
            self.channel(link, deadline).call(wire.Renew(self.timeout_s), wire.Done, deadline)

    def release(self) -> None:
        for link in self.each:
            if link.channel:
                with suppress(RefitError):
                    link.channel.send(wire.Release(), Deadline(1))

    def disconnect(self) -> None:
        for link in self.each:
            if link.channel:
                link.channel.close()
            link.channel, link.session = None, {}

    def _read_of(self, want: Want, deadline: Deadline) -> Read:
        def ask(payload: bytes) -> None:
            self.channel(want.link, deadline).call(wire.Ask(payload), wire.Done, deadline)

        spans = [STAMP_SPAN, *((bucket.offset, bucket.nbytes) for bucket in want.buckets)]
        return Read(self._address.peer(want.link.rank), want.filled.region, spans, ask, want.link.session)
