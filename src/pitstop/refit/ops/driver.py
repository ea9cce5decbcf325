"""Allocates and pins memory through the CUDA driver, where torch's would be of the wrong kind or size."""

import ctypes
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pitstop.refit.errors import RefitError

_SLACK_BYTES = 256 << 20
_PORTABLE = 1  # the memory counts as pinned for every GPU


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *arguments: object) -> None:
    if status := getattr(_driver(), function)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise RefitError(f"{function} failed: {(text.value or b'unknown error').decode()}")


@contextmanager
def context(gpu: int) -> Iterator[None]:
    """Makes torch's context on that GPU current. A thread that has not used the GPU yet has none."""
    with torch.cuda.device(gpu):
        torch.cuda.mem_get_info(gpu)
        yield


def tensor_at(pointer: ctypes.c_uint64, nbytes: int, gpu: int, free: str) -> torch.Tensor:
    """Wraps memory that `gpu` can address, and calls the driver function `free` when the last tensor over it dies.

    The tensor is on `gpu` even if the memory is a peer's, so that work on it runs there. torch's public constructors
    would ask the driver where it lies.
    """
    device = torch.device("cuda", gpu)
    storage = torch._C._construct_storage_from_data_pointer(pointer.value, device, nbytes)
    weakref.finalize(storage, _free, free, pointer, gpu).atexit = False
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (nbytes,), (1,))


def pin(data: torch.Tensor, gpu: int) -> None:
    """Pins host bytes, which must be on pages of their own, for as long as their storage lives."""
    pointer = ctypes.c_uint64(data.data_ptr())
    with context(gpu):
        call("cuMemHostRegister_v2", pointer, ctypes.c_size_t(data.nbytes), _PORTABLE)
    weakref.finalize(data.untyped_storage(), _free, "cuMemHostUnregister", pointer, gpu).atexit = False


def _free(function: str, pointer: ctypes.c_uint64, gpu: int) -> None:
    with context(gpu):
        call(function, pointer)


def zeros(nbytes: int, gpu: int) -> torch.Tensor:
    """Returns zeroed bytes that are one whole allocation. torch first gives back its cache if there is little room."""
    pointer = ctypes.c_uint64()
    with context(gpu):
        if torch.cuda.mem_get_info(gpu)[0] < nbytes + _SLACK_BYTES:
            torch.cuda.empty_cache()
        call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(nbytes))
        return tensor_at(pointer, nbytes, gpu, "cuMemFree_v2").zero_()
