"""Starts, merges and saves the LoRA adapters of stacked experts.

peft lays their factors out as matrices, which ranks cannot share by expert, and computes with rounded merged weights.
So only the saved form is peft's. A rank holds the factors of the same experts as it holds the weights of.
"""

import zlib
from collections.abc import Collection
from typing import Any

import torch

from pitstop.models.experts import experts_of, projections
from pitstop.refit.model.inventory import local_box, local_tensor


@torch.no_grad()
def initialise(name: str, down: torch.Tensor, up: torch.Tensor, seed: int) -> None:
    """Gives this rank's factors the values of a linear layer's in peft. They do not depend on the layout."""
    bound = down.shape[-1] ** -0.5
    for expert, factor in enumerate(local_tensor(down), local_box(name, down).start[0]):
        generator = torch.Generator().manual_seed(zlib.crc32(f"{seed}/{name}/{expert}".encode()))
        factor.copy_(torch.empty(factor.shape).uniform_(-bound, bound, generator=generator))
    local_tensor(up).zero_()


def add_adapter(weights: torch.Tensor, experts: Any, down: torch.Tensor, up: torch.Tensor) -> None:
    """Adds the adapters of this rank's experts to their weights."""
    left, right = local_tensor(up), local_tensor(down)
    if experts.is_transposed:
        left, right = right.mT, left.mT
    weights.baddbmm_(left, right, alpha=experts.lora_scale)


def in_peft_form(
    model: Any, name: str, adapted: Collection[str], down: torch.Tensor, up: torch.Tensor
) -> tuple[str, torch.Tensor, torch.Tensor]:
    """Returns the layer's name and the whole factors of a weight, as peft saves those of `target_parameters`.

    peft wraps the module once for each adapted weight, and the last wrapper has the module's name.
    """
    (experts, weight), path = experts_of(model, name), name.rpartition(".")[0]
    wrapped = [each for each in projections(experts) if f"{path}.{each}" in adapted]
    layer = path if weight == wrapped[-1] else f"{path}.base_layer"
    return layer, down.flatten(0, 1), up.permute(1, 2, 0).flatten(1)
