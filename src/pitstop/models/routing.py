"""Finds an MoE model's routers, and takes over their choice of experts.

Each family scores its experts in its own way, but nearly all of transformers' routers choose by `torch.topk`. So that
one call is replaced, and no family is known by name.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from pitstop.models.huggingface import ACTIVE_EXPERTS, ALL_EXPERTS, first_count, meta_model

ROUTERS = ("router", "gate")  # transformers has both names, and Megatron the first
# From scores as [tokens, options] and a count, to the chosen options. These are experts or, before that, their groups.
Choose = Callable[[torch.Tensor, int], torch.Tensor]


@dataclass(frozen=True)
class RoutingShape:
    """Gives the size of a token's routing, which has a row for every layer, dense ones too."""

    layers: int
    experts: int  # of a layer; a dense model has none
    per_token: int

    @classmethod
    def of(cls, config: Any) -> Self:
        text = config.get_text_config()
        return cls(text.num_hidden_layers, first_count(text, ALL_EXPERTS), first_count(text, ACTIVE_EXPERTS))

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if self.experts <= 256 else np.int16)

    @property
    def nbytes(self) -> int:
        return self.layers * self.per_token * self.dtype.itemsize


def routers_of(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules that choose among the `experts` beside them, by their paths."""
    blocks = ((path, block) for path, block in model.named_modules() if hasattr(block, "experts"))
    found = {f"{path}.{name}": getattr(block, name, None) for path, block in blocks for name in ROUTERS}
    return {path: router for path, router in found.items() if isinstance(router, nn.Module)}


def replace_top_k(router: nn.Module, choose: Choose) -> None:
    """Makes `choose` pick the router's experts. The router still computes their weights, with a gradient."""
    own = router.forward

    def forward(*arguments: Any, **options: Any) -> Any:  # not a `partial`, with which each layer is compiled anew
        with _OtherTopK(choose):
            return own(*arguments, **options)

    router.forward = forward


def chooses_by_top_k(config: Any) -> bool:
    """Says whether `replace_top_k` reaches the choice of experts in a config's model. It needs no weights."""
    shape, asked = RoutingShape.of(config), []

    def choose(scores: torch.Tensor, count: int) -> torch.Tensor:
        asked.append((scores.shape[1], count))
        return scores.topk(count).indices

    decoder = meta_model(config).get_decoder()
    if not (routers := routers_of(decoder)):
        return False
    path, router = routers.popitem()  # the first may go by the token's id alone, and so choose alike everywhere
    replace_top_k(router, choose)
    hidden = next(router.parameters()).new_empty(1, 2, config.get_text_config().hidden_size)
    with suppress(Exception):  # the block hands some routers a bias, and its experts cannot run without weights
        decoder.get_submodule(path.rpartition(".")[0])(hidden)
    with suppress(Exception):  # where the block is a whole layer, it needs more
        router(hidden[0])
    return asked[-1:] == [(shape.experts, shape.per_token)]


class _Top(NamedTuple):
    """Stands for what `torch.topk` returns."""

    values: torch.Tensor
    indices: torch.Tensor


class _OtherTopK(TorchFunctionMode):
    """Replaces `topk` on a matrix, which has a row for each token."""

    def __init__(self, choose: Choose) -> None:
        super().__init__()
        self._choose = choose

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (function is torch.topk or function is torch.Tensor.topk) and args[0].ndim == 2:
            chosen = self._choose(args[0].detach(), args[1] if len(args) > 1 else kwargs["k"])
            return _Top(args[0].gather(1, chosen), chosen)
        return function(*args, **(kwargs or {}))
