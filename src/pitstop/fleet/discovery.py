"""Finds out which engine answers at a URL, for callers that are given servers and no config."""

from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import entry_points

import aiohttp

from pitstop.backends import find_backend
from pitstop.errors import NoRouteError, WorkerError
from pitstop.fleet.replica import Replica
from pitstop.protocols import Recognisable
from pitstop.rpc import Client


def distinct(urls: str | Sequence[str]) -> list[str]:
    """Returns each server's URL once, in order, without a final slash."""
    return list(dict.fromkeys(url.rstrip("/") for url in ([urls] if isinstance(urls, str) else urls)))


async def replica_at(session: aiohttp.ClientSession, url: str, token: str, timeout_s: float) -> Replica:
    """Returns a handle on the server, which it leaves as it is. Raises WorkerError if no known engine answers."""
    client = Client(session, "the server", url, token)
    names = sorted(entry_points(group="pitstop.engines").names)
    engines = {name: find_backend("engine", name)(client, timeout_s) for name in names}
    for name, engine in sorted(engines.items(), key=lambda entry: not isinstance(entry[1], Recognisable)):
        with suppress(NoRouteError):
            if not isinstance(engine, Recognisable) or await engine.recognised():
                return Replica(f"{client.url} ({name})", client.url, engine, await engines[name].info(), timeout_s)
    raise WorkerError(f"{client.url} is none of the engines {', '.join(names)}; start it with `pitstop serve`")
