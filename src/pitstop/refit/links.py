"""A receiver's connections to the ranks of one publisher."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pitstop.refit import wire
from pitstop.refit.boxes import Part
from pitstop.refit.buckets import Bucket
from pitstop.refit.errors import RefitError
from pitstop.refit.shards import dtype_named
from pitstop.refit.wire import Address, Channel, Deadline
from pitstop.refit.wiring import Catalog


@dataclass
class Link:
    rank: int
    parts: list[Part]
    channel: Channel | None = None
    layout: int = 0
    buckets: list[Bucket] = field(default_factory=list)


class Links:
    """After any failure the connections are dropped, which frees their leases, and are made again when next needed."""

    def __init__(self, address: Address, timeout_s: float) -> None:
        self._address, self._timeout_s = address, timeout_s
        self.each: list[Link] = []

    def describe(self) -> tuple[list[wire.Offer], str]:
        """What each rank offers, and this host's address on the way to rank 0."""
        deadline, offers, host = Deadline(self._timeout_s), [], ""
        for rank in range(len(self._address.endpoints)):
            channel = self._address.dial(rank, deadline)
            try:
                offers.append(channel.call(wire.Describe(), wire.Offer, deadline))
                host = host or channel.local_host
            finally:
                channel.close()
        return offers, host

    def subscribe(self, wanted: Sequence[list[Part]]) -> None:
        self.close()
        self.each = [Link(rank, parts) for rank, parts in enumerate(wanted) if parts] or [Link(0, [])]
        deadline = Deadline(self._timeout_s)
        for link in self.each:
            self._channel(link, deadline)

    def lease(self, at_least: int, deadline: Deadline) -> list[wire.Grant]:
        """Leases one version from every rank. Ranks publish one by one, so those behind are asked again."""
        grants: dict[int, wire.Grant] = {}
        while behind := [link for link in self.each if link.rank not in grants or grants[link.rank].version < at_least]:
            for link in behind:
                # The publisher gives up just before we would, because it can say why.
                request = wire.Lease(at_least, 0.95 * deadline.left, self._timeout_s, link.layout)
                self._channel(link, deadline).send(request, deadline)
            for link in behind:
                grants[link.rank] = grant = self._channel(link, deadline).receive(wire.Grant, deadline)
                if grant.buckets is not None:
                    link.layout, link.buckets = grant.layout, grant.buckets
                at_least = max(at_least, grant.version)
        return [grants[link.rank] for link in self.each]

    def renew(self) -> None:
        """Best effort: a publisher that does not answer is not overwriting anything either, and stamps prove it."""
        deadline = Deadline(min(1, self._timeout_s))
        try:
            for link in self.each:
                if link.channel:
                    link.channel.call(wire.Renew(self._timeout_s), wire.Done, deadline)
        except RefitError:
            self.close()

    def release(self) -> None:
        for link in self.each:
            if link.channel:
                with suppress(RefitError):
                    link.channel.send(wire.Release(), Deadline(1))

    def peer(self, link: Link) -> str:
        return self._address.peer(link.rank)

    def close(self) -> None:
        for link in self.each:
            if link.channel:
                link.channel.close()
            link.channel = None

    def _channel(self, link: Link, deadline: Deadline) -> Channel:
        if link.channel is None:
            link.channel, link.layout = self._address.dial(link.rank, deadline), 0
            link.channel.call(wire.Subscribe(link.parts), wire.Done, deadline)
        return link.channel


def catalog_of(offers: Sequence[wire.Offer]) -> Catalog:
    tensors: dict[str, tuple[tuple[int, ...], str]] = {}
    for offer in offers:
        for entry in offer.held:
            if (known := tensors.setdefault(entry.name, (entry.shape, entry.dtype))) != (entry.shape, entry.dtype):
                raise RefitError(f"the publisher's ranks disagree on {entry.name}: {known}, {entry.shape, entry.dtype}")
    return Catalog(
        shapes={name: shape for name, (shape, _) in tensors.items()},
        dtypes={name: dtype_named(dtype) for name, (_, dtype) in tensors.items()},
        aliases={alias: name for offer in offers for alias, name in offer.aliases.items()},
    )
