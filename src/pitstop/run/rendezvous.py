"""Where the commands of one torch process group meet."""

import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist

from pitstop.refit.hosts import is_loopback
from pitstop.run.addresses import route_to


@contextmanager
def rendezvous(hosts: Sequence[str]) -> Iterator[str]:
    """A new one, as an init method: a file if they are all on this machine, or else a store in this process."""
    if all(map(is_loopback, hosts)):
        with tempfile.TemporaryDirectory(prefix="pitstop-") as scratch:
            yield f"file://{scratch}/rendezvous"
        return
    listener = socket.create_server((route_to(hosts[0])[0], 0))  # left to itself, a store listens on every interface
    host, port = listener.getsockname()
    store = dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    yield f"tcp://{store.host}:{store.port}"
