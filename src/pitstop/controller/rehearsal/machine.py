"""Describes the machine that it runs on. As a command it does so in its log, which is how other nodes are asked."""

import os
import platform
import re
import resource
import shutil
import subprocess
import threading
from pathlib import Path

import psutil

from pitstop.announcement import announce

_GPU_FIELDS = "index,name,memory.total,memory.used,driver_version,compute_cap,compute_mode,mig.mode.current"
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_GIB = 2**30


def describe_machine() -> str:
    memory, locked = psutil.virtual_memory(), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    shared = f"{shutil.disk_usage('/dev/shm').free / _GIB:.1f} GiB free" if Path("/dev/shm").is_dir() else "none"
    interfaces = [name for name, state in psutil.net_if_stats().items() if state.isup]
    rdma = sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))
    lines = [
        f"system: {platform.platform()}",
        f"cores: {len(os.sched_getaffinity(0))}",
        f"memory: {memory.available / _GIB:.0f} of {memory.total / _GIB:.0f} GiB free",
        f"/dev/shm: {shared}",
        f"lockable memory: {'unlimited' if locked == resource.RLIM_INFINITY else f'{locked / 2**20:.0f} MiB'}",
        f"interfaces: {', '.join(interfaces)}",
        f"RDMA devices: {', '.join(rdma) or 'none'}",
    ]
    if not shutil.which("nvidia-smi"):
        return "\n".join([*lines, "GPUs: there is no nvidia-smi"])
    return "\n".join([*lines, _nvidia_smi(f"--query-gpu={_GPU_FIELDS}", "--format=csv"), _nvidia_smi("topo", "-m")])


def _nvidia_smi(*arguments: str) -> str:
    try:
        result = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True, timeout=20)
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"nvidia-smi failed: {error}"
    return _COLOUR.sub("", result.stdout + result.stderr).partition("\nLegend")[0].rstrip()


if __name__ == "__main__":
    print(describe_machine(), flush=True)
    announce("nowhere", 0)  # a launcher waits for this, and then stops the command
    threading.Event().wait()
