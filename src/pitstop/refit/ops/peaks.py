"""Finds the largest magnitude in each tensor, which shows a NaN, an infinity, or a value too large for a dtype."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

from pitstop.refit.ops import threads


def peaks_of(tensors: Iterable[tuple[str, torch.Tensor]]) -> dict[str, float]:
    """Returns each floating-point tensor's peak, which is NaN if it has one. A name may come in several pieces."""
    alike = defaultdict(list)
    for name, tensor in tensors:
        if tensor.is_floating_point() and tensor.numel():
            alike[tensor.device, tensor.dtype].append((name, tensor.detach()))
    found: list[tuple[str, float]] = []
    for (device, dtype), group in alike.items():
        names, values = zip(*group, strict=True)
        if device.type == "cuda" and dtype.itemsize > 1:
            peaks = list(torch._foreach_norm(values, torch.inf))  # a few kernels for all of them
        else:
            peaks = threads.spread(_peak, values, device)
        found += zip(names, torch.stack(peaks).tolist(), strict=True)
    return highest(found)


def highest(peaks: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Keeps the highest peak of each name. A NaN is higher than any."""
    kept: dict[str, float] = {}
    for name, peak in peaks:
        kept[name] = float(np.maximum(kept[name], peak)) if name in kept else peak
    return kept


def _peak(tensor: torch.Tensor) -> torch.Tensor:
    least, most = torch.aminmax(tensor.bfloat16() if tensor.itemsize == 1 else tensor)  # both keep a NaN
    return torch.maximum(-least, most)
