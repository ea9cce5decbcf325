"""Transports move byte ranges from a publisher's memory to a receiver. They know nothing of tensors or engines."""

from collections.abc import Sequence, Set
from importlib.metadata import entry_points
from typing import ClassVar, NamedTuple, Protocol

import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.wire import Deadline


class Region(Protocol):
    """Memory that receivers can reach."""

    data: torch.Tensor  # bytes
    handle: bytes  # what a reader needs to find it; never the same for two regions

    def close(self) -> None: ...


class Read(NamedTuple):
    peer: str  # for error messages
    handle: bytes
    spans: Sequence[tuple[int, int]]  # offset and length


class Reader(Protocol):
    shared: bool  # whether `fetch` gives views of the region itself, so that the lease must last until the commit

    def fetch(self, reads: Sequence[Read], live: Set[bytes], deadline: Deadline) -> list[list[torch.Tensor]]:
        """The bytes of each span of each read, good until the next call. Regions not in `live` are gone."""

    def close(self) -> None: ...


class Transport(Protocol):
    needs_gpu: ClassVar[bool]
    crosses_hosts: ClassVar[bool]
    requires: ClassVar[dict[str, str]]  # module to import -> what to install

    def __init__(self, host: str) -> None:
        """`host` is this process's address on the way to its peers."""

    def allocate(self, nbytes: int, device: torch.device) -> Region:
        """`device` is where the weights are. A transport may keep the region in host memory instead."""

    def reader(self, device: torch.device) -> Reader:
        """`device` is where the weights are going."""


def find(name: str) -> type[Transport]:
    known = entry_points(group="pitstop.transports")
    if name not in known.names:
        raise RefitError(f"unknown transport {name!r}; choose from auto, {', '.join(sorted(known.names))}")
    return known[name].load()


def load(name: str, host: str) -> Transport:
    return find(name)(host)


def choose(name: str, *, on_gpu: bool, one_host: bool) -> str:
    """Resolves `auto`, and refuses a transport that cannot work."""
    # On one host a mapping beats NIXL, which copies, and which fell back to TCP between processes on one GPU.
    best = "nixl" if not one_host else "cuda_ipc" if on_gpu else "shm"
    if name == "auto":
        return best
    transport = find(name)
    if transport.needs_gpu and not on_gpu:
        raise RefitError(f"transport {name} needs the weights on a GPU; use {best}")
    if not (one_host or transport.crosses_hosts):
        raise RefitError(f"transport {name} cannot reach another host; use {best}")
    return name
