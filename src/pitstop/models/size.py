"""Counts a model's parameters, and the numbers that a layer computes for a token, from its config alone."""

import functools
import statistics
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from pitstop.models.huggingface import ACTIVE_EXPERTS, first_count, head_size, in_experts, layer_configs, meta_model
from pitstop.models.quantization import bytes_saved, checkpoint_shapes
from pitstop.models.vision import tower_parameters


@dataclass(frozen=True)
class ModelSize:
    """Holds the counts on which a model's memory depends. A width is that of the average layer."""

    config: Any
    model: Any  # on the meta device
    parameters: int
    experts: int  # of those, the ones in an MoE's routed experts
    embeddings: int  # and the ones in the input embedding and the head
    tower: int  # and the ones in any vision tower and its projector
    layers: int
    vocabulary: int
    hidden: int
    heads: int
    queries: int  # the width of a token's queries
    keys: int  # and of its keys, or its values
    mlp: int  # the inner width of the MLP, or of all the experts that a token goes to
    routed: int  # how many experts that is
    image: int  # the tokens of the largest image, or 0 if the model takes only text
    recurrent: tuple[int, ...]  # the channels that each layer of linear attention or Mamba convolves

    @classmethod
    def of(cls, config: Any, image: int = 0) -> Self:
        model, text = meta_model(config, tower=bool(image)), config.get_text_config()
        ends = {model.get_input_embeddings().weight, model.get_output_embeddings().weight}
        experts = sum(weight.numel() for name, weight in model.named_parameters() if in_experts(name))
        layers = layer_configs(text)
        heads, queries, keys, mlp = (round(statistics.fmean(each)) for each in zip(*map(_widths, layers), strict=True))
        routed = first_count(text, ACTIVE_EXPERTS) if experts else 0
        if routed:
            shared = first_count(text, ("shared_expert_intermediate_size", "shared_intermediate_size"))
            each = first_count(text, ("moe_intermediate_size",)) or mlp
            mlp = each * (routed + first_count(text, ("n_shared_experts",))) + shared
        return cls(
            config=config,
            model=model,
            parameters=model.num_parameters(),
            experts=experts,
            embeddings=sum(weight.numel() for weight in ends),
            tower=sum(model.get_parameter(name).numel() for name in tower_parameters(model)),
            layers=text.num_hidden_layers,
            vocabulary=text.vocab_size,
            hidden=text.hidden_size,
            heads=heads,
            queries=queries,
            keys=keys,
            mlp=mlp,
            routed=routed,
            image=image,
            recurrent=tuple(each.out_channels for each in model.get_decoder().modules() if isinstance(each, nn.Conv1d)),
        )

    def saved_by(self, quantization: str | None) -> int:
        """Returns how many bytes fewer the model takes with that quantization than in half precision."""
        return self._saved_by_fp8 if quantization else 0

    @functools.cached_property
    def _saved_by_fp8(self) -> int:
        return bytes_saved(checkpoint_shapes(self.model))


def tower_bytes(config: Any, itemsize: int, tokens: int, backward: bool = False) -> int:
    """Returns what a wrapper's tower works in for so many tokens of images. A backward pass keeps all layers."""
    tower = config.vision_config
    patches = tokens * getattr(tower, "spatial_merge_size", 4) ** 2  # Gemma 3 and SmolVLM make a token of 4 x 4
    working = 6 * tower.hidden_size + 2 * mlp_width(tower)
    kept = first_count(tower, ("depth", "num_hidden_layers")) * (12 * tower.hidden_size + 3 * mlp_width(tower))
    return patches * itemsize * (working + kept if backward else working)


def mlp_width(layer: Any) -> int:
    return first_count(layer, ("intermediate_size",)) or 4 * layer.hidden_size


def _widths(layer: Any) -> tuple[int, int, int, int]:
    """Returns a layer's heads, and the widths of its queries, its keys and its MLP."""
    heads = first_count(layer, ("num_attention_heads",)) or 1
    kv_heads, size = first_count(layer, ("num_key_value_heads",)) or heads, head_size(layer)
    return heads, heads * size, kv_heads * size, mlp_width(layer)
