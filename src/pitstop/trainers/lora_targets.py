"""Chooses the layers of a model that LoRA adapts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from pitstop.config.schema import TrainerConfig
from pitstop.errors import InputError
from pitstop.messages import LoraSpec
from pitstop.models.huggingface import meta_model


def find_targets(model: Any, targets: Sequence[str]) -> list[str]:
    """Returns the full names of the decoder's linear layers that end in one of `targets` or, without any, of all.

    A layer whose weight is tied is left out: merging into it would change the layer that it is tied to.
    """
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    in_decoder = set(model.get_decoder().modules())
    layers = [
        name
        for name, module in model.named_modules()
        if module in in_decoder and type(module) in (nn.Linear, Conv1D) and uses[id(module.weight)] == 1
    ]
    if not layers:
        raise InputError(f"{type(model).__name__} has no linear layers for LoRA to adapt; set trainer.lora_rank = 0")
    if unknown := [target for target in targets if not any(_matches(name, target) for name in layers)]:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in layers))
        raise InputError(
            f"trainer.lora_targets has {', '.join(unknown)}, but the decoder's linear layers are {known}; "
            "embeddings, the head and MoE experts cannot be adapted"
        )
    return [name for name in layers if not targets or any(_matches(name, target) for target in targets)]


def adapter_of(config: TrainerConfig, model_config: Any) -> LoraSpec | None:
    """Checks the targets with no weights loaded. A decoder that cannot be built alone is left for the trainer."""
    if type(model_config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    model, layers = meta_model(model_config), {}
    for name in find_targets(model, config.lora_targets):
        layer = model.get_submodule(name)
        layers[name] = (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)
    return LoraSpec(rank=config.lora_rank, scale=config.lora_alpha / config.lora_rank, layers=layers)


def _matches(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")
