"""Runs a decoder's layers compiled or as they are, and recomputes as many of them as a micro-batch needs."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from pitstop.models.routing import ROUTERS
from pitstop.trainers.compiled import compiled
from pitstop.trainers.replay import RoutingReplay


class Layers:
    """Takes over each layer's `forward`, inside any hooks that gather its weights.

    A layer is recomputed as it first ran, whatever `prepare` has been told since. The first layers are the recomputed
    ones, because the others' activations have been freed by the time that the backward pass reaches them.
    """

    def __init__(self, layers: Sequence[nn.Module], replay: RoutingReplay | None = None) -> None:
        self._replay = replay
        self._routing: torch.Tensor | None = None
        self._plain = [layer.forward for layer in layers]
        self._compiles, self._recomputed = False, 0
        for index, layer in enumerate(layers):
            layer.forward = functools.partial(self._forward, index)

    def prepare(self, compiles: bool, recompute: float, routing: torch.Tensor | None = None) -> None:
        """Says how the next forward pass runs.

        `recompute` is a share of the layers. `routing` has the experts to replay, as [tokens, these layers, ids].
        """
        self._routing = routing
        self._compiles, self._recomputed = compiles, math.ceil(round(recompute * len(self._plain), 6))

    @functools.cached_property
    def _compiled(self) -> list[Callable]:
        return list(map(compiled, self._plain))

    def _forward(self, index: int, *arguments: Any, **options: Any) -> Any:
        forward = self._compiled[index] if self._compiles else self._plain[index]
        if self._replay:
            ids = None if self._routing is None else self._routing[:, index]
            forward = functools.partial(self._replay.run, ids, forward)
        if index < self._recomputed and torch.is_grad_enabled():
            return checkpoint(forward, *arguments, use_reentrant=False, **options)
        return forward(*arguments, **options)


def freeze_routers(model: nn.Module) -> None:
    """Takes an MoE model's routers out of training."""
    for name, module in model.named_modules():
        if name.rpartition(".")[2] in ROUTERS:
            module.requires_grad_(False)
