"""Fetches buckets or patches into a receive buffer, each from the publisher or from a relay, and verifies them."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence, Set
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field

from pitstop.refit.errors import RefitError
from pitstop.refit.layout.buckets import Bucket
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Deadline
from pitstop.refit.net.messages import Endpoint
from pitstop.refit.ops import threads
from pitstop.refit.ops.digest import Method, digest
from pitstop.refit.receiver.connections import PublisherClient, Sender, read_over
from pitstop.refit.receiver.recv_buffer import RecvBuffer
from pitstop.refit.receiver.relay import Relay, RelayClient
from pitstop.refit.transports import Span

log = logging.getLogger("pitstop.refit")
_ROUND_S = 0.02  # the aim for a round of reads; what one brings is verified during the next, and then passed on
_POLL_S = 0.05
_SILENCE_S = 5  # a relay that does not answer for this long counts as dead


@dataclass(eq=False)
class DownloadItem:
    """Describes one bucket or patch to fetch: where it lies, where it goes, and the digest that it must have."""

    sender: Sender
    handle: bytes
    span: Span
    digest: int
    method: Method
    bucket: Bucket  # the bucket that this item is, or that it patches
    relay: Endpoint | None = None  # where it is to come from, if not from the publisher
    place: tuple[bytes, int] | None = None  # its region and offset at the relay, once the relay has it


@dataclass
class Traffic:
    """Counts the bytes and the time of a download's rounds of reads."""

    rounds: list[tuple[int, float]] = field(default_factory=list)  # bytes, and seconds in the transport
    relayed: int = 0

    @property
    def bytes(self) -> int:
        return sum(nbytes for nbytes, _ in self.rounds)

    @property
    def rate(self) -> float:
        """Returns bytes a second. It leaves out the first round if it can, because that may have had to connect."""
        rounds = self.rounds[1:] or self.rounds
        return sum(nbytes for nbytes, _ in rounds) / sum(seconds for _, seconds in rounds) if rounds else 0


