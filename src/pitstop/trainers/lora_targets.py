"""Chooses the layers of a model that LoRA adapts."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from pitstop.config.schema import TrainerConfig
from pitstop.errors import InputError
from pitstop.messages import LoraSpec
from pitstop.models.experts import experts_of, projections, stacked_experts
from pitstop.models.huggingface import auto_class, meta_model
from pitstop.models.routing import ROUTERS

# Mamba's fused kernels would pass over an adapter on `out_proj`, so peft refuses one in these families.
_MAMBA_FAMILIES = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")


def find_targets(model: Any, targets: Sequence[str], freeze_router: bool = False) -> list[str]:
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
    if model.config.model_type in _MAMBA_FAMILIES:
        layers = [name for name in layers if not _matches(name, "out_proj")]
    if freeze_router:
        layers = [name for name in layers if set(name.split(".")).isdisjoint(ROUTERS)]
    if not layers:
        raise InputError(f"{type(model).__name__} has no linear layers for LoRA to adapt; set trainer.lora_rank = 0")
    names = [*layers, *(alias for aliases in _expert_aliases(model).values() for alias in aliases)]
    if unknown := [target for target in targets if not any(_matches(name, target) for name in names)]:
        known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in names))
        raise InputError(
            f"trainer.lora_targets has {', '.join(unknown)}, but the decoder's layers are {known}; "
            "no other can be adapted"
        )
    return [name for name in layers if not targets or any(_matches(name, target) for target in targets)]


def find_experts(model: Any, config: TrainerConfig) -> dict[str, tuple[int, int, int]]:
    """Returns the stacked weights of routed experts that get adapters, as `LoraSpec.experts` has them."""
    targets, found = config.lora_targets, {}
    if config.lora_experts is False:
        layers = find_targets(model, targets, config.freeze_router)
        if idle := [target for target in targets if not any(_matches(name, target) for name in layers)]:
            raise InputError(
                f"only experts match {', '.join(idle)} of trainer.lora_targets, and trainer.lora_experts is false"
            )
        return {}
    for name, (_, _, *halves) in (aliases := _expert_aliases(model)).items():
        chosen = [alias for alias in aliases[name] if not targets or any(_matches(alias, each) for each in targets)]
        if len(chosen) == 1 and chosen[0] in halves:
            raise InputError(
                "an expert's gate_proj and up_proj share one adapter; put both in trainer.lora_targets, or set "
                "trainer.lora_experts = false"
            )
        if chosen:
            experts, weight = experts_of(model, name)
            found[name] = projections(experts)[weight]
    return found


def adapter_of(config: TrainerConfig, model_config: Any) -> LoraSpec | None:
    """Checks the targets with no weights loaded. Layers are named as in the model of this very config.

    It returns None for the config of a decoder that transformers builds only within its wrapper.
    """
    if type(model_config) not in auto_class(model_config)._model_mapping:
        return None
    return spec_for(meta_model(model_config, tower=True), config)


def spec_for(model: Any, config: TrainerConfig) -> LoraSpec:
    """Describes the adapter of a model, which may be on `meta`."""
    layers = {}
    for name in find_targets(model, config.lora_targets, config.freeze_router):
        layer = model.get_submodule(name)
        layers[name] = (layer.nf, layer.nx) if isinstance(layer, Conv1D) else (layer.out_features, layer.in_features)
    scale = config.lora_alpha / config.lora_rank
    return LoraSpec(rank=config.lora_rank, scale=scale, layers=layers, experts=find_experts(model, config))


def _expert_aliases(model: Any) -> dict[str, list[str]]:
    """Returns the names by which each stacked weight may be targeted: its own, its module's, and any halves'."""
    found = {}
    for path, experts in stacked_experts(model).items():
        for weight in projections(experts):
            halves = [f"{path}.gate_proj", f"{path}.up_proj"] if weight == "gate_up_proj" else []
            found[f"{path}.{weight}"] = [f"{path}.{weight}", path, *halves]
    return found


def _matches(name: str, target: str) -> bool:
    return f".{name}".endswith(f".{target}")
