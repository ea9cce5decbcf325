"""Finds which NCCL this process has, because NCCL refuses to join processes whose versions differ at all."""

import ctypes
import functools
import os

import torch
import torch.distributed as dist


@functools.cache
def nccl_version() -> str:
    """Returns the version of the library that is loaded, which need not be the one that torch was built with."""
    if not dist.is_nccl_available():
        return "none"
    try:
        library = ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD)
    except OSError:  # it is linked into torch
        return ".".join(map(str, torch.cuda.nccl.version()[:3]))
    code = ctypes.c_int()
    library.ncclGetVersion(ctypes.byref(code))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
