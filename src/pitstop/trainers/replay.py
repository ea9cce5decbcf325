"""Makes a trainer's routers choose the experts that the engine chose."""

from collections.abc import Callable
from typing import Any, Self

import torch

from pitstop.models.routing import RoutingShape, replace_top_k, routers_of


class RoutingReplay:
    """Holds the experts of the layer that is running, for its router."""

    def __init__(self, experts: int) -> None:
        self._experts = experts
        self._ids: torch.Tensor | None = None

    @classmethod
    def in_transformers(cls, model: Any) -> Self:
        """Returns one that the routers of a transformers model obey."""
        replay = cls(RoutingShape.of(model.config).experts)
        for router in routers_of(model.get_decoder()).values():
            replace_top_k(router, replay._top_k)
        return replay

    def run(self, ids: torch.Tensor | None, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Calls a layer's `forward`. `ids` is [tokens, experts of each], and without it the router chooses."""
        self._ids = None if ids is None else ids.long()
        return forward(*arguments, **options)

    def favoured(self, scores: torch.Tensor) -> torch.Tensor:
        """Returns each token's scores, of experts or of their groups, with the engine's choice ranked first.

        Padding has only expert 0. Its router then adds others, so every token still has as many different ones.
        """
        if self._ids is None:
            return scores
        assert len(self._ids) == len(scores), "the routed experts are laid out unlike the router's tokens"
        return scores.scatter(1, self._ids // (self._experts // scores.shape[1]), torch.inf)

    def _top_k(self, scores: torch.Tensor, count: int) -> torch.Tensor:
        return self.favoured(scores).topk(count).indices
