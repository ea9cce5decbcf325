"""Counts a model's parameters, and the numbers that a layer computes for a token, from its config alone."""

import copy
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from pitstop.models.huggingface import layer_configs


@dataclass(frozen=True)
class ModelSize:
    """Holds the counts on which a model's memory depends. A width is that of the average layer."""

    config: Any
    model: Any  # on the meta device
    parameters: int
    experts: int  # of those, the ones in an MoE's routed experts
    embeddings: int  # and the ones in the input embedding and the head
    layers: int
    vocabulary: int
    hidden: int
    heads: int
    queries: int  # the width of a token's queries
    keys: int  # and of its keys, or its values
    mlp: int  # the inner width of the MLP, or of all the experts that a token goes to
    routed: int  # how many experts that is

    @classmethod
    def of(cls, config: Any) -> Self:
        model, text = meta_model(config), config.get_text_config()
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        experts = sum(weight.numel() for name, weight in model.named_parameters() if "experts" in name.split("."))
        layers = layer_configs(text)
        heads, queries, keys, mlp = (round(statistics.fmean(each)) for each in zip(*map(_widths, layers), strict=True))
        routed = _first(text, ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")) if experts else 0
        if routed:
            shared = _first(text, ("shared_expert_intermediate_size", "shared_intermediate_size"))
            each = _first(text, ("moe_intermediate_size",)) or mlp
            mlp = each * (routed + _first(text, ("n_shared_experts",))) + shared
        return cls(
            config=config,
            model=model,
            parameters=_count(model),
            experts=experts,
            embeddings=sum(weight.numel() for weight in ends),
            layers=text.num_hidden_layers,
            vocabulary=text.vocab_size,
            hidden=text.hidden_size,
            heads=heads,
            queries=queries,
            keys=keys,
            mlp=mlp,
            routed=routed,
        )


def meta_model(config: Any) -> Any:
    """Builds a config's model with no memory for its weights."""
    import transformers

    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=False)


def mlp_width(layer: Any) -> int:
    width = getattr(layer, "intermediate_size", None) or 4 * layer.hidden_size
    return max(width) if isinstance(width, list) else width  # Gemma 3n lists each layer's


def _widths(layer: Any) -> tuple[int, int, int, int]:
    """Returns a layer's heads, and the widths of its queries, its keys and its MLP."""
    heads = _first(layer, ("num_attention_heads",)) or 1
    size = _first(layer, ("qk_head_dim", "head_dim")) or layer.hidden_size // heads
    return heads, heads * size, (_first(layer, ("num_key_value_heads",)) or heads) * size, mlp_width(layer)


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _first(config: Any, names: Sequence[str]) -> int:
    """Returns the first of these settings that the config has, or 0."""
    return next((value for name in names if isinstance(value := getattr(config, name, None), int) and value), 0)
