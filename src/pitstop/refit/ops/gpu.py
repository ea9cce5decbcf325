"""Imports the Triton kernels only where they can run, so that nothing else needs Triton."""

import functools
import logging
from types import ModuleType

import torch

log = logging.getLogger("pitstop.refit")


@functools.cache
def kernels_for(device: torch.device) -> ModuleType | None:
    """Returns the `kernels` module, or None on a CPU and where Triton cannot build, as without a C compiler."""
    if device.type != "cuda":
        return None
    try:
        from pitstop.refit.ops import kernels

        kernels.BatchedCopy(*torch.zeros(2, 1, 16, device=device))()
    except Exception as error:
        log.warning("refits on %s will be slower, because Triton does not work: %s", device, error)
        return None
    return kernels
