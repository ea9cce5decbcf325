"""How much room there is for a snapshot or a staged copy."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

_MARGIN = 0.8  # of free memory; the rest is for whatever else the process is about to need


def fits(nbytes: int, device: torch.device) -> bool:
    return nbytes <= _MARGIN * free_bytes(device)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    free: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, if there is one
        group = Path("/sys/fs/cgroup")
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(usage["anon"]) - int(usage["shmem"]))
    return free
