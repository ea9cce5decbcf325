"""A receiver's connections to the relays that it reads from."""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field

from pitstop.refit import wire
from pitstop.refit.errors import RefitError
from pitstop.refit.wire import Address, Channel, Deadline, Endpoint

_KEPT = 16  # between versions; a transport's own connection, which is slow to make, lasts as long as ours


@dataclass
class _Parent:
    channel: Channel
    regions: list[bytes] = field(default_factory=list)  # the last two that were read: its copy and its patches


class Parents:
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
                self._known[relay].channel.send(wire.Release(), Deadline(1))
        self._in_use.clear()
        for relay in list(self._known)[:-_KEPT]:
            self.drop(relay)

    def drop(self, relay: Endpoint) -> None:
        if parent := self._known.pop(relay, None):
            parent.channel.close()

    def close(self) -> None:
        for relay in list(self._known):
            self.drop(relay)
