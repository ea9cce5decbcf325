"""Moves bytes with torch.distributed's sends and receives: NCCL between GPUs, gloo otherwise.

Each receiver forms a group of two with each process it reads from, apart from any group that the trainer or the engine
has. So a replica can join or die without the others taking part.
"""

import functools
import secrets
import threading
import time
from collections.abc import Callable, Sequence, Set
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from datetime import timedelta
from typing import Any, Literal

import msgspec
import torch
import torch.distributed as dist

from pitstop.refit.errors import RefitError
from pitstop.refit.net.hosts import store_on
from pitstop.refit.ops import memory
from pitstop.refit.ops.nccl import nccl_version
from pitstop.refit.transports import Deadline, Read, Reader, Region, Transport, environment_defaults

_SENDER, _RECEIVER = 0, 1
# Two NCCL kernels that wait on different peers can deadlock one GPU.
_one_nccl_send = threading.Lock()


class _CollectiveHandle(msgspec.Struct, array_like=True):
    """Gives the address of the store through which a reader meets a region's owner."""

    host: str
    port: int
    nonce: str
    nccl: str  # the owner's version


class _SendRequest(msgspec.Struct, array_like=True):
    """Asks a region's owner to send these spans, each an offset and a length, over the group named `pair`."""

    pair: str
    backend: Literal["gloo", "nccl"]
    spans: list[tuple[int, int]]
    timeout_s: float


class _Pair:
    """Holds one end of a process group of two. After a failure it is of no more use."""

    def __init__(self, store: Any, request: _SendRequest, rank: int, host: str) -> None:
        self.name = request.pair
        store, timeout = dist.PrefixStore(request.pair, store), timedelta(seconds=request.timeout_s)
        self._nccl = request.backend == "nccl"
        if self._nccl:
            # By default torch ends the process when an NCCL peer fails.
            with environment_defaults(TORCH_NCCL_ASYNC_ERROR_HANDLING="2", TORCH_NCCL_RETHROW_CUDA_ERRORS="0"):
                self._group: Any = dist.ProcessGroupNCCL(store, rank, 2, dist.ProcessGroupNCCL.Options())
        else:
            options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
            options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=host)], timeout
            self._group = dist.ProcessGroupGloo(store, rank, 2, options)
        self._move = self._group.send if rank == _SENDER else self._group.recv
        self._peer = 1 - rank

    def exchange(self, tensors: Sequence[torch.Tensor], deadline: Deadline) -> None:
        for tensor in tensors:
            if not self._nccl:
                self._move([tensor.cpu()], self._peer, 0).wait(timedelta(seconds=max(deadline.left, 0.01)))
                continue
            with torch.cuda.device(tensor.device):
                work = self._move([tensor], self._peer, 0)
                while not work.is_completed():
                    if not deadline.left:
                        self._group.abort()
                        raise TimeoutError
                    time.sleep(1e-4)
                work.wait()


def _in_background(work: Callable[[], None]) -> Future[None]:
    """Runs `work` on a thread that can be left behind, because forming a group can block past any timeout."""
    done: Future[None] = Future()

    def run() -> None:
        try:
            work()
            done.set_result(None)
        except Exception as error:
            done.set_exception(error)

    threading.Thread(target=run, name="pitstop-collective", daemon=True).start()
    return done


class _CollectiveRegion(Region):
    """Holds ordinary memory, and sends spans of it on request."""

    def __init__(self, nbytes: int, device: torch.device, store: Any, host: str) -> None:
        self.data = memory.zeros(nbytes, device)
        self.handle = msgspec.msgpack.encode(_CollectiveHandle(host, store.port, secrets.token_hex(8), nccl_version()))
        self._store, self._host = store, host

    def answer(self, payload: bytes, session: dict[str, Any]) -> None:
        request = msgspec.msgpack.decode(payload, type=_SendRequest)
        tensors = [self.data.narrow(0, *span) for span in request.spans]
        deadline = Deadline(request.timeout_s)

        def send() -> None:
            if (pair := session.get(request.backend)) is None or pair.name != request.pair:
                session[request.backend] = pair = _Pair(self._store, request, _SENDER, self._host)
            with _one_nccl_send if request.backend == "nccl" else nullcontext():
                pair.exchange(tensors, deadline)

        _in_background(send)  # a failure shows on the receiver, which then reconnects


class _CollectiveReader(Reader):
    """Asks each owner to send, and posts the matching receives."""

    def __init__(self, device: torch.device, host: str) -> None:
        self._host = host
        self.exclusive = device.type == "cuda"

    def copy(self, reads: Sequence[Read], into: Region, live: Set[bytes], deadline: Deadline) -> None:
        backend: Literal["gloo", "nccl"] = "nccl" if into.data.is_cuda else "gloo"
        for read in reads:
            handle = msgspec.msgpack.decode(read.handle, type=_CollectiveHandle)
            if backend == "nccl" and handle.nccl != nccl_version():
                raise RefitError(
                    f"{read.peer} has NCCL {handle.nccl} and this process has {nccl_version()}, which NCCL refuses to "
                    "join; use another transport, or install the same NCCL in both environments"
                )
            tensors = [into.data.narrow(0, span.target, span.nbytes) for span in read.spans]
            name = read.session[backend].name if backend in read.session else secrets.token_hex(8)
            request = _SendRequest(name, backend, [(s.source, s.nbytes) for s in read.spans], max(deadline.left, 0.01))
            read.ask(msgspec.msgpack.encode(request))
            receiving = _in_background(functools.partial(self._receive, read, handle, request, tensors))
            try:
                receiving.result(deadline.left + 0.5)
            except Exception as error:
                why = error if deadline.left else f"it did not finish within {deadline.seconds:g} s"
                raise RefitError(f"the {request.backend} transfer from {read.peer} failed: {why}") from None

    def _receive(
        self, read: Read, handle: _CollectiveHandle, request: _SendRequest, tensors: list[torch.Tensor]
    ) -> None:
        deadline = Deadline(request.timeout_s)
        if (pair := read.session.pop(request.backend, None)) is None:
            store = dist.TCPStore(handle.host, handle.port, timeout=timedelta(seconds=request.timeout_s))
            pair = _Pair(store, request, _RECEIVER, self._host)
        pair.exchange(tensors, deadline)
        read.session[request.backend] = pair


class Collective(Transport):
    """Moves bytes over NCCL or gloo, with both sides taking part."""

    needs_own_gpus = True
    uses_nccl = True

    @functools.cached_property
    def _store(self) -> Any:
        return store_on(self.settings.host)

    def allocate(self, nbytes: int, device: torch.device) -> Region:
        return _CollectiveRegion(nbytes, device, self._store, self.settings.host)

    def reader(self, device: torch.device) -> Reader:
        return _CollectiveReader(device, self.settings.host)

    def close(self) -> None:
        with suppress(AttributeError):
            del self._store
