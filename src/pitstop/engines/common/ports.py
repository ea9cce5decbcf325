"""Finds ports for an engine that derives several from one, and tells them to the other nodes of its replica."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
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
    for _ in range(_ATTEMPTS):
        with ExitStack() as stack:
            first = _bind(stack, host, 0)
            try:
                for port in range(first + 1, first + count):
                    _bind(stack, host, port)
            except (OSError, OverflowError):
                continue
            yield first
            return
    raise InputError(f"found no {count} free ports in a row on {host}, which engine.dp needs")


def _bind(stack: ExitStack, host: str, port: int) -> int:
    held = stack.enter_context(socket.socket())
    held.bind((host, port))
    held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # set before, it would allow a port that another holds
    return held.getsockname()[1]
