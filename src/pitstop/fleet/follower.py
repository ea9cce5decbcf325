"""Keeps one running server attached to a publisher that belongs to someone else's trainer, or to `pitstop push`."""

import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass

from pitstop.errors import WorkerError
from pitstop.fleet.replica import RefitStats, Replica
from pitstop.models.tensors import check_range
from pitstop.refit import RefitError

log = logging.getLogger("pitstop")


@dataclass(frozen=True, kw_only=True)
class ServerRefit(RefitStats):
    """Describes the refit of one server."""

    name: str  # its URL and its engine
    attach_s: float  # for which it was also paused, if it had to attach first


class Follower:
    """Attaches the server at a URL, and refits it.

    `find` returns whatever answers there now, and `check` raises if that is not a server of the publisher's model.
    """

    def __init__(
        self, url: str, address: str, find: Callable[[str], Awaitable[Replica]], check: Callable[[Replica], None]
    ) -> None:
        self.url = self.name = url
        self._address, self._find, self._check = address, find, check
        self._attached: Replica | None = None

    async def attach(self) -> tuple[Replica, float]:
        """Returns the server, and the seconds for which attaching paused it."""
        self._attached = None
        replica = await self._find(self.url)
        self.name = replica.name
        self._check(replica)
        began = time.perf_counter()
        await replica.attach(self._address)
        self._attached = replica
        return replica, time.perf_counter() - began

    async def refit(self, version: int, peaks: Mapping[str, float]) -> ServerRefit:
        """Refits it. If that fails it attaches again and tries once more, which mends a server that has restarted."""
        if self._attached:
            try:
                return await _refit(self._attached, 0.0, version, peaks)
            except (WorkerError, RefitError) as error:
                log.warning("attaching %s again, after: %s", self.name, error)
        return await _refit(*await self.attach(), version, peaks)


async def _refit(replica: Replica, attach_s: float, version: int, peaks: Mapping[str, float]) -> ServerRefit:
    check_range(peaks, replica.info.dtype)
    return ServerRefit(**vars(await replica.refit(version)), name=replica.name, attach_s=attach_s)
