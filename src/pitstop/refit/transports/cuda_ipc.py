"""Shares GPU memory between processes on one host.

A region is a plain driver allocation, shared by its driver handle. torch's own handles are pickles, and they depend on
its version and on how its allocator is set up.

A receiver opens the handle in the context of its own GPU, whose kernels then pull the bytes. So it needs no context on
the trainer's GPUs, and no other GPU touches its weights, which in an engine that can sleep only their own GPU may.
"""

import ctypes
import functools
import logging
import os
import secrets
import weakref

import msgspec
import torch

from pitstop.refit.errors import RefitError
from pitstop.refit.net.hosts import host_id, require_this_host
from pitstop.refit.ops import driver
from pitstop.refit.transports import Region, Transport
from pitstop.refit.transports.mapping import MappingReader

log = logging.getLogger("pitstop.refit")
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


def _uuid(gpu: int) -> str:
    return str(torch.cuda.get_device_properties(gpu).uuid)


class _CudaIpcRegion(Region):
    """Holds a driver allocation that other processes can map."""

    def __init__(self, nbytes: int, gpu: int) -> None:
        self.data, ipc = driver.zeros(nbytes, gpu), _DriverHandle()
        with driver.context(gpu):
            driver.call("cuIpcGetMemHandle", ctypes.byref(ipc), ctypes.c_uint64(self.data.data_ptr()))
        handle = _CudaIpcHandle(host_id(), os.getpid(), _uuid(gpu), bytes(ipc), nbytes, secrets.token_bytes(8))
        self.handle = msgspec.msgpack.encode(handle)
        _own[self.handle] = self.data

    def close(self) -> None:
        _own.pop(self.handle, None)


def _open(device: torch.device, encoded: bytes) -> torch.Tensor:
    """Maps a region for `device` or, where that has no peer access to it, for the GPU that holds it."""
    handle = msgspec.msgpack.decode(encoded, type=_CudaIpcHandle)
    require_this_host(handle.host)
    if handle.pid == os.getpid():  # the driver does not open a process's own handles
        if encoded not in _own:
            raise RefitError("it has been closed")
        return _own[encoded]
    owner = next((gpu for gpu in range(torch.cuda.device_count()) if _uuid(gpu) == handle.gpu), None)
    if device.type == "cuda" and device.index != owner:
        try:
            return _open_on(device.index, handle)
        except RefitError as error:
            log.warning("%s cannot map the memory of GPU %s, so refits will be slower: %s", device, handle.gpu, error)
    if owner is None:
        raise RefitError(f"this process cannot see or reach its GPU, {handle.gpu}; use the shm or nixl transport")
    return _open_on(owner, handle)


def _open_on(gpu: int, handle: _CudaIpcHandle) -> torch.Tensor:
    pointer, ipc = ctypes.c_uint64(), _DriverHandle.from_buffer_copy(handle.ipc)
    with driver.context(gpu):
        driver.call("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), ipc, _LAZY_PEER_ACCESS)
    return driver.tensor_at(pointer, handle.nbytes, gpu, "cuIpcCloseMemHandle")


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
        return MappingReader(functools.partial(_open, device))
