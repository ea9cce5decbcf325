"""Tells receivers whom to fetch from, so that a publisher rank sends each bucket or patch once.

For each digest, receivers stand in a line in the order they asked. The first reads from the publisher and each of the
others from one who is ahead of it, so no wait can form a circle. A receiver passes on a bucket as soon as it has
verified it.

Most read from the one just ahead, which loads every link equally. Every eighth reads from one much further ahead, which
keeps a long line shallow. The digest picks that one, so no receiver passes on much more than 1.25 times what it takes.
"""

import threading
from collections import defaultdict
from collections.abc import Hashable

from pitstop.refit.net import messages

_CHAIN = 8  # one receiver in this many reads from far ahead


class RelayRouter:
    """Keeps a line of receivers for each digest, and gives each receiver a relay that is ahead of it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._lines: dict[int, list[messages.Endpoint]] = defaultdict(list)
        self._relays: dict[Hashable, messages.Endpoint] = {}
        # The digests in whose lines each relay stands, and for each whether others may still be sent to it.
        self._trusted: dict[messages.Endpoint, dict[int, bool]] = defaultdict(dict)

    def route(self, receiver: Hashable, request: messages.RouteRequest) -> messages.RouteReply:
        with self._lock:
            self._relays[receiver] = request.relay
            # One that has failed keeps its place, so that its own upstream relay stays ahead of it.
            for trusted in (self._trusted[failed] for failed in request.avoid if failed in self._trusted):
                trusted |= dict.fromkeys(trusted.keys() & request.digests, False)
            return messages.RouteReply([self._upstream(request.relay, digest) for digest in request.digests])

    def forget(self, receiver: Hashable) -> None:
        """Takes a receiver out of every line."""
        with self._lock:
            if relay := self._relays.pop(receiver, None):
                for digest in self._trusted.pop(relay, ()):
                    self._lines[digest].remove(relay)
                    if not self._lines[digest]:
                        del self._lines[digest]

    def _upstream(self, relay: messages.Endpoint, digest: int) -> messages.Endpoint | None:
        line = self._lines[digest]
        if digest not in self._trusted[relay]:
            self._trusted[relay][digest] = True
            line.append(relay)
        place = line.index(relay)
        while place:
            place = place - 1 if place % _CHAIN else place // 2 + digest % (place // 2)
            if self._trusted[line[place]][digest]:
                return line[place]
        return None
