"""Makes the config of a tiny model that has a real model's architecture.

Counts and widths shrink. Whatever chooses a kernel stays: the sizes of heads, attention windows, rotary embeddings and
the context length.
"""

import copy
import math
from typing import Any

from pitstop.models.huggingface import ALL_EXPERTS, has_ambiguous_experts

_HIDDEN = 256
_MLP_PER_RANK = 128  # fused kernels for experts work in tiles of up to this width
_EXPERTS = 8

_MLP_WIDTHS = (
    "intermediate_size",
    "intermediate_size_mlp",
    "moe_intermediate_size",
    "shared_intermediate_size",
    "shared_expert_intermediate_size",
    "moe_shared_expert_intermediate_size",
    "ffn_dim",
    "ffn_hidden_size",
    "n_inner",
)
_LAYER_INDICES = ("mlp_only_layers", "moe_layers", "full_attn_idxs", "attn_layer_indices")
# Each of these is the index of the first layer of another kind.
_FIRST_OF_A_KIND = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
# The kinds of layer repeat with each of these periods.
_PERIODS = ("decoder_sparse_step", "moe_layer_interval", "attn_layer_period", "expert_layer_period")


class _Settings:
    """Holds a config's values while they change. Names are transformers' common ones, whatever a family calls them."""

    def __init__(self, config: Any) -> None:
        self.values: dict[str, Any] = copy.deepcopy(config.to_dict())
        self._aliases = config.attribute_map
        self.values.pop("quantization_config", None)

    def __getitem__(self, name: str) -> Any:
        return self.values.get(self._aliases.get(name, name))

    def replace(self, name: str, value: Any) -> None:
        """Changes a setting, unless the model does not have it."""
        if self[name] is not None:
            self.values[self._aliases.get(name, name)] = value

    def limit(self, name: str, most: int) -> None:
        """Lowers a setting, which may have a value for each layer."""
        if isinstance(self[name], list):
            self.replace(name, [min(value, most) for value in self[name]])
        elif self[name] is not None:
            self.replace(name, min(self[name], most))


def shrunk_config(config: Any, ways: int = 1, vocabulary: int | None = None) -> Any:
    """Returns the transformers config of a tiny, unquantised model with every kind of layer that `config` has.

    Its heads, MLPs, experts and layers divide over `ways` ranks wherever the real model's do. It keeps the real
    vocabulary unless `vocabulary` is given. An encoder of images or sound keeps its width, and has few layers.
    """
    decoder = config.get_text_config()
    text = _Settings(decoder)
    # Each deepstack level joins a layer of the encoder to one of the decoder. SGLang assumes three in this family.
    levels = 3 if config.model_type == "qwen3_vl_moe" else 1
    _shrink_layers(text, decoder.num_hidden_layers, ways, fewest=max(2, levels))
    _shrink_attention(text, ways)
    _shrink_recurrent_layers(text, ways)
    _shrink_mlps(text, ways)
    if vocabulary is not None:
        _set_vocabulary(text, vocabulary)
    if decoder is config:
        return type(config).from_dict(text.values)

    whole = _Settings(config)
    for name in config.sub_configs:
        part = getattr(config, name, None)
        if part is decoder:
            whole.replace(name, text.values)
        elif part is not None:
            whole.replace(name, _shallow_encoder(part, text["hidden_size"], levels))
    whole.replace("hidden_size", text["hidden_size"])
    if vocabulary is not None:
        _set_vocabulary(whole, vocabulary)
    shrunk = type(config).from_dict(whole.values)
    if has_ambiguous_experts(shrunk):
        shrunk.get_text_config().moe_intermediate_size *= 3  # doubling could make the other matrix square
    return shrunk


def _shrink_layers(settings: _Settings, real: int, ways: int, fewest: int) -> None:
    """Keeps the first layers. Engines work some layers' kinds out from their indices, so none may move."""
    if settings["n_recurrent_layers"]:  # a model that loops over its middle layers counts each part of them
        return
    per_layer = [
        name
        for name, value in settings.values.items()
        if isinstance(value, list) and len(value) == real and _is_about_layers(name)
    ]
    kinds = [repr([settings[name][index] for name in per_layer] + _roles(settings, index)) for index in range(real)]
    least = max(fewest, *(kinds.index(kind) + 1 for kind in kinds), *(settings[name] or 1 for name in _PERIODS))
    # Gemma's last layers may reuse the keys and values of an earlier layer of each kind.
    shared = min(settings["num_kv_shared_layers"] or 0, least)
    counts = (count for count in range(least + shared, real) if count % ways == 0 and kinds[count - 1] == kinds[-1])
    count = next(counts, real)
    if count == real:
        return

    for name in per_layer:
        settings.replace(name, settings[name][:count])
    for name in _LAYER_INDICES:
        settings.replace(name, [index for index in settings[name] or () if index < count])
    overrides = settings["per_layer_config"] or {}
    settings.replace("per_layer_config", {index: own for index, own in overrides.items() if int(index) < count})
    settings.replace("num_hidden_layers", count)
    settings.replace("num_kv_shared_layers", shared)
    settings.limit("max_window_layers", count)
    settings.limit("moe_layer_end_index", count - 1)


