"""Finds the address at which other machines reach this one, and opens the rendezvous at which ranks meet."""

import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlsplit

from pitstop.errors import InputError
from pitstop.refit.net.hosts import LOOPBACK, is_loopback, store_on


def route_to(host: str) -> tuple[str, str]:
    """Returns the local and the remote address of the route to `host`. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))
        return probe.getsockname()[0], probe.getpeername()[0]


def host_for(urls: list[str], key: str = "engine.urls") -> str:
    """Returns the address at which the servers at `urls` reach this machine: loopback, unless one is elsewhere."""
    host = LOOPBACK
    for url in urls:
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError("write it as http://host:port")
            if not is_loopback(parts.hostname):
                ours, theirs = route_to(parts.hostname)
                host = ours if ours != theirs else host
        except (ValueError, OSError) as error:
            raise InputError(f"{key} has {url!r}: {error}") from None
    return host


@contextmanager
def rendezvous(hosts: Sequence[str]) -> Iterator[str]:
    """Gives a new init method for ranks on `hosts`: a file if all are on this machine, or else a store here."""
    if all(map(is_loopback, hosts)):
        with tempfile.TemporaryDirectory(prefix="pitstop-") as scratch:
            yield f"file://{scratch}/rendezvous"
        return
    store = store_on(route_to(hosts[0])[0])
    yield f"tcp://{store.host}:{store.port}"
