"""NIXL: receivers READ from the publisher's memory, over whatever UCX finds between them (RDMA, TCP, shared memory).

Each buffer has an agent of its own, which is destroyed before the buffer is freed, so no transfer outlives its memory.
"""

import os
import secrets
import time
from collections.abc import Mapping, Sequence, Set
from contextlib import nullcontext, suppress
from typing import Any, ClassVar

import msgspec
import numpy as np
import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.hosts import is_loopback
from pitstop.refit.transports import Deadline, Read, Reader, Region, Settings, Transport
from pitstop.refit.transports.environment import defaults
from pitstop.refit.transports.landing import landing_spans

# Buffers with READs that timed out, kept until those end. Releasing a READ does not cancel it, and over TCP, UCX aborts
# a publisher that comes to a READ whose agent has gone.
_stranded: dict["_Region", list[int]] = {}


class _Handle(msgspec.Struct, array_like=True):
    metadata: bytes
    address: int
    gpu: int | None


def _bindings() -> Any:
    os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")
    try:
        # nixl's Python API would make the progress thread spin a core; its bindings can let it sleep.
        from nixl import _bindings
    except ImportError as error:
        raise RefitError(f"the nixl transport needs NIXL (pip install nixl): {error}") from error
    return _bindings


def _descriptors(kind: Any, spans: Sequence[tuple[int, int]], base: int, gpu: int | None) -> Any:
    nixl = _bindings()
    rows = np.array([(base + offset, nbytes, gpu or 0) for offset, nbytes in spans], dtype=np.uint64)
    return kind(nixl.DRAM_SEG if gpu is None else nixl.VRAM_SEG, rows)


class _Region(Region):
    def __init__(self, nbytes: int, device: torch.device, host: str) -> None:
        nixl = _bindings()
        self.agent: Any = None
        self.data = torch.zeros(nbytes, dtype=torch.uint8, device=device)
        self.gpu = self.data.device.index if self.data.is_cuda else None
        if self.data.is_cuda:
            torch.cuda.current_stream(device).synchronize()
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, 100_000
        config.syncMode = nixl.NIXL_THREAD_SYNC_STRICT
        try:
            # UCX listens on every interface unless its environment says otherwise.
            with defaults(UCX_NET_DEVICES="lo") if is_loopback(host) else nullcontext():
                self.agent = nixl.nixlAgent(f"pitstop-{secrets.token_hex(8)}", config)
                self.agent.createBackend("UCX", {})
            self.agent.registerMem(_descriptors(nixl.nixlRegDList, [(0, nbytes)], self.data.data_ptr(), self.gpu))
        except Exception as error:
            raise RefitError(f"NIXL could not register {nbytes / 1e9:.2f} GB on {device}: {error}") from error
        self.handle = msgspec.msgpack.encode(_Handle(self.agent.getLocalMD(), self.data.data_ptr(), self.gpu))

    def close(self) -> None:
        self.agent = None

    __del__ = close


class _Reader(Reader):
    def __init__(self, device: torch.device, host: str) -> None:
        self._device, self._host = device, host
        self._buffer: _Region | None = None
        self._remotes: dict[bytes, bytes] = {}  # handle -> the name of its agent

    def fetch(self, reads: Sequence[Read], live: Set[bytes], deadline: Deadline) -> list[list[torch.Tensor]]:
        handles = [msgspec.msgpack.decode(read.handle, type=_Handle) for read in reads]
        landing, size = landing_spans(reads)
        if self._buffer is None or len(self._buffer.data) < size:
            self.close()
            # Bytes from host memory stay in host memory, where their digests are computed.
            on_gpu = all(handle.gpu is not None for handle in handles)
            self._buffer = _Region(size, self._device if on_gpu else torch.device("cpu"), self._host)
        try:
            for handle in self._remotes.keys() - live:
                with suppress(Exception):  # NIXL drops a remote by itself when it disconnects
                    self._buffer.agent.invalidateRemoteMD(self._remotes.pop(handle))
            self._read(self._buffer, list(zip(reads, handles, landing, strict=True)), deadline)
        except BaseException:
            self.close()
            raise
        return [[self._buffer.data.narrow(0, *span) for span in spans] for spans in landing]

    def close(self) -> None:
        self._buffer = None  # with the last reference goes the agent, and then the memory
        self._remotes.clear()

    def _read(self, buffer: _Region, jobs: list[tuple[Read, _Handle, list]], deadline: Deadline) -> None:
        nixl = _bindings()
        requests: list[tuple[str, int]] = []
        peer = ""
        try:
            for read, handle, spans in jobs:
                peer = read.peer
                if read.handle not in self._remotes:
                    self._remotes[read.handle] = buffer.agent.loadRemoteMD(handle.metadata)
                here = _descriptors(nixl.nixlXferDList, spans, buffer.data.data_ptr(), buffer.gpu)
                there = _descriptors(nixl.nixlXferDList, read.spans, handle.address, handle.gpu)
                request = buffer.agent.createXferReq(nixl.NIXL_READ, here, there, self._remotes[read.handle])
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
    requires: ClassVar[Mapping[str, str]] = {"nixl": "nixl"}

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        _bindings()

    def allocate(self, nbytes: int, device: torch.device) -> Region:
        return _Region(nbytes, device, self.settings.host)

    def reader(self, device: torch.device) -> Reader:
        return _Reader(device, self.settings.host)
