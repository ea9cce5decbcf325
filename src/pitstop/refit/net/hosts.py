"""Tells whether two processes share a host, and opens a store that listens on only one of its addresses."""

import functools
import ipaddress
import socket
from pathlib import Path

import torch.distributed as dist

from pitstop.refit.errors import RefitError

LOOPBACK = "127.0.0.1"


@functools.cache
def host_id() -> str:
    """Returns an id shared by processes that can open each other's memory: same kernel, process ids and loopback."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return " ".join([boot, *(str(Path("/proc/self/ns", kind).readlink()) for kind in ("pid", "net"))])


def require_this_host(host: str) -> None:
    if host != host_id():
        raise RefitError("it is on another host or in another container; use the nixl transport")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def store_on(host: str) -> "dist.TCPStore":
    """Opens a store at which ranks meet, on a free port. Left to itself, a store listens on every interface."""
    listener = socket.create_server((host, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
