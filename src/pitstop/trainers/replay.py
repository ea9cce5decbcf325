"""Makes a trainer's routers choose the experts that the engine chose."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from pitstop.models.routing import routers_of, take_over


class RoutingReplay:
    """Gives the routers of these layers the ids with which their layer is `run`."""

    def __init__(self, layers: Sequence[nn.Module], experts: int) -> None:
        self._experts = experts
        self._ids: torch.Tensor | None = None
        for layer in layers:
            for router in routers_of(layer).values():
                take_over(router, self._choose)

    def run(self, ids: torch.Tensor | None, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls a layer's `forward`. `ids` is [tokens, experts of each], and without it the router chooses."""
        self._ids = None if ids is None else ids.long()
        return forward(*arguments, **options)

    def _choose(self, scores: torch.Tensor, count: int) -> torch.Tensor:
        """Ranks the given experts first, or their groups. Padding has only expert 0, so the router adds the others."""
        if self._ids is not None:
            assert len(self._ids) == len(scores), "the routed experts are laid out unlike the router's tokens"
            scores = scores.scatter(1, self._ids // (self._experts // scores.shape[1]), torch.inf)
        return scores.topk(count).indices
