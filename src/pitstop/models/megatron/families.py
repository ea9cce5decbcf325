"""Lists the families that Megatron runs, and the checkpoint tensors that each Megatron parameter consists of.

Loading, saving, publishing and receiving all read that table. In a name, `{layer}` and `{expert}` are indices.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Literal, NamedTuple

Routing = Literal["qwen", "deepseek_v2", "deepseek_v3"]  # the family whose router it is


class Family(NamedTuple):
    """Says how a family differs from Llama. A string in place of a boolean is the key of the config that decides."""

    qkv_bias: bool | str = False
    qk_norms: bool | str = False
    partial_rope: bool = False
    latent: bool = False  # whether its attention is MLA
    routing: Routing | None = None


FAMILIES: Mapping[str, Family] = {  # by the `model_type` of the model's config
    "llama": Family(),
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norms=True),
    "qwen3_moe": Family(qk_norms=True, routing="qwen"),
    "deepseek_v2": Family(latent=True, routing="deepseek_v2"),
    "deepseek_v3": Family(latent=True, routing="deepseek_v3"),
    "glm4_moe": Family(qkv_bias="attention_bias", qk_norms="use_qk_norm", partial_rope=True, routing="deepseek_v3"),
    "glm4_moe_lite": Family(latent=True, routing="deepseek_v3"),
}


class Split(Enum):
    """Says how a parameter is made from its sources and divided between tensor-parallel ranks."""

    WHOLE = auto()  # every rank has all of it
    COLUMNS = auto()
    ROWS = auto()  # a rank's rows of each source in turn
    VOCABULARY = auto()  # by rows, with padding after the last token
    QKV = auto()  # by rows, in the order: a group's queries, its key, its value, the next group's queries


class Rule(NamedTuple):
    """Names the checkpoint tensors of one Megatron parameter, and how they are split.

    If they are an expert's, the parameter has the rows of each of the rank's experts in turn.
    """

    split: Split
    sources: tuple[str, ...]


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _layer(parameter: str, split: Split, *sources: str) -> dict[str, Rule]:
    names = tuple("model.layers.{layer}." + source for source in sources)
    return {"decoder.layers.{layer}." + parameter: Rule(split, names)}


def _attention(module: str, split: Split, *sources: str) -> dict[str, Rule]:
    return _layer(f"self_attention.{module}.weight", split, *(f"self_attn.{source}.weight" for source in sources))


def _mlp(module: str, source: str) -> dict[str, Rule]:
    gate, up, down = (f"{source}.{x}_proj.weight" for x in ("gate", "up", "down"))
    first = _layer(f"{module}.linear_fc1.weight", Split.ROWS, gate, up)
    return first | _layer(f"{module}.linear_fc2.weight", Split.COLUMNS, down)


PARAMETERS: Mapping[str, Rule] = {
    "embedding.word_embeddings.weight": Rule(Split.VOCABULARY, (EMBEDDING,)),
    "decoder.final_layernorm.weight": Rule(Split.WHOLE, ("model.norm.weight",)),
    "output_layer.weight": Rule(Split.VOCABULARY, (HEAD,)),
    **_layer("input_layernorm.weight", Split.WHOLE, "input_layernorm.weight"),
    **_layer("pre_mlp_layernorm.weight", Split.WHOLE, "post_attention_layernorm.weight"),
    **_attention("linear_qkv", Split.QKV, "q_proj", "k_proj", "v_proj"),
    **_layer("self_attention.linear_qkv.bias", Split.QKV, *(f"self_attn.{x}_proj.bias" for x in "qkv")),
    **_attention("q_layernorm", Split.WHOLE, "q_norm"),
    **_attention("k_layernorm", Split.WHOLE, "k_norm"),
    **_attention("linear_proj", Split.COLUMNS, "o_proj"),
    **_attention("q_proj", Split.ROWS, "q_proj"),
    **_attention("q_down", Split.WHOLE, "q_a_proj"),
    **_attention("q_norm", Split.WHOLE, "q_a_layernorm"),
    **_attention("q_up", Split.ROWS, "q_b_proj"),
    **_attention("kv_down", Split.WHOLE, "kv_a_proj_with_mqa"),
    **_attention("kv_norm", Split.WHOLE, "kv_a_layernorm"),
    **_attention("kv_up", Split.ROWS, "kv_b_proj"),
    **_mlp("mlp", "mlp"),
    **_mlp("mlp.experts", "mlp.experts.{expert}"),
    **_mlp("mlp.shared_experts", "mlp.shared_experts"),
    **_layer("mlp.router.weight", Split.WHOLE, "mlp.gate.weight"),
    **_layer("mlp.router.score_bias", Split.WHOLE, "mlp.gate.e_score_correction_bias"),
}
