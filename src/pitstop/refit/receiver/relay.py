"""A receiver's service to other receivers: it says where the buckets and patches that it has verified lie.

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
from pitstop.refit.net.server import Service, listen
from pitstop.refit.receiver.recv_buffer import RecvBuffer

_LINGER_S = 5


class Relay:
    def __init__(self, host: str, token: str) -> None:
        self._changed = threading.Condition()
        self._places: dict[int, tuple[RecvBuffer, int] | None] = {}  # by digest; None for one that is on its way
        self._readers: set[Channel] = set()
        listener = listen(host)
        self.endpoint: messages.Endpoint = host, listener.getsockname()[1]
        self._service = Service(listener, token, self)

    def expect(self, digests: Iterable[int]) -> None:
        with self._changed:
            self._places = dict.fromkeys(digests) | self._places

    def offer(self, digest: int, landing: RecvBuffer, offset: int) -> None:
        with self._changed:
            self._places[digest] = landing, offset
            self._changed.notify_all()

    def withdraw(self) -> None:
        with self._changed:
            self._places = {}
            self._changed.notify_all()

    def stop(self) -> None:
        """Gives those who are reading a moment to finish."""
        with self._changed:
            self._changed.wait_for(lambda: not self._readers, _LINGER_S)
        self._service.close()

    def answer(self, channel: Channel, request: messages.Message) -> messages.Message | None:
        with self._changed:
            match request:
                case messages.Release():
                    self.forget(channel)
                    return None
                case messages.Locate(digests, wait_s):
                    self._readers.add(channel)
                    self._changed.wait_for(lambda: any(self._places.get(digest, True) for digest in digests), wait_s)
                    return messages.Located([self._place(digest) for digest in digests])
                case messages.Ask(handle, payload):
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


_KEPT = 16  # between versions; a transport's own connection, which is slow to make, lasts as long as ours


@dataclass
class _Parent:
    channel: Channel
    regions: list[bytes] = field(default_factory=list)  # the last two that were read: its copy and its patches


class RelayClient:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._known: OrderedDict[Endpoint, _Parent] = OrderedDict()  # the last to be used comes last
        self._in_use: set[Endpoint] = set()

    @property
    def regions(self) -> set[bytes]:
        return {region for parent in self._known.values() for region in parent.regions}

    def channel(self, relay: Endpoint, deadline: Deadline, region: bytes | None = None) -> Channel:
        if relay not in self._known:
            self._known[relay] = _Parent(self._address.dial_relay(relay, deadline))
        self._known.move_to_end(relay)
        self._in_use.add(relay)
        parent = self._known[relay]
        if region and region not in parent.regions:
            parent.regions = [*parent.regions[-1:], region]
        return parent.channel

    def release(self) -> None:
        """Tells them that they are free to close."""
        for relay in self._in_use & self._known.keys():
            with suppress(RefitError):
                self._known[relay].channel.send(messages.Release(), Deadline(1))
        self._in_use.clear()
        for relay in list(self._known)[:-_KEPT]:
            self.drop(relay)

    def drop(self, relay: Endpoint) -> None:
        if parent := self._known.pop(relay, None):
            parent.channel.close()

    def close(self) -> None:
        for relay in list(self._known):
            self.drop(relay)
