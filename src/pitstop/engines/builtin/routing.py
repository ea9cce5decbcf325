"""Records the experts that a model's routers choose."""

import functools
from typing import Any

import torch

from pitstop.models.routing import RoutingShape, replace_top_k, routers_of


class RoutingRecorder:
    """Holds the choices of the model's last forward pass."""

    def __init__(self, module: Any) -> None:
        self._shape, self._device = RoutingShape.of(module.config), module.device
        self._chosen: dict[int, torch.Tensor] = {}  # by layer
        for path, router in routers_of(module.get_decoder()).items():
            layer = next(int(name) for name in path.split(".") if name.isdecimal())
            replace_top_k(router, functools.partial(self._choose, layer))

    def of(self, tokens: torch.Tensor) -> torch.Tensor:
        """Returns the experts of the last pass's `tokens`. They are shaped as keys are, with layers for heads."""
        (rows, width), shape = tokens.shape, self._shape
        dtype = getattr(torch, shape.dtype.name)
        ids = torch.zeros(rows, shape.layers, width, shape.per_token, dtype=dtype, device=self._device)
        for layer, chosen in self._chosen.items():
            ids[:, layer] = chosen.view(rows, width, -1)
        return ids

    def _choose(self, layer: int, scores: torch.Tensor, count: int) -> torch.Tensor:
        self._chosen[layer] = scores.topk(count).indices  # a router that first chooses groups then overwrites those
        return self._chosen[layer]