def _is_about_layers(name: str) -> bool:
    """Tells a list with a value for each layer from one that only happens to be as long."""
    return name not in _LAYER_INDICES and any(word in name for word in ("layer", "types", "pattern", "_size"))


def _roles(settings: _Settings, index: int) -> list[bool]:
    listed = [index in (settings[name] or ()) for name in _LAYER_INDICES]
    return listed + [index >= (settings[name] or 0) for name in _FIRST_OF_A_KIND]


def _shrink_attention(settings: _Settings, ways: int) -> None:
    """Lowers the number of heads, and the hidden size with it."""
    hidden, heads = settings["hidden_size"], settings["num_attention_heads"]
    if not heads:
        _set_hidden_size(settings, min(hidden, _HIDDEN))
        return
    fewer = min(heads, 2 * ways)
    head_size = settings["head_dim"] or hidden // heads
    for layer in (settings.values, *(settings["per_layer_config"] or {}).values()):
        if kv_heads := layer.get("num_key_value_heads"):
            layer["num_key_value_heads"] = fewer if kv_heads == heads else _kv_heads(kv_heads, heads, fewer, ways)
    if kv_heads := (settings["attn_config"] or {}).get("kv_n_heads"):  # DBRX
        settings["attn_config"]["kv_n_heads"] = _kv_heads(kv_heads, heads, fewer, ways)
    settings.replace("num_attention_heads", fewer)
    settings.limit("q_lora_rank", _HIDDEN)
    if hidden == heads * head_size or not settings["head_dim"]:
        _set_hidden_size(settings, fewer * head_size)
    else:
        _set_hidden_size(settings, min(hidden, math.lcm(_HIDDEN, fewer)))


def _kv_heads(real: int, real_heads: int, heads: int, ways: int) -> int:
    """Keeps queries grouped. Where ranks share a key-value head of the real model, they share one of this model."""
    return real if heads == real_heads else math.gcd(real, ways)


def _set_hidden_size(settings: _Settings, hidden: int) -> None:
    if settings["word_embed_proj_dim"] == settings["hidden_size"]:  # otherwise OPT projects its embeddings
        settings.replace("word_embed_proj_dim", hidden)
    settings.replace("hidden_size", hidden)


def _shrink_recurrent_layers(settings: _Settings, ways: int) -> None:
    """Lowers the number of heads of linear attention and of Mamba."""
    if keys := settings["linear_num_key_heads"]:
        fewer = min(keys, 2 * ways)
        settings.replace("linear_num_value_heads", settings["linear_num_value_heads"] * fewer // keys)
        settings.replace("linear_num_key_heads", fewer)
    settings.limit("mamba_num_heads", 2 * math.lcm(ways, settings["n_groups"] or 1))
    if settings["mamba_n_heads"] and not settings["mamba_d_ssm"]:  # the heads fill a multiple of the hidden size
        inner = settings["mamba_expand"] * settings["hidden_size"]
        settings.replace("mamba_n_heads", inner // settings["mamba_d_head"])
        settings.replace("mamba_n_groups", math.gcd(settings["mamba_n_groups"], settings["mamba_n_heads"]))


def _shrink_mlps(settings: _Settings, ways: int) -> None:
    if mlp := settings["ffn_config"]:  # DBRX
        mlp["ffn_hidden_size"] = min(mlp["ffn_hidden_size"], _MLP_PER_RANK * max(2, ways))
    for name in _MLP_WIDTHS:
        settings.limit(name, _MLP_PER_RANK * max(2, ways))
    for name in ALL_EXPERTS:
        settings.limit(name, math.lcm(_EXPERTS, ways))
    for name in ("num_experts_per_tok", "top_k_experts", "n_group"):
        settings.limit(name, 2)
    settings.limit("topk_group", 1)


def _set_vocabulary(settings: _Settings, vocabulary: int) -> None:
    settings.replace("vocab_size", vocabulary)
    settings.replace("vocab_size_per_layer_input", vocabulary)
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        settings.limit(name, vocabulary - 1)


def _shallow_encoder(config: Any, decoder_hidden: int, layers: int) -> dict[str, Any]:
    settings = _Settings(config)
    for name in ("depth", "num_hidden_layers"):
        settings.limit(name, layers)
    for name in ("deepstack_visual_indexes", "fullatt_block_indexes"):
        settings.replace(name, list(range(min(layers, len(settings[name] or ())))))
    settings.replace("out_hidden_size", decoder_hidden)
    return settings.values
