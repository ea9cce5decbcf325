"""Shares host memory between processes on one host.

A region is an anonymous file that receivers open through /proc. It has no name to leave behind when a process is
killed, and it does not count against the small /dev/shm of a container.
"""

import ctypes
import mmap
import os
import secrets
from pathlib import Path

import msgspec
import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.net.hosts import host_id, require_this_host
from pitstop.refit.transports import Region, Transport
from pitstop.refit.transports.mapping import MappingReader

_CLOSE_ON_EXEC = 1


class _ShmHandle(msgspec.Struct, array_like=True):
    """Gives a region's path under /proc, and a label that shows whether the descriptor has since been reused."""

    host: str
    path: str
    label: str


class _ShmRegion(Region):
    """Holds a mapping of an anonymous file."""

    def __init__(self, nbytes: int) -> None:
        label = f"pitstop-{secrets.token_hex(8)}"
        self._file = os.fdopen(_anonymous_file(label), "r+b")
        # Without this, running out of memory would be a SIGBUS in the middle of a copy.
        os.posix_fallocate(self._file.fileno(), 0, nbytes)
        self.data = _map(self._file.fileno())
        self.handle = msgspec.msgpack.encode(
            _ShmHandle(host_id(), f"/proc/{os.getpid()}/fd/{self._file.fileno()}", label)
        )

    def close(self) -> None:
        self._file.close()


def _anonymous_file(label: str) -> int:
    """Calls libc's `memfd_create`, because conda's Python is built without `os.memfd_create`."""
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def _map(descriptor: int) -> torch.Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0, mmap.MAP_SHARED | mmap.MAP_POPULATE), dtype=torch.uint8)


def _open(encoded: bytes) -> torch.Tensor:
    handle = msgspec.msgpack.decode(encoded, type=_ShmHandle)
    require_this_host(handle.host)
    with Path(handle.path).open("r+b") as file:
        if handle.label not in str(Path(f"/proc/self/fd/{file.fileno()}").readlink()):
            raise RefitError("it has been closed")
        return _map(file.fileno())


class Shm(Transport):
    """Keeps snapshots in shared memory, where receivers on the same host map them."""

    in_host_memory = True
    crosses_hosts = False
    relays = False

    def allocate(self, nbytes: int, device: torch.device) -> _ShmRegion:
        try:
            return _ShmRegion(nbytes)
        except OSError as error:
            raise RefitError(f"no room for a snapshot of {nbytes / 1e9:.2f} GB in shared memory: {error}") from error

    def reader(self, device: torch.device) -> MappingReader:
        return MappingReader(_open)
