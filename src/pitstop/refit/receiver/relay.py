"""Lets receivers read from each other: `Relay` serves what this one has verified, and `RelayClient` reaches the others.

Nothing is leased. A reader checks the publisher's digests, so bytes that were overwritten only cost it another try.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from pitstop.refit.errors import RefitError
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Address, Channel, Deadline
from pitstop.refit.net.messages import Endpoint
from pitstop.refit.net.server import MessageServer, listen
from pitstop.refit.receiver.recv_buffer import RecvBuffer

_LINGER_S = 5  # how long a relay that is stopping waits for its readers
_KEPT = 16  # connections kept between versions; a transport's own, which is slow to make, lasts as long as ours


class Relay:
    """Tells other receivers where the buckets and patches that this receiver has verified lie."""

    def __init__(self, host: str, token: str) -> None:
        self._changed = threading.Condition()
        self._places: dict[int, tuple[RecvBuffer, int] | None] = {}  # by digest; None for one that is on its way
        self._readers: set[Channel] = set()
        listener = listen(host)
        self.endpoint: messages.Endpoint = host, listener.getsockname()[1]
        self._server = MessageServer(listener, token, self)

    def expect(self, digests: Iterable[int]) -> None:
        """Notes that these digests are on their way, so that readers wait for them and are not refused."""
        with self._changed:
            self._places = dict.fromkeys(digests) | self._places

    def offer(self, digest: int, buffer: RecvBuffer, offset: int) -> None:
        """Makes a verified bucket or patch available to readers."""
        with self._changed:
            self._places[digest] = buffer, offset
            self._changed.notify_all()

    def withdraw(self) -> None:
        """Takes back everything that was expected or offered."""
        with self._changed:
            self._places = {}
            self._changed.notify_all()

    def stop(self) -> None:
        """Stops serving, after giving those who are reading a moment to finish."""
        with self._changed:
            self._changed.wait_for(lambda: not self._readers, _LINGER_S)
        self._server.close()

    def answer(self, channel: Channel, request: messages.ControlMessage) -> messages.ControlMessage | None:
        with self._changed:
            match request:
                case messages.DoneReading():
                    self.forget(channel)
                    return None
                case messages.Locate(digests, wait_s):
                    self._readers.add(channel)
                    self._changed.wait_for(lambda: any(self._places.get(digest, True) for digest in digests), wait_s)
                    return messages.Located([self._place(digest) for digest in digests])
                case messages.TransportRequest(handle, payload):
                    regions = {place[0].region for place in self._places.values() if place}
                    for region in (region for region in regions if region.handle == handle):
                        region.answer(payload, channel.session)
                        return messages.Done()
            raise RefitError("it has nothing of the kind")

    def forget(self, channel: Channel) -> None:
        with self._changed:
            self._readers.discard(channel)
            self._changed.notify_all()

    def close(self) -> None:
        self.withdraw()

    def _place(self, digest: int) -> tuple[bytes, int] | None:
        if digest not in self._places:
            raise RefitError("it is not fetching this version")
        return (place[0].region.handle, place[1]) if (place := self._places[digest]) else None


@dataclass
class _RelayConnection:
    """Holds the connection to one relay, and the handles of its regions that are still in use."""

    channel: Channel
    regions: list[bytes] = field(default_factory=list)  # the last two that were read: its buckets and its patches


class RelayClient:
    """Keeps a receiver's connections to the relays that it reads from."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._known: OrderedDict[Endpoint, _RelayConnection] = OrderedDict()  # the last to be used comes last
        self._in_use: set[Endpoint] = set()

    @property
    def regions(self) -> set[bytes]:
        return {region for connection in self._known.values() for region in connection.regions}

    def channel(self, relay: Endpoint, deadline: Deadline, region: bytes | None = None) -> Channel:
        if relay not in self._known:
            self._known[relay] = _RelayConnection(self._address.dial_relay(relay, deadline))
        self._known.move_to_end(relay)
        self._in_use.add(relay)
        connection = self._known[relay]
        if region and region not in connection.regions:
            connection.regions = [*connection.regions[-1:], region]
        return connection.channel

    def release(self) -> None:
        """Tells the relays in use that they may close, and drops all but the `_KEPT` most recent connections."""
        for relay in self._in_use & self._known.keys():
            with suppress(RefitError):
                self._known[relay].channel.send(messages.DoneReading(), Deadline(1))
        self._in_use.clear()
        for relay in list(self._known)[:-_KEPT]:
            self.drop(relay)

    def drop(self, relay: Endpoint) -> None:
        if connection := self._known.pop(relay, None):
            connection.channel.close()

    def close(self) -> None:
        for relay in list(self._known):
            self.drop(relay)
