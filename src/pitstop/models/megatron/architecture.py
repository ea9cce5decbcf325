"""Reads what Megatron needs from a model's config, and refuses all that Megatron would compute differently.

The controller runs these checks, so nothing here imports Megatron.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from pitstop.errors import InputError
from pitstop.models.megatron.families import EXPERTS, FAMILIES, Table

# Megatron takes the factor of Llama 3's rope scaling as a setting, and has these built in.
_LLAMA3_ROPE = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}


@dataclass(frozen=True)
class Experts:
    """Describes the routing of an MoE layer."""

    count: int
    per_token: int
    normalised: bool  # whether the chosen experts' weights are scaled to add up to 1


@dataclass(frozen=True)
class Architecture:
    """Holds a model's sizes and features, and its family's table of parameters."""

    table: Table
    vocabulary: int
    context: int
    layers: int
    hidden: int
    mlp: int  # the width of the MLP, or of one expert
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rope_base: float
    rope_factor: float | None  # of Llama 3's scaling
    tied: bool
    experts: Experts | None

    @classmethod
    def of(cls, config: Any) -> Self:
        """Reads a transformers config. Raises InputError for a model that Megatron would not reproduce."""
        instead = "use the fsdp trainer and another engine"
        if (table := FAMILIES.get(config.model_type)) is None:
            raise InputError(f"Megatron runs {', '.join(FAMILIES)} models, not {config.model_type}; {instead}")
        sparse = EXPERTS.keys() <= table.keys()
        if features := list(_unsupported(config, sparse)):
            raise InputError(f"Megatron cannot run this model, which has {' and '.join(features)}; {instead}")
        rope = config.rope_parameters
        return cls(
            table=table,
            vocabulary=config.vocab_size,
            context=config.max_position_embeddings,
            layers=config.num_hidden_layers,
            hidden=config.hidden_size,
            mlp=config.moe_intermediate_size if sparse else config.intermediate_size,
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            norm_eps=config.rms_norm_eps,
            rope_base=rope["rope_theta"],
            rope_factor=rope["factor"] if rope.get("rope_type") == "llama3" else None,
            tied=config.tie_word_embeddings,
            experts=Experts(config.num_experts, config.num_experts_per_tok, config.norm_topk_prob) if sparse else None,
        )

    def has(self, part: Table) -> bool:
        return part.keys() <= self.table.keys()

    def check_layout(self, section: str, tp: int, pp: int = 1, ep: int = 1) -> None:
        """Refuses a parallel layout that does not divide the model. `section` is the config's table to name."""
        if ep > 1 and not self.experts:
            raise InputError(f"{section}.ep = {ep}, but the model has no experts")
        divided = [
            ("tp", tp, self.heads, f"{self.heads} heads"),
            ("tp", tp, self.mlp, f"MLP width of {self.mlp}"),
            ("pp", pp, self.layers, f"{self.layers} layers"),
        ]
        if tp % self.kv_heads:  # otherwise a whole number of ranks share each of them
            divided.append(("tp", tp, self.kv_heads, f"{self.kv_heads} key-value heads"))
        if self.experts:
            divided.append(("ep", ep, self.experts.count, f"{self.experts.count} experts"))
        for key, ways, count, what in divided:
            if count % ways:
                raise InputError(f"{section}.{key} = {ways} does not divide the model's {what}")


def _unsupported(config: Any, sparse: bool) -> Iterator[str]:
    rope = config.rope_parameters
    kind = rope.get("rope_type", "default")
    if kind == "llama3":
        yield from (f"rope scaling with {key} = {rope[key]}" for key in _LLAMA3_ROPE if rope[key] != _LLAMA3_ROPE[key])
    elif kind != "default":
        yield f"{kind} rope scaling"
    if rope.get("partial_rotary_factor", 1) != 1:
        yield "partial rotary embeddings"
    kinds = getattr(config, "layer_types", None)
    if set(kinds) != {"full_attention"} if kinds else getattr(config, "sliding_window", None):
        yield "sliding-window attention"
    if config.hidden_act != "silu":
        yield f"the activation {config.hidden_act}"
    yield from (key for key in ("attention_bias", "mlp_bias", "quantization_config") if getattr(config, key, None))
    if sparse and (config.mlp_only_layers or config.decoder_sparse_step != 1):
        yield "dense layers among those with experts"
    if sparse and config.num_experts_per_tok == 1 and config.norm_topk_prob:
        yield "one expert for each token, with a normalised weight"
