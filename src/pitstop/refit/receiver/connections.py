"""Connects a receiver to the ranks of one publisher."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.boxes import Part
from pitstop.refit.layout.buckets import Bucket
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Address, Channel, Deadline, M
from pitstop.refit.transports import Read, Reader, Span


@dataclass(eq=False)
class Sender:
    """Holds what a receiver knows of one publisher rank: the parts that it takes there, and their buckets."""

    rank: int
    parts: list[Part]
    channel: Channel | None = None
    layout: int = 0
    buckets: list[Bucket] = field(default_factory=list)


def read_over(channel: Channel, handle: bytes, spans: Sequence[Span], deadline: Deadline) -> Read:
    """Builds a `Read` whose requests to the region's owner travel on `channel`."""

    def ask(payload: bytes) -> None:
        channel.call(messages.TransportRequest(handle, payload), messages.Done, deadline)

    return Read(channel.peer, handle, spans, ask, channel.session)


def describe(address: Address, deadline: Deadline) -> tuple[list[messages.Offer], str]:
    """Returns what each rank offers, and this host's address on the way to rank 0."""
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
    """Makes a receiver's requests to the publisher ranks that send it something.

    After any failure the connections are dropped, which frees their leases, and are made again when next needed.
    """

    def __init__(self, address: Address, wanted: Sequence[list[Part]], reader: Reader, timeout_s: float) -> None:
        self.address, self.reader, self.timeout_s = address, reader, timeout_s
        self.senders = [Sender(rank, parts) for rank, parts in enumerate(wanted) if parts] or [Sender(0, [])]

    def connect(self) -> None:
        deadline = Deadline(self.timeout_s)
        for sender in self.senders:
            self.channel(sender, deadline)

    def channel(self, sender: Sender, deadline: Deadline) -> Channel:
        """Returns the connection to a sender, after connecting and subscribing if there is none."""
        if sender.channel is None:
            sender.channel, sender.layout = self.address.dial(sender.rank, deadline), 0
            sender.channel.call(messages.Subscribe(sender.parts), messages.Done, deadline)
        return sender.channel

    def lease(self, at_least: int, deadline: Deadline) -> list[messages.Grant]:
        """Leases one version from every rank. Ranks publish one by one, so those behind are asked again."""
        grants: dict[int, messages.Grant] = {}
        while behind := [
            sender for sender in self.senders if sender.rank not in grants or grants[sender.rank].version < at_least
        ]:
            # The publisher gives up just before we would, because it can say why.
            asks = {
                sender: messages.Lease(at_least, 0.95 * deadline.left, self.timeout_s, sender.layout)
                for sender in behind
            }
            for sender, grant in zip(behind, self.call(asks, messages.Grant, deadline), strict=True):
                grants[sender.rank] = grant
                if grant.snapshot and grant.snapshot.buckets is not None:
                    sender.layout, sender.buckets = grant.snapshot.layout, grant.snapshot.buckets
                at_least = max(at_least, grant.version)
        return [grants[sender.rank] for sender in self.senders]

    def call(
        self, requests: Mapping[Sender, messages.ControlMessage], expected: type[M], deadline: Deadline
    ) -> list[M]:
        """Sends each rank its request, and then collects the replies, so that the ranks work at the same time."""
        for sender, request in requests.items():
            self.channel(sender, deadline).send(request, deadline)
        return [self.channel(sender, deadline).receive(expected, deadline) for sender in requests]

    def verify(self, sender: Sender, buckets: Sequence[Bucket], sent: list[int], found: list[int]) -> None:
        for bucket, expected, got in zip(buckets, sent, found, strict=True):
            if got != expected:
                raise self.damage(sender, bucket)

    def damage(self, sender: Sender, bucket: Bucket) -> RefitError:
        names = listing(piece.name for piece in bucket.pieces)
        return RefitError(f"wrong digest: {self.address.peer(sender.rank)} sent damaged bytes among {names}")

    def renew(self, deadline: Deadline) -> None:
        self.call(dict.fromkeys(self.senders, messages.Renew(self.timeout_s)), messages.Done, deadline)

    def forget_sessions(self) -> None:
        """Clears the transport's state for each connection, which a failed read may have spoiled."""
        for sender in self.senders:
            if sender.channel:
                sender.channel.session.clear()

    def release(self) -> None:
        for sender in self.senders:
            if sender.channel:
                with suppress(RefitError):
                    sender.channel.send(messages.DoneReading(), Deadline(1))

    def disconnect(self) -> None:
        for sender in self.senders:
            if sender.channel:
                sender.channel.close()
            sender.channel = None