class Download:
    """Fetches items in rounds. It routes around a relay that fails, and raises only the publisher's failures."""

    def __init__(
        self,
        client: PublisherClient,
        relay_client: RelayClient,
        relay: Relay | None,
        buffer: RecvBuffer,
        deadline: Deadline,
    ) -> None:
        self._client, self._relay, self._buffer, self._deadline = client, relay, buffer, deadline
        self._missing: list[DownloadItem] = []
        self._checks: dict[Future[bool], DownloadItem] = {}
        self._relay_client = relay_client
        self._failed_reads = 0
        self.traffic = Traffic()

    def run(self, items: Sequence[DownloadItem], live: Set[bytes]) -> Traffic:
        self._missing = list(items)
        if self._relay:
            self._relay.expect(item.digest for item in items)
            self._route(items)
        try:
            relay_deadline = self._relay_deadline()
            while self._missing or self._checks:
                self._locate()
                if ready := self._next_round():
                    self._read(ready, live)
                    relay_deadline = self._relay_deadline()
                elif not relay_deadline.left:
                    self._go_direct("the relays have nothing to give")
                self._collect_checks()
        finally:
            wait(self._checks)
            self._relay_client.release()
        return self.traffic

    def _relay_deadline(self) -> Deadline:
        """Limits a wait on relays to a third of the time that is left, which leaves time to fetch from elsewhere."""
        return Deadline(self._deadline.left / 3)

    def _route(self, items: Sequence[DownloadItem], avoid: Sequence[Endpoint] = ()) -> None:
        assert self._relay
        by_sender: dict[Sender, list[DownloadItem]] = defaultdict(list)
        for item in items:
            by_sender[item.sender].append(item)
        endpoint = self._relay.endpoint
        requests = {
            sender: messages.RouteRequest(endpoint, [item.digest for item in group], list(avoid))
            for sender, group in by_sender.items()
        }
        replies = self._client.call(requests, messages.RouteReply, self._deadline)
        for group, reply in zip(by_sender.values(), replies, strict=True):
            for item, upstream in zip(group, reply.upstream, strict=True):
                item.relay, item.place = upstream, None

    def _route_around(self, relay: Endpoint, why: object) -> None:
        log.warning("routing around the relay at %s:%d: %s", *relay, why)
        self._relay_client.drop(relay)
        self._route([item for item in self._missing if item.relay == relay], avoid=[relay])

    def _go_direct(self, why: object) -> None:
        log.warning("fetching the rest from the publisher: %s", why)
        for item in self._missing:
            item.relay = item.place = None

    def _locate(self) -> None:
        """Asks each relay that is not known to have anything. It waits only if there is nothing else to read."""
        stocked = {item.relay for item in self._missing if item.place or not item.relay}
        awaited: dict[Endpoint, list[DownloadItem]] = defaultdict(list)
        for item in self._missing:
            if item.relay and item.relay not in stocked:
                awaited[item.relay].append(item)
        for relay, items in awaited.items():
            request = messages.Locate([item.digest for item in items], 0 if stocked else _POLL_S / len(awaited))
            deadline = Deadline(min(_SILENCE_S, self._relay_deadline().seconds))
            try:
                places = self._relay_client.channel(relay, deadline).call(request, messages.Located, deadline).places
            except RefitError as error:
                self._route_around(relay, error)
                continue
            for item, place in zip(items, places, strict=True):
                item.place = place

    def _next_round(self) -> dict[tuple[Endpoint | Sender, bytes], list[DownloadItem]]:
        """Picks the items to read next, grouped by source and region. It takes one region from each source."""
        ready: dict[tuple[Endpoint | Sender, bytes], list[DownloadItem]] = defaultdict(list)
        taken: dict[Endpoint | Sender, tuple[bytes, int]] = {}
        most = _ROUND_S * self.traffic.rate
        for item in self._missing:
            if item.place or not item.relay:
                source, handle = item.relay or item.sender, item.place[0] if item.place else item.handle
                first, nbytes = taken.get(source, (handle, 0))
                if handle == first and (not nbytes or nbytes + item.span.nbytes <= most):
                    taken[source] = handle, nbytes + item.span.nbytes
                    ready[source, handle].append(item)
        return ready

    def _read(self, ready: dict[tuple[Endpoint | Sender, bytes], list[DownloadItem]], live: Set[bytes]) -> None:
        relays = not all(isinstance(source, Sender) for source, _ in ready)
        deadline = self._relay_deadline() if relays else self._deadline
        reads = []
        for (source, handle), items in ready.items():
            if isinstance(source, Sender):
                channel = self._client.channel(source, deadline)
            else:
                channel = self._relay_client.channel(source, deadline, handle)
            spans = [item.span._replace(source=item.place[1]) if item.place else item.span for item in items]
            reads.append(read_over(channel, handle, spans, deadline))
        began = time.perf_counter()
        try:
            self._client.reader.copy(reads, self._buffer.region, live | self._relay_client.regions, deadline)
        except RefitError as error:
            if not relays:
                raise
            self._recover(error)
            return
        seconds = time.perf_counter() - began
        arrived = {item for items in ready.values() for item in items}
        self._missing = [item for item in self._missing if item not in arrived]
        self.traffic.rounds.append((sum(item.span.nbytes for item in arrived), seconds))
        for item in (item for items in ready.values() for item in items):
            self.traffic.relayed += item.span.nbytes if item.relay else 0
            self._checks[threads.start(self._verify, item, self._buffer.destination)] = item

    def _recover(self, error: RefitError) -> None:
        """Starts afresh after a failed read. The relay at fault will show itself by not answering `Locate`."""
        log.warning("%s", error)
        wait(self._checks)
        self._buffer.move()
        self._client.forget_sessions()
        self._relay_client.close()
        for item in self._missing:
            item.place = None
        self._failed_reads += 1
        if self._failed_reads > 1:
            self._go_direct("reads from relays keep failing")

    def _verify(self, item: DownloadItem) -> bool:
        content = self._buffer.region.data.narrow(0, item.span.target, item.span.nbytes)
        if (right := digest(content, item.method) == item.digest) and self._relay:
            self._relay.offer(item.digest, self._buffer, item.span.target)
        return right

    def _collect_checks(self) -> None:
        done = wait(self._checks, 0 if self._missing else None, FIRST_COMPLETED).done if self._checks else ()
        for check in done:
            item = self._checks.pop(check)
            if check.result():
                continue
            if not item.relay:
                raise self._client.damage(item.sender, item.bucket)
            self._missing.append(item)
            self._route_around(item.relay, "wrong digest")
