"""Allocates GPU memory from the CUDA driver, where torch's allocator would give memory that cannot be exported."""

import ctypes
import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pitstop.refit.errors import RefitError

_SLACK_BYTES = 256 << 20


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


class Memory:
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
    with context(gpu):
        call(function, pointer)


def zeros(nbytes: int, gpu: int) -> torch.Tensor:
    """Returns zeroed bytes that are one whole allocation. torch first gives back its cache if there is little room."""
    pointer = ctypes.c_uint64()
    with context(gpu):
        if torch.cuda.mem_get_info(gpu)[0] < nbytes + _SLACK_BYTES:
            torch.cuda.empty_cache()
        call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(nbytes))
        return torch.as_tensor(Memory(pointer, nbytes, gpu, "cuMemFree_v2")).zero_()
