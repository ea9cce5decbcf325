"""A receiver's connections to the ranks of one publisher."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.boxes import Part
from pitstop.refit.layout.buckets import Bucket
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Address, Channel, Deadline
from pitstop.refit.net.messages import M
from pitstop.refit.transports import Read, Reader, Span


@dataclass(eq=False)
class Link:
    rank: int
    parts: list[Part]
    channel: Channel | None = None
    layout: int = 0
    buckets: list[Bucket] = field(default_factory=list)


def read_over(channel: Channel, handle: bytes, spans: Sequence[Span], deadline: Deadline) -> Read:
    def ask(payload: bytes) -> None:
        channel.call(messages.Ask(handle, payload), messages.Done, deadline)

    return Read(channel.peer, handle, spans, ask, channel.session)


def describe(address: Address, deadline: Deadline) -> tuple[list[messages.Offer], str]:
    """What each rank offers, and this host's address on the way to rank 0."""
    offers, host = [], ""
    for rank in range(len(address.endpoints)):
        channel = address.dial(rank, deadline)
        try:
            offers.append(channel.call(messages.Describe(), messages.Offer, deadline))
            host = host or channel.local_host
        finally:
            channel.close()
    return offers, host


class PublisherClient:
    """After any failure the connections are dropped, which frees their leases, and are made again when next needed."""

    def __init__(self, address: Address, wanted: Sequence[list[Part]], reader: Reader, timeout_s: float) -> None:
        self.address, self.reader, self.timeout_s = address, reader, timeout_s
        self.each = [Link(rank, parts) for rank, parts in enumerate(wanted) if parts] or [Link(0, [])]

    def connect(self) -> None:
        deadline = Deadline(self.timeout_s)
        for link in self.each:
            self.channel(link, deadline)

    def channel(self, link: Link, deadline: Deadline) -> Channel:
        if link.channel is None:
            link.channel, link.layout = self.address.dial(link.rank, deadline), 0
            link.channel.call(messages.Subscribe(link.parts), messages.Done, deadline)
        return link.channel

    def lease(self, at_least: int, deadline: Deadline) -> list[messages.Grant]:
        """Leases one version from every rank. Ranks publish one by one, so those behind are asked again."""
        grants: dict[int, messages.Grant] = {}
        while behind := [link for link in self.each if link.rank not in grants or grants[link.rank].version < at_least]:
            # The publisher gives up just before we would, because it can say why.
            asks = {
                link: messages.Lease(at_least, 0.95 * deadline.left, self.timeout_s, link.layout) for link in behind
            }
            for link, grant in zip(behind, self.call(asks, messages.Grant, deadline), strict=True):
                grants[link.rank] = grant
                if grant.snapshot and grant.snapshot.buckets is not None:
                    link.layout, link.buckets = grant.snapshot.layout, grant.snapshot.buckets
                at_least = max(at_least, grant.version)
        return [grants[link.rank] for link in self.each]

    def call(self, requests: Mapping[Link, messages.Message], expected: type[M], deadline: Deadline) -> list[M]:
        """Asks all those ranks at once."""
        for link, request in requests.items():
            self.channel(link, deadline).send(request, deadline)
        return [self.channel(link, deadline).receive(expected, deadline) for link in requests]

    def verify(self, link: Link, buckets: Sequence[Bucket], sent: list[int], found: list[int]) -> None:
        for bucket, expected, got in zip(buckets, sent, found, strict=True):
            if got != expected:
                raise self.damage(link, bucket)

    def damage(self, link: Link, bucket: Bucket) -> RefitError:
        names = listing(piece.name for piece in bucket.pieces)
        return RefitError(f"wrong digest: {self.address.peer(link.rank)} sent damaged bytes among {names}")

    def renew(self, deadline: Deadline) -> None:
        self.call(dict.fromkeys(self.each, messages.Renew(self.timeout_s)), messages.Done, deadline)

    def forget_sessions(self) -> None:
        for link in self.each:
            if link.channel:
                link.channel.session.clear()

    def release(self) -> None:
        for link in self.each:
            if link.channel:
                with suppress(RefitError):
                    link.channel.send(messages.Release(), Deadline(1))

    def disconnect(self) -> None:
        for link in self.each:
            if link.channel:
                link.channel.close()
            link.channel = None
