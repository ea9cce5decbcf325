"""Transports move byte ranges from a publisher's memory to a receiver. They know nothing of models or engines.

To add one, subclass `Transport`, `Region` and `Reader`. docs/refit.md#transports has an example.
"""

import functools
import os
import pkgutil
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any, ClassVar, NamedTuple

import torch

from pitstop.refit.archive import Manifest
from pitstop.refit.errors import RefitError
from pitstop.refit.net.channel import Deadline

__all__ = ["Deadline", "Read", "Reader", "Region", "Settings", "Span", "Transport"]
_environment_lock = threading.Lock()


@dataclass(frozen=True)
class Settings:
    """Holds what a transport is told when it is created."""

    host: str  # this process's address on the way to its peers
    folder: str | None = None  # for a transport that stores versions: where, and how many
    keep: int = 2
    nixl_plugin: str = "UCX"


class Region(ABC):
    """Holds memory that receivers can reach, and that a reader can copy into."""

    data: torch.Tensor  # bytes
    handle: bytes  # what a reader needs to find them; never the same for two regions

    def seal(self, manifest: Callable[[], Manifest]) -> None:  # noqa: B027
        """Is called when a whole version has been written. A transport that stores versions may set a new `handle`."""

    def flush(self, nbytes: int) -> None:  # noqa: B027
        """Is called when the first `nbytes` hold deltas, which need not be stored. It too may set a new `handle`."""

    def answer(self, payload: bytes, session: dict[str, Any]) -> None:
        """Does the owner's half of `Read.ask`, for a transport in which both sides take part. It must not block."""
        raise RefitError("this transport takes no requests")

    def close(self) -> None:  # noqa: B027
        """Is called once no receiver will be sent this handle again. Views of `data` must stay valid."""


class Span(NamedTuple):
    """Describes one range of bytes to copy."""

    source: int  # the offset in the region that is read
    target: int  # the offset in the region that is written
    nbytes: int


@dataclass(frozen=True)
class Read:
    """Describes the spans to copy from one region of one peer."""

    peer: str  # for error messages
    handle: bytes
    spans: Sequence[Span]
    ask: Callable[[bytes], None]  # calls `answer` on the region
    session: dict[str, Any]  # lasts as long as the connection to this peer; `answer` has one of its own


class Reader(ABC):
    """Copies bytes from other processes' regions into one of the receiver's own."""

    exclusive: bool = False  # a copy into GPU memory must not run while the engine computes

    @abstractmethod
    def copy(self, reads: Sequence[Read], into: Region, live: Set[bytes], deadline: Deadline) -> None:
        """Copies every span into a region that this side's transport allocated. Regions not in `live` are gone.

        Raises RefitError, naming the peer, by the deadline at the latest. `into` is then not used again.
        """

    def close(self) -> None:  # noqa: B027
        """Gives up connections and mappings."""


class Transport(ABC):
    """Allocates regions and makes readers. Its class attributes say what it needs and what it can do."""

    needs_gpu: ClassVar[bool] = False
    needs_own_gpus: ClassVar[bool] = False  # a sender and a receiver cannot be on one GPU
    uses_nccl: ClassVar[bool] = False  # between GPUs, so both sides need the same version of it
    in_host_memory: ClassVar[bool] = False  # regions are in host memory wherever the weights are
    crosses_hosts: ClassVar[bool] = True
    stores: ClassVar[bool] = False  # versions are in `Settings.folder`, which both sides must see
    streams: ClassVar[bool] = True  # a region can be filled and read without being sealed
    relays: ClassVar[bool] = True  # a receiver's region can be read by another, and that spares the publisher
    requires: ClassVar[Mapping[str, str]] = {}  # module to import -> what to install

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @abstractmethod
    def allocate(self, nbytes: int, device: torch.device) -> Region:
        """Allocates a region on either side. `device` is where the bytes are wanted, if the transport can choose."""

    @abstractmethod
    def reader(self, device: torch.device) -> Reader:
        """Makes a receiver's reader. `device` is where the weights are going."""

    def close(self) -> None:  # noqa: B027
        """Frees what the transport holds. It is called after its regions are closed."""


def reads_into_host(transport: type[Transport]) -> bool:
    """Says whether a receiver can stage in host memory what the publisher has on a GPU."""
    return not (transport.needs_gpu or transport.uses_nccl)


@functools.cache  # it reads every installed package
def find(name: str) -> type[Transport]:
    """Returns the transport that is registered under `name`, or that `module:Class` names."""
    known = entry_points(group="pitstop.transports")
    if name not in known.names and ":" not in name:
        names = ", ".join(sorted(known.names))
        raise RefitError(f"unknown transport {name!r}; choose from auto, {names}, or give module:Class")
    try:
        found = known[name].load() if name in known.names else pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise RefitError(f"cannot load the transport {name}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, Transport)):
        raise RefitError(f"{name} is not a subclass of pitstop.refit.transports.Transport")
    return found


def choose(name: str, *, on_gpu: bool, one_host: bool, mode: str = "staged") -> str:
    """Resolves `auto`, and refuses a transport that cannot work."""
    # On one host a mapping beats NIXL, which copies.
    best = "nixl" if not one_host else "cuda_ipc" if on_gpu else "shm"
    if name == "auto":
        return best
    transport = find(name)
    if transport.needs_gpu and not on_gpu:
        raise RefitError(f"transport {name} needs the weights on a GPU; use {best}")
    if not (one_host or transport.crosses_hosts):
        raise RefitError(f"transport {name} cannot reach another host; use {best}")
    if mode == "streamed" and not transport.streams:
        raise RefitError(f"transport {name} moves whole versions and cannot stream; use {best}, or the staged mode")
    return name


@contextmanager
def environment_defaults(**variables: str) -> Iterator[None]:
    """Sets environment variables that the user has not, for a library that reads its settings only from there.

    It removes them after the block, so that no other library sees them.
    """
    with _environment_lock:
        added = {name: value for name, value in variables.items() if name not in os.environ}
        os.environ.update(added)
        try:
            yield
        finally:
            for name in added:
                del os.environ[name]
