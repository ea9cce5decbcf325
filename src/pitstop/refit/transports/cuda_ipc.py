"""Shares GPU memory between processes on one host.

A region is a plain driver allocation, shared by its driver handle. torch's own handles are pickles, and they depend on
its version and on how its allocator is set up.
"""

import ctypes
import functools
import os
import secrets
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec
import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.net.hosts import host_id, require_this_host
from pitstop.refit.transports import Region, Transport
from pitstop.refit.transports.mapping import MappingReader

_LAZY_PEER_ACCESS = 1
_own: weakref.WeakValueDictionary[bytes, torch.Tensor] = weakref.WeakValueDictionary()


class _DriverHandle(ctypes.Structure):
    """Mirrors the driver's `CUipcMemHandle`."""

    _fields_ = [("reserved", ctypes.c_ubyte * 64)]


class _CudaIpcHandle(msgspec.Struct, array_like=True):
    """Tells another process of this host how to open a region."""

    host: str
    pid: int
    gpu: str  # a UUID, because each process numbers its GPUs in its own way
    ipc: bytes
    nbytes: int
    nonce: bytes


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RefitError(f"{function} failed: {(text.value or b'unknown error').decode()}")


@contextmanager
def _context(gpu: int) -> Iterator[None]:
    """Makes torch's context on that GPU current. A thread that has not used the GPU yet has none."""
    with torch.cuda.device(gpu):
        torch.cuda.mem_get_info(gpu)
        yield


class _Memory:
    """Wraps device memory, and gives it back with the driver function `free` when the last tensor over it dies."""

    def __init__(self, pointer: ctypes.c_uint64, nbytes: int, gpu: int, free: str) -> None:
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (pointer.value, False),
            "version": 2,
        }
        weakref.finalize(self, _free, free, pointer, gpu).atexit = False


def _free(function: str, pointer: ctypes.c_uint64, gpu: int) -> None:
    with _context(gpu):
        _call(function, pointer)


def _uuid(gpu: int) -> str:
    return str(torch.cuda.get_device_properties(gpu).uuid)


class _CudaIpcRegion(Region):
    """Holds a driver allocation that other processes can map."""

    def __init__(self, nbytes: int, gpu: int) -> None:
        pointer, ipc = ctypes.c_uint64(), _DriverHandle()
        with _context(gpu):
            if torch.cuda.mem_get_info(gpu)[0] < nbytes + (256 << 20):
                torch.cuda.empty_cache()
            _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(nbytes))
            self.data = torch.as_tensor(_Memory(pointer, nbytes, gpu, "cuMemFree_v2")).zero_()
            _call("cuIpcGetMemHandle", ctypes.byref(ipc), pointer)
        handle = _CudaIpcHandle(host_id(), os.getpid(), _uuid(gpu), bytes(ipc), nbytes, secrets.token_bytes(8))
        self.handle = msgspec.msgpack.encode(handle)
        _own[self.handle] = self.data

    def close(self) -> None:
        _own.pop(self.handle, None)


def _open(encoded: bytes) -> torch.Tensor:
    handle = msgspec.msgpack.decode(encoded, type=_CudaIpcHandle)
    require_this_host(handle.host)
    if handle.pid == os.getpid():  # the driver does not open a process's own handles
        if encoded not in _own:
            raise RefitError("it has been closed")
        return _own[encoded]
    gpu = next((gpu for gpu in range(torch.cuda.device_count()) if _uuid(gpu) == handle.gpu), None)
    if gpu is None:
        raise RefitError(f"this process cannot see its GPU, {handle.gpu}; use the shm or nixl transport")
    pointer = ctypes.c_uint64()
    with _context(gpu):
        _call(
            "cuIpcOpenMemHandle_v2",
            ctypes.byref(pointer),
            _DriverHandle.from_buffer_copy(handle.ipc),
            _LAZY_PEER_ACCESS,
        )
        return torch.as_tensor(_Memory(pointer, handle.nbytes, gpu, "cuIpcCloseMemHandle"))


class CudaIpc(Transport):
    """Keeps snapshots on the GPU, where receivers on the same host map them."""

    needs_gpu = True
    crosses_hosts = False
    relays = False

    def allocate(self, nbytes: int, device: torch.device) -> _CudaIpcRegion:
        try:
            return _CudaIpcRegion(nbytes, device.index if device.type == "cuda" else torch.cuda.current_device())
        except RefitError as error:
            size = f"{nbytes / 1e9:.2f} GB"
            raise RefitError(f"no snapshot of {size} on the GPU ({error}); shm keeps it in host memory") from error

    def reader(self, device: torch.device) -> MappingReader:
        return MappingReader(_open)
