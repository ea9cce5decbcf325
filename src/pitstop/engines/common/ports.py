"""Finds ports for an engine that derives several from one, and tells them to the other nodes of its replica."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import urlsplit

import torch.distributed as dist

from pitstop.errors import InputError
from pitstop.messages import EngineSpec
from pitstop.refit.net.hosts import LOOPBACK

_ATTEMPTS = 100
_KEY = "pitstop/ports"


@contextmanager
def first_nodes_ports(spec: EngineSpec, count: int) -> Iterator[tuple[str, int]]:
    """Gives the address of the replica's first node, and the first of `count` ports in a row that it holds there."""
    if spec.nodes == 1:
        with _reserved(LOOPBACK, count) as port:
            yield LOOPBACK, port
        return
    url = urlsplit(spec.rendezvous)
    store = dist.TCPStore(url.hostname or LOOPBACK, url.port or 0)
    if spec.node:
        host, _, number = store.get(_KEY).decode().rpartition(":")
        yield host, int(number)
        return
    with _reserved(spec.host, count) as port:
        store.set(_KEY, f"{spec.host}:{port}")
        yield spec.host, port


@contextmanager
def _reserved(host: str, count: int) -> Iterator[int]:
    """Binds the ports and never listens. The engine can bind them too, and the OS will give them to nobody else."""

    def bind(port: int) -> int:
        held = stack.enter_context(socket.socket())
        held.bind((host, port))
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # only now, so that another's port was refused
        return held.getsockname()[1]

    for _ in range(_ATTEMPTS):
        with ExitStack() as stack:
            first, ports = bind(0), None
            with suppress(OSError, OverflowError):
                ports = [bind(first + offset) for offset in range(1, count)]
            if ports is not None:
                yield first
                return
    raise InputError(f"found no {count} free ports in a row on {host}, which engine.dp needs")
