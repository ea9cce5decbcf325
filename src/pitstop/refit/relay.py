"""A receiver's service to other receivers: it says where the buckets and patches that it has verified lie.

Nothing is leased. A reader checks the publisher's digests, so bytes that were overwritten only cost it another try.
"""

import threading
from collections.abc import Iterable

from pitstop.refit import wire
from pitstop.refit.errors import RefitError
from pitstop.refit.landing import Landing
from pitstop.refit.service import Service, listen
from pitstop.refit.wire import Channel

_LINGER_S = 5


class Relay:
    def __init__(self, host: str, token: str) -> None:
        self._changed = threading.Condition()
        self._places: dict[int, tuple[Landing, int] | None] = {}  # by digest; None for one that is on its way
        self._readers: set[Channel] = set()
        listener = listen(host)
        self.endpoint: wire.Endpoint = host, listener.getsockname()[1]
        self._service = Service(listener, token, self)

    def expect(self, digests: Iterable[int]) -> None:
        with self._changed:
            self._places = dict.fromkeys(digests) | self._places

    def offer(self, digest: int, landing: Landing, offset: int) -> None:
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

    def answer(self, channel: Channel, request: wire.Message) -> wire.Message | None:
        with self._changed:
            match request:
                case wire.Release():
                    self.forget(channel)
                    return None
                case wire.Locate(digests, wait_s):
                    self._readers.add(channel)
                    self._changed.wait_for(lambda: any(self._places.get(digest, True) for digest in digests), wait_s)
                    return wire.Located([self._place(digest) for digest in digests])
                case wire.Ask(handle, payload):
                    regions = {place[0].region for place in self._places.values() if place}
                    for region in (region for region in regions if region.handle == handle):
                        region.answer(payload, channel.session)
                        return wire.Done()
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
