"""Moves bytes with NIXL: receivers READ the publisher's memory through one of its plugins, by default UCX.

Each buffer has an agent of its own, which is destroyed before the buffer is freed, so no transfer outlives its memory.
"""

import functools
import os
import secrets
import time
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Any, ClassVar

import msgspec
import numpy as np
import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.net.hosts import is_loopback
from pitstop.refit.ops import driver, memory
from pitstop.refit.ops.allocator import has_expandable_segments
from pitstop.refit.transports import Deadline, Read, Reader, Region, Settings, Transport, environment_defaults

# Buffers with READs that timed out, kept until those end. Releasing a READ does not cancel it, and over TCP, UCX aborts
# a publisher that comes to a READ whose agent has gone.
_stranded: dict["_NixlRegion", list[int]] = {}


class _NixlHandle(msgspec.Struct, array_like=True):
    """Gives the metadata of a region's agent, and the region's address."""

    metadata: bytes
    address: int
    gpu: int | None


@functools.cache
def _bindings() -> Any:
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    try:
        # nixl's Python API would make the progress thread spin a core; its bindings can let it sleep.
        from nixl import _bindings
    except ImportError as error:
        raise RefitError(f"the nixl transport needs NIXL (pip install nixl): {error}") from error
    return _bindings


@functools.cache
def _check_plugin(name: str) -> None:
    """Raises unless NIXL has that plugin, and can load it here."""
    nixl = _bindings()
    agent = nixl.nixlAgent(f"pitstop-{secrets.token_hex(8)}", nixl.nixlAgentConfig())
    if name not in (known := agent.getAvailPlugins()):
        raise RefitError(f"NIXL has no plugin {name!r}; it has {', '.join(sorted(known))}")
    try:
        agent.getPluginParams(name)
    except Exception as error:
        raise RefitError(f"NIXL cannot load its plugin {name} ({error}); install the libraries that it needs") from None


def _descriptors(kind: Any, spans: Sequence[tuple[int, int]], base: int, gpu: int | None) -> Any:
    nixl = _bindings()
    rows = np.array([(base + offset, nbytes, gpu or 0) for offset, nbytes in spans], dtype=np.uint64)
    return kind(nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG, rows)


