"""Reads what Megatron needs from a model's config, and refuses all that Megatron would compute differently.

The controller runs these checks, so nothing here imports Megatron.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch

from pitstop.errors import InputError
from pitstop.models.megatron.families import FAMILIES, Family, Routing

_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with the length of a sequence


@dataclass(frozen=True)
class Experts:
    """Describes an MoE layer."""

    routing: Routing
    count: int
    per_token: int
    width: int  # of one expert
    shared: int  # how many more experts every token goes to
    groups: int
    groups_per_token: int  # from which a token's experts are chosen
    normalised: bool  # whether the chosen experts' weights are made to add up to 1
    scale: float  # on those weights

    @classmethod
    def of(cls, config: Any, routing: Routing) -> Self:
        if routing == "qwen":
            sizes = config.num_experts, config.num_experts_per_tok, config.moe_intermediate_size
            return cls(
                routing, *sizes, shared=0, groups=1, groups_per_token=1, normalised=config.norm_topk_prob, scale=1
            )
        grouped = routing == "deepseek_v3" or config.topk_method == "group_limited_greedy"
        return cls(
            routing=routing,
            count=config.n_routed_experts,
            per_token=config.num_experts_per_tok,
            width=config.moe_intermediate_size,
            shared=config.n_shared_experts,
            groups=config.n_group if grouped else 1,
            groups_per_token=config.topk_group if grouped else 1,
            normalised=routing == "deepseek_v3" and config.norm_topk_prob,
            scale=config.routed_scaling_factor,
        )


@dataclass(frozen=True)
class Latent:
    """Describes multi-head latent attention (MLA)."""

    query_rank: int | None  # None if queries have no latent
    kv_rank: int
    rotated: int  # how much of a head's query and key is rotated
    interleaved: bool  # whether neighbours are rotated together, and not the two halves
    softmax_factor: float  # on the usual scale of the scores

    @classmethod
    def of(cls, config: Any) -> Self:
        rope, stretch = config.rope_parameters, 1.0
        if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
            stretch += 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))
        interleaved = getattr(config, "rope_interleave", True)
        return cls(config.q_lora_rank, config.kv_lora_rank, config.qk_rope_head_dim, interleaved, stretch**2)


@dataclass(frozen=True)
class Architecture:
    """Holds a model's sizes and features."""

    vocabulary: int
    context: int
    sparse: tuple[bool, ...]  # for each layer, whether it has experts
    hidden: int
    mlp: int  # the width of a dense layer's MLP
    heads: int
    kv_heads: int
    head_size: int  # of queries and keys
    value_size: int
    qkv_bias: bool
    qk_norms: bool
    norm_eps: float
    rope_frequencies: tuple[float, ...]
    rope_factor: float  # on the rotated part of queries and keys
    tied: bool
    latent: Latent | None
    experts: Experts | None

    @classmethod
    def of(cls, config: Any) -> Self:
        """Reads a transformers config. Raises InputError for a model that Megatron would not reproduce."""
        instead = "use the fsdp trainer and another engine"
        if (family := FAMILIES.get(config.model_type)) is None:
            raise InputError(f"Megatron runs {', '.join(FAMILIES)} models, not {config.model_type}; {instead}")
        if features := list(_unsupported(config, family)):
            raise InputError(f"Megatron cannot run this model, which has {' and '.join(features)}; {instead}")
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        frequencies, factor = _rope(config, size)
        sparse = tuple(_has_experts(config, family, layer) for layer in range(config.num_hidden_layers))
        return cls(
            vocabulary=config.vocab_size,
            context=config.max_position_embeddings,
            sparse=sparse,
            hidden=config.hidden_size,
            mlp=config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads if family.latent else config.num_key_value_heads,
            head_size=config.qk_rope_head_dim + config.qk_nope_head_dim if family.latent else size,
            value_size=config.v_head_dim if family.latent else size,
            qkv_bias=_decided(config, family.qkv_bias),
            qk_norms=_decided(config, family.qk_norms),
            norm_eps=config.rms_norm_eps,
            rope_frequencies=tuple(frequencies.tolist()),
            rope_factor=factor,
            tied=config.tie_word_embeddings,
            latent=Latent.of(config) if family.latent else None,
            experts=Experts.of(config, family.routing) if family.routing and any(sparse) else None,
        )

    @property
    def layers(self) -> int:
        return len(self.sparse)

    def stages(self, pp: int) -> list[range]:
        """Returns the layers of each stage of a pipeline. Their numbers differ by one at most."""
        edges = [(2 * self.layers * stage + pp - 1) // (2 * pp) for stage in range(pp + 1)]
        return [range(*pair) for pair in itertools.pairwise(edges)]

    def check_layout(self, section: str, tp: int, pp: int = 1, ep: int = 1) -> None:
        """Refuses a parallel layout that does not divide the model. `section` is the config's table to name."""
        if ep > 1 and not self.experts:
            raise InputError(f"{section}.ep = {ep}, but the model has no experts")
        if pp > self.layers:
            raise InputError(f"{section}.pp = {pp} is more than the model's {self.layers} layers")
        divided = [("tp", tp, self.heads, f"{self.heads} heads")]
        if not all(self.sparse):
            divided.append(("tp", tp, self.mlp, f"MLP width of {self.mlp}"))
        if tp % self.kv_heads:  # otherwise a whole number of ranks share each of them
            divided.append(("tp", tp, self.kv_heads, f"{self.kv_heads} key-value heads"))
        if self.experts:
            divided.append(("tp", tp, self.experts.width, f"expert width of {self.experts.width}"))
            divided.append(("ep", ep, self.experts.count, f"{self.experts.count} experts"))
        for key, ways, count, what in divided:
            if count % ways:
                raise InputError(f"{section}.{key} = {ways} does not divide the model's {what}")


def _decided(config: Any, feature: bool | str) -> bool:
    return getattr(config, feature) if isinstance(feature, str) else feature


def _has_experts(config: Any, family: Family, layer: int) -> bool:
    if family.routing is None:
        return False
    if family.routing == "qwen":
        return layer not in config.mlp_only_layers and (layer + 1) % config.decoder_sparse_step == 0
    if kinds := getattr(config, "mlp_layer_types", None):
        return kinds[layer] == "sparse"
    return layer >= config.first_k_dense_replace


def _rope(config: Any, head_size: int) -> tuple[torch.Tensor, float]:
    """Returns the rotary frequencies, and the factor on what they rotate."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if (kind := rope.get("rope_type", "default")) != "default":
        return ROPE_INIT_FUNCTIONS[kind](config)
    rotated = int(head_size * rope.get("partial_rotary_factor", 1))
    return 1 / rope["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated), 1.0


def _unsupported(config: Any, family: Family) -> Iterator[str]:
    rope = config.rope_parameters
    if (kind := rope.get("rope_type", "default")) not in _ROPES:
        yield f"{kind} rope scaling"
    if rope.get("partial_rotary_factor", 1) != 1 and not family.partial_rope:
        yield "partial rotary embeddings"
    kinds = getattr(config, "layer_types", None)
    if set(kinds) != {"full_attention"} if kinds else getattr(config, "sliding_window", None):
        yield "sliding-window attention"
    if config.hidden_act != "silu":
        yield f"the activation {config.hidden_act}"
    keys = ("attention_bias", "mlp_bias", "quantization_config")
    yield from (key for key in keys if getattr(config, key, None) and key != family.qkv_bias)
