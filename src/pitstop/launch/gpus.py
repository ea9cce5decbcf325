"""Measures the memory of a machine's GPUs, and finds their generation."""

import json
import subprocess
import sys
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from pitstop.protocols import Claim

# It runs in a process of its own, because one that has used CUDA cannot fork workers that use it.
_ASK = "import json, sys, torch; print(json.dumps([torch.cuda.{}(int(gpu)) for gpu in sys.argv[1:]]))"
_TIMEOUT_S = 300

Memory = tuple[int, int]  # the free bytes of a GPU, and all its bytes


@runtime_checkable
class MeasuresGpus(Protocol):
    """Marks a launcher that can say how much memory its cluster's GPUs have."""

    @staticmethod
    def gpu_memory(claims: Sequence[Claim]) -> list[Memory]:
        """Returns the memory of at least one GPU of each claimed node, or nothing if it cannot be measured."""


def gpu_memory(gpus: Sequence[int]) -> list[Memory]:
    """Returns the memory of these GPUs of this machine, or nothing if torch cannot use them here."""
    return _asked("mem_get_info", gpus)


def compute_capabilities(gpus: Sequence[int]) -> dict[int, tuple[int, int]]:
    """Returns CUDA's major and minor number for each of these GPUs, or nothing if torch cannot use them here."""
    return dict(zip(gpus, _asked("get_device_capability", gpus), strict=False)) if gpus else {}


def _asked(function: str, gpus: Sequence[int]) -> list[tuple[int, int]]:
    command = [sys.executable, "-P", "-c", _ASK.format(function), *map(str, gpus)]
    try:
        printed = subprocess.run(command, capture_output=True, check=True, timeout=_TIMEOUT_S).stdout
    except subprocess.SubprocessError:
        return []
    return [(first, second) for first, second in json.loads(printed.splitlines()[-1])]
