"""Says, for each family of models, which checkpoint tensors each Megatron parameter consists of.

Loading, saving, publishing and receiving all read these tables. In a name, `{layer}` and `{expert}` are indices.
"""

from collections.abc import Mapping
from enum import Enum, auto
from typing import NamedTuple


class Split(Enum):
    """Says how a parameter is made from its sources and divided between tensor-parallel ranks."""

    WHOLE = auto()  # every rank has all of it
    COLUMNS = auto()
    VOCABULARY = auto()  # by rows, with padding after the last token
    QKV = auto()  # by rows, in the order: a group's queries, its key, its value, the next group's queries
    GATE_UP = auto()  # a rank's rows of the gate, then its rows of the up projection


class Rule(NamedTuple):
    """Names the checkpoint tensors of one Megatron parameter, and how they are split."""

    split: Split
    sources: tuple[str, ...]


Table = Mapping[str, Rule]

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _layer(parameter: str, split: Split, *sources: str) -> dict[str, Rule]:
    names = tuple("model.layers.{layer}." + source for source in sources)
    return {"decoder.layers.{layer}." + parameter: Rule(split, names)}


_TRUNK = {
    "embedding.word_embeddings.weight": Rule(Split.VOCABULARY, (EMBEDDING,)),
    "decoder.final_layernorm.weight": Rule(Split.WHOLE, ("model.norm.weight",)),
    "output_layer.weight": Rule(Split.VOCABULARY, (HEAD,)),
    **_layer("input_layernorm.weight", Split.WHOLE, "input_layernorm.weight"),
    **_layer("self_attention.linear_qkv.weight", Split.QKV, *(f"self_attn.{x}_proj.weight" for x in "qkv")),
    **_layer("self_attention.linear_proj.weight", Split.COLUMNS, "self_attn.o_proj.weight"),
    **_layer("pre_mlp_layernorm.weight", Split.WHOLE, "post_attention_layernorm.weight"),
    # Transformer Engine keeps a norm inside the linear layer that follows it.
    **_layer("self_attention.linear_qkv.layer_norm_weight", Split.WHOLE, "input_layernorm.weight"),
    **_layer("mlp.linear_fc1.layer_norm_weight", Split.WHOLE, "post_attention_layernorm.weight"),
}
_MLP = {
    **_layer("mlp.linear_fc1.weight", Split.GATE_UP, "mlp.gate_proj.weight", "mlp.up_proj.weight"),
    **_layer("mlp.linear_fc2.weight", Split.COLUMNS, "mlp.down_proj.weight"),
}
QKV_BIAS = _layer("self_attention.linear_qkv.bias", Split.QKV, *(f"self_attn.{x}_proj.bias" for x in "qkv"))
QK_NORMS = {
    **_layer("self_attention.q_layernorm.weight", Split.WHOLE, "self_attn.q_norm.weight"),
    **_layer("self_attention.k_layernorm.weight", Split.WHOLE, "self_attn.k_norm.weight"),
}
_MEGATRON, _STORED = "mlp.experts.local_experts.{expert}.", "mlp.experts.{expert}."
EXPERTS = {
    **_layer("mlp.router.weight", Split.WHOLE, "mlp.gate.weight"),
    **_layer(_MEGATRON + "linear_fc1.weight", Split.GATE_UP, _STORED + "gate_proj.weight", _STORED + "up_proj.weight"),
    **_layer(_MEGATRON + "linear_fc2.weight", Split.COLUMNS, _STORED + "down_proj.weight"),
}

FAMILIES: Mapping[str, Table] = {  # by the `model_type` of the model's config
    "llama": _TRUNK | _MLP,
    "qwen2": _TRUNK | _MLP | QKV_BIAS,
    "qwen3": _TRUNK | _MLP | QK_NORMS,
    "qwen3_moe": _TRUNK | EXPERTS | QK_NORMS,
}
