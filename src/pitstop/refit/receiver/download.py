"""Fetches buckets or patches into a landing, each from the publisher or from a relay, and verifies them."""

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
from pitstop.refit.receiver.connections import Link, PublisherClient, read_over
from pitstop.refit.receiver.recv_buffer import RecvBuffer
from pitstop.refit.receiver.relay import Relay, RelayClient
from pitstop.refit.transports import Span

log = logging.getLogger("pitstop.refit")
_ROUND_S = 0.02  # to aim for; what a round brings is verified during the next, and then passed on
_POLL_S = 0.05
_SILENCE_S = 5  # after which a relay counts as dead


@dataclass(eq=False)
class Item:
    link: Link
    handle: bytes
    span: Span
    digest: int
    method: Method
    bucket: Bucket  # that it is, or that it patches
    relay: Endpoint | None = None  # where it is to come from, if not from the publisher
    place: tuple[bytes, int] | None = None  # there, once the relay has it


@dataclass
class Traffic:
    rounds: list[tuple[int, float]] = field(default_factory=list)  # bytes, and seconds in the transport
    relayed: int = 0

    @property
    def bytes(self) -> int:
        return sum(nbytes for nbytes, _ in self.rounds)

    @property
    def rate(self) -> float:
        """Bytes a second. It leaves out the first round if it can, because that one may have had to connect."""
        rounds = self.rounds[1:] or self.rounds
        return sum(nbytes for nbytes, _ in rounds) / sum(seconds for _, seconds in rounds) if rounds else 0


class Download:
    """A relay that fails is routed around. Only the publisher's failures are raised."""

    def __init__(
        self, links: PublisherClient, parents: RelayClient, relay: Relay | None, landing: RecvBuffer, deadline: Deadline
    ) -> None:
        self._links, self._relay, self._landing, self._deadline = links, relay, landing, deadline
        self._missing: list[Item] = []
        self._checks: dict[Future[bool], Item] = {}
        self._parents = parents
        self._failed_reads = 0
        self.traffic = Traffic()

    def run(self, items: Sequence[Item], live: Set[bytes]) -> Traffic:
        self._missing = list(items)
        if self._relay:
            self._relay.expect(item.digest for item in items)
            self._route(items)
        try:
            patience = self._share_of_the_deadline()
            while self._missing or self._checks:
                self._locate()
                if ready := self._next_round():
                    self._read(ready, live)
                    patience = self._share_of_the_deadline()
                elif not patience.left:
                    self._go_direct("the relays have nothing to give")
                self._settle()
        finally:
            wait(self._checks)
            self._parents.release()
        return self.traffic

    def _share_of_the_deadline(self) -> Deadline:
        """For waiting on relays, which must leave time to fetch from elsewhere."""
        return Deadline(self._deadline.left / 3)

    def _route(self, items: Sequence[Item], avoid: Sequence[Endpoint] = ()) -> None:
        assert self._relay
        by_link: dict[Link, list[Item]] = defaultdict(list)
        for item in items:
            by_link[item.link].append(item)
        endpoint = self._relay.endpoint
        asks = {link: messages.Route(endpoint, [i.digest for i in its], list(avoid)) for link, its in by_link.items()}
        for its, routes in zip(by_link.values(), self._links.call(asks, messages.Routes, self._deadline), strict=True):
            for item, parent in zip(its, routes.parents, strict=True):
                item.relay, item.place = parent, None

    def _route_around(self, relay: Endpoint, why: object) -> None:
        log.warning("routing around the relay at %s:%d: %s", *relay, why)
        self._parents.drop(relay)
        self._route([item for item in self._missing if item.relay == relay], avoid=[relay])

    def _go_direct(self, why: object) -> None:
        log.warning("fetching the rest from the publisher: %s", why)
        for item in self._missing:
            item.relay = item.place = None

    def _locate(self) -> None:
        """Asks each relay that is not known to have anything. It waits only if there is nothing else to read."""
        stocked = {item.relay for item in self._missing if item.place or not item.relay}
        awaited: dict[Endpoint, list[Item]] = defaultdict(list)
        for item in self._missing:
            if item.relay and item.relay not in stocked:
                awaited[item.relay].append(item)
        for relay, items in awaited.items():
            request = messages.Locate([item.digest for item in items], 0 if stocked else _POLL_S / len(awaited))
            deadline = Deadline(min(_SILENCE_S, self._share_of_the_deadline().seconds))
            try:
                places = self._parents.channel(relay, deadline).call(request, messages.Located, deadline).places
            except RefitError as error:
                self._route_around(relay, error)
                continue
            for item, place in zip(items, places, strict=True):
                item.place = place

    def _next_round(self) -> dict[tuple[Endpoint | Link, bytes], list[Item]]:
        """By source, with one region of each."""
        ready: dict[tuple[Endpoint | Link, bytes], list[Item]] = defaultdict(list)
        taken: dict[Endpoint | Link, tuple[bytes, int]] = {}
        most = _ROUND_S * self.traffic.rate
        for item in self._missing:
            if item.place or not item.relay:
                source, handle = item.relay or item.link, item.place[0] if item.place else item.handle
                first, nbytes = taken.get(source, (handle, 0))
                if handle == first and (not nbytes or nbytes + item.span.nbytes <= most):
                    taken[source] = handle, nbytes + item.span.nbytes
                    ready[source, handle].append(item)
        return ready

    def _read(self, ready: dict[tuple[Endpoint | Link, bytes], list[Item]], live: Set[bytes]) -> None:
        relays = not all(isinstance(source, Link) for source, _ in ready)
        deadline = self._share_of_the_deadline() if relays else self._deadline
        reads = []
        for (source, handle), items in ready.items():
            if isinstance(source, Link):
                channel = self._links.channel(source, deadline)
            else:
                channel = self._parents.channel(source, deadline, handle)
            spans = [item.span._replace(source=item.place[1]) if item.place else item.span for item in items]
            reads.append(read_over(channel, handle, spans, deadline))
        began = time.perf_counter()
        try:
            self._links.reader.copy(reads, self._landing.region, live | self._parents.regions, deadline)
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
            self._checks[threads.start(self._verify, item, self._landing.region.data.device)] = item

    def _recover(self, error: RefitError) -> None:
        """Which relay failed is not known yet. It will be the one that no longer says where things are."""
        log.warning("%s", error)
        wait(self._checks)
        self._landing.move()
        self._links.forget_sessions()
        self._parents.close()
        for item in self._missing:
            item.place = None
        self._failed_reads += 1
        if self._failed_reads > 1:
            self._go_direct("reads from relays keep failing")

    def _verify(self, item: Item) -> bool:
        content = self._landing.region.data.narrow(0, item.span.target, item.span.nbytes)
        if (right := digest(content, item.method) == item.digest) and self._relay:
            self._relay.offer(item.digest, self._landing, item.span.target)
        return right

    def _settle(self) -> None:
        done = wait(self._checks, 0 if self._missing else None, FIRST_COMPLETED).done if self._checks else ()
        for check in done:
            item = self._checks.pop(check)
            if check.result():
                continue
            if not item.relay:
                raise self._links.damage(item.link, item.bucket)
            self._missing.append(item)
            self._route_around(item.relay, "wrong digest")
