"""Allocates memory for snapshots and staging buffers, and measures how much room there is."""

import ctypes
import mmap
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_MARGIN = 0.8  # of free memory; the rest is for whatever else the process is about to need


def zeros(nbytes: int, device: torch.device) -> torch.Tensor:
    """Allocates zeroed bytes.

    On the host they are in huge pages where possible. A transfer pins each page, which can halve its speed.
    """
    if device.type != "cpu":
        return torch.zeros(nbytes, dtype=torch.uint8, device=device)
    pages = mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8).zero_()


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Gives a dense host tensor's memory. Not through NumPy, after which torch would refuse to free its storage."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")


def fits(nbytes: int, device: torch.device) -> bool:
    return nbytes <= _MARGIN * free_bytes(device)


def fits_at_peak(nbytes: int, device: torch.device) -> bool:
    """Says whether `nbytes` would also have fitted when this process was using the most."""
    if device.type == "cuda":
        nbytes += torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device)
    return fits(nbytes, device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        unused, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(unused + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"]))
    return free