def _ucx_settings(host: str, on_gpu: bool) -> dict[str, str]:
    """Returns the settings that UCX gets unless the user has others.

    Left to itself, UCX reads from a GPU of the same host over TCP unless it sees NVLink. Within one host it also
    listens on every interface, and copies between processes in many short system calls. It warns of a setting for a
    transport that it was told not to use.
    """
    chooses = "UCX_TLS" not in os.environ
    settings = {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"} if on_gpu else {}
    if is_loopback(host):
        settings |= {"UCX_NET_DEVICES": "lo"} | ({"UCX_CMA_SEG_SIZE": "8m"} if chooses else {})
    return settings


def _registrable(nbytes: int, device: torch.device) -> torch.Tensor:
    """Allocates bytes that UCX can export. An expandable segment is many mappings, which have no one IPC handle."""
    if device.type != "cuda" or not has_expandable_segments(os.environ):
        return memory.zeros(nbytes, device)
    try:
        return driver.zeros(nbytes, torch.cuda.current_device() if device.index is None else device.index)
    except RefitError as error:
        raise RefitError(f"no room for a buffer of {nbytes / 1e9:.2f} GB on {device}: {error}") from error


class _NixlRegion(Region):
    """Holds memory that is registered with a NIXL agent of its own."""

    def __init__(self, nbytes: int, device: torch.device, settings: Settings) -> None:
        nixl = _bindings()
        self.agent: Any = None
        self.remotes: dict[bytes, bytes] = {}  # the regions that it has read, and the names of their agents
        self.data = _registrable(nbytes, device)
        self.gpu = self.data.device.index if self.data.is_cuda else None
        if self.data.is_cuda:
            torch.cuda.current_stream(device).synchronize()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 100_000
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        try:
            with environment_defaults(**_ucx_settings(settings.host, self.data.is_cuda)):
                self.agent = nixl.nixlAgent(f"pitstop-{secrets.token_hex(8)}", config)
                self.agent.createBackend(settings.nixl_plugin, {})
            self.agent.registerMem(_descriptors(nixl.nixlRegDList, [(0, nbytes)], self.data.data_ptr(), self.gpu))
            metadata = self.agent.getLocalMD()
        except Exception as error:
            what = f"{nbytes / 1e9:.2f} GB on {device}"
            raise RefitError(f"NIXL could not offer {what} through {settings.nixl_plugin}: {error}") from error
        self.handle = msgspec.msgpack.encode(_NixlHandle(metadata, self.data.data_ptr(), self.gpu))

    def close(self) -> None:
        if self not in _stranded:
            self.agent = None

    def __del__(self) -> None:
        self.agent = None


class _NixlReader(Reader):
    """Posts one-sided READs from the agent of the region that is written, and polls them until the deadline."""

    def copy(self, reads: Sequence[Read], into: Region, live: Set[bytes], deadline: Deadline) -> None:
        assert isinstance(into, _NixlRegion)
        for gone in into.remotes.keys() - live:
            with suppress(Exception):  # NIXL drops a remote by itself when it disconnects
                into.agent.invalidateRemoteMD(into.remotes.pop(gone))
        self._read(reads, into, deadline)

    def _read(self, reads: Sequence[Read], buffer: _NixlRegion, deadline: Deadline) -> None:
        nixl = _bindings()
        requests: list[tuple[str, int]] = []
        peer = ""
        try:
            for read in reads:
                peer, handle = read.peer, msgspec.msgpack.decode(read.handle, type=_NixlHandle)
                if read.handle not in buffer.remotes:
                    buffer.remotes[read.handle] = buffer.agent.loadRemoteMD(handle.metadata)
                targets, sources = (
                    [(s.target, s.nbytes) for s in read.spans],
                    [(s.source, s.nbytes) for s in read.spans],
                )
                here = _descriptors(nixl.nixlXferDList, targets, buffer.data.data_ptr(), buffer.gpu)
                there = _descriptors(nixl.nixlXferDList, sources, handle.address, handle.gpu)
                request = buffer.agent.createXferReq(nixl.NIXL_READ, here, there, buffer.remotes[read.handle])
                requests.append((peer, request))
                buffer.agent.postXferReq(request)
            for peer, request in requests:  # noqa: B007 - the error below names the peer
                while (status := buffer.agent.getXferStatus(request)) == nixl.NIXL_IN_PROG:
                    if not deadline.left:
                        raise TimeoutError(f"it did not finish within {deadline.seconds:g} s")
                    time.sleep(1e-4)
                if status != nixl.NIXL_SUCCESS:
                    raise OSError(status)
        except Exception as error:
            raise RefitError(f"the NIXL read from {peer} failed: {error}") from None
        finally:
            _stranded[buffer] = [request for _, request in requests]
            _release_finished()


def _release_finished() -> None:
    nixl = _bindings()
    for buffer in list(_stranded):
        pending = []
        for request in _stranded.pop(buffer, []):
            with suppress(Exception):  # a READ that failed has ended too
                if buffer.agent.getXferStatus(request) == nixl.NIXL_IN_PROG:
                    pending.append(request)
                    continue
            with suppress(Exception):
                buffer.agent.releaseXferReq(request)
        if pending:
            _stranded[buffer] = pending


class Nixl(Transport):
    """Moves bytes by one-sided reads, within a host or between hosts."""

    requires: ClassVar[Mapping[str, str]] = {"nixl": "nixl"}

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        _check_plugin(settings.nixl_plugin)

    def allocate(self, nbytes: int, device: torch.device) -> Region:
        return _NixlRegion(nbytes, device, self.settings)

    def reader(self, device: torch.device) -> Reader:
        return _NixlReader()
