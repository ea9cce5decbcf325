"""Sizes an engine's KV cache so that the engine stays within its share of a GPU.

The sizes follow from the model and the GPU's capacity. What is free at the moment depends on whether the trainer has
started yet, so it plays no part.
"""

import logging
import math
import statistics
from pathlib import Path
from typing import Any

import torch

from pitstop.errors import InputError
from pitstop.messages import EngineSpec, LoraSpec
from pitstop.models.huggingface import context_of, in_experts, layer_configs, meta_model
from pitstop.models.quantization import Shapes, bytes_saved
from pitstop.models.same_model import config_of
from pitstop.models.size import mlp_width, tower_bytes
from pitstop.models.source import is_quantised
from pitstop.models.storage import stored_tensors
from pitstop.refit.model.huggingface import destinations

log = logging.getLogger("pitstop")
GIB = 2**30
OUTSIDE_TORCH = 5 * GIB // 4  # a process's CUDA context, its kernels and its recorded graphs
ROWS, BATCH_TOKENS = 512, 8192  # of one forward pass of a whole replica, where an engine shares its GPU
_BYTES_PER_LOGIT = 24  # sampling holds several copies of a batch's logits, most of them in float32
LEAST_CACHE = GIB // 4
_CONTEXT_SLACK = 16  # tokens; SGLang and vLLM score only what is a few tokens short of their context
_CONTEXT_STEP = 256  # so that runs which differ a little share an engine's compile cache


def shares_a_gpu(spec: EngineSpec) -> bool:
    return bool(spec.gpus) and spec.gpu_share < 1


def context_for(spec: EngineSpec) -> int | None:
    """Returns the context to start an engine with, if the run needs less than the model allows."""
    if not spec.context:
        return None
    context = math.ceil((spec.context + _CONTEXT_SLACK) / _CONTEXT_STEP) * _CONTEXT_STEP
    return context if context < (context_of(text_config(spec)) or 0) else None


def cache_bytes(spec: EngineSpec, budget: float, rows: int, batch_tokens: int, key: str) -> int:
    """Returns what is left of a rank's `budget` after its weights and a forward pass of that many rows and tokens.

    `key` is the engine's own setting for the size of its cache.
    """
    weights = _weight_bytes(spec)
    working = working_bytes(text_config(spec), spec.tp, _itemsize(spec), rows, batch_tokens)
    working += tower_bytes(config_of(spec.model), _itemsize(spec), batch_tokens) if spec.tower else 0
    if (room := int(budget) - weights - working) < LEAST_CACHE:
        raise InputError(
            f"the engine's share of its GPU, {budget / GIB:.1f} GiB, leaves no room for a KV cache beside "
            f"{weights / GIB:.1f} GiB of weights and {working / GIB:.1f} GiB to work in. Lower its batch in "
            f"engine.args, use fewer replicas or more GPUs, or choose the cache's size with engine.args.{key}"
        )
    if spec.staged_copy and room - weights >= LEAST_CACHE:
        room -= weights
    log.info("of the engine's %.1f GiB on each GPU, %.1f GiB are for the KV cache", budget / GIB, room / GIB)
    return room


def working_bytes(config: Any, tp: int, itemsize: int, rows: int, batch_tokens: int) -> int:
    """Returns what a rank needs beside its weights and its cache, for a forward pass of that many rows and tokens."""
    inner = max(map(mlp_width, layer_configs(config)))
    activations = batch_tokens * itemsize * (12 * config.hidden_size + 4 * inner // tp)
    return OUTSIDE_TORCH + activations + rows * config.vocab_size * _BYTES_PER_LOGIT


def adapter_bytes(lora: LoraSpec | None, itemsize: int) -> int:
    """Returns the most that an adapter takes of a rank: thrice its size in fused layers, and a staged copy."""
    return 4 * lora.parameters * itemsize if lora else 0


def token_bytes(spec: EngineSpec) -> int:
    return token_bytes_of(text_config(spec), spec.tp, _itemsize(spec))


def token_bytes_of(config: Any, tp: int, itemsize: int, latents: bool = True) -> int:
    """Returns what a token takes of a rank's cache. A window or a compressed cache can only make it less."""
    per_layer = statistics.fmean(_cached_values(layer, tp, latents) for layer in layer_configs(config))
    return max(1, round(len(_attending(config)) * per_layer) * itemsize)


def state_bytes(spec: EngineSpec) -> int:
    return state_bytes_of(text_config(spec), spec.tp, _itemsize(spec))


def state_bytes_of(config: Any, tp: int, itemsize: int) -> int:
    """Returns what a rank keeps of a sequence for gated delta nets or Mamba-2, or 0 for a model with neither.

    Each such layer has the last inputs of its convolution, and a matrix in float32 for each head.
    """
    if heads := getattr(config, "linear_num_value_heads", None):
        groups, keys, values = config.linear_num_key_heads, config.linear_key_head_dim, config.linear_value_head_dim
        taps = config.linear_conv_kernel_dim
    elif heads := getattr(config, "linear_num_heads", None):  # Kimi's
        groups, keys, values, taps = (
            heads,
            config.linear_head_dim,
            config.linear_head_dim,
            config.linear_conv_kernel_dim,
        )
    elif heads := getattr(config, "mamba_num_heads", None):
        groups, keys, values, taps = config.n_groups, config.ssm_state_size, config.mamba_head_dim, config.conv_kernel
    else:
        return 0
    layer = taps * (2 * groups * keys + heads * values) * itemsize + 4 * heads * keys * values
    return config.layer_types.count("linear_attention") * layer // tp


def held_share(config: Any, context: int) -> float:
    """Returns how much of one sequence's tokens a cache holds, if it keeps for each layer only what that attends to."""
    window = getattr(config, "sliding_window", None) or context
    held = {"sliding_attention": min(context, window + 2 * BATCH_TOKENS)}  # two batches at once
    return statistics.fmean([held.get(kind, context) for kind in _attending(config)] or [0]) / context


def has_recurrent_layers(spec: EngineSpec) -> bool:
    layers = getattr(text_config(spec), "layer_types", None) or ()
    return not set(layers) <= {"full_attention", "sliding_attention", "chunked_attention"}


def text_config(spec: EngineSpec) -> Any:
    return config_of(spec.model).get_text_config()


def _attending(config: Any) -> list[str]:
    """Returns the kind of each layer that keeps keys and values."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return [kind for kind in kinds if kind not in ("linear_attention", "conv", "moe", "mlp")]


def _cached_values(layer: Any, tp: int, latents: bool) -> int:
    """Returns how many numbers a layer keeps of a token on one rank."""
    if latent := getattr(layer, "kv_lora_rank", None):
        if latents:  # MLA keeps one latent and one rotary key, on every rank
            return latent + layer.qk_rope_head_dim
        return layer.num_attention_heads // tp * (layer.qk_rope_head_dim + layer.qk_nope_head_dim + layer.v_head_dim)
    if not hasattr(layer, "num_attention_heads"):  # it has only a recurrent state
        return 0
    heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
    size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
    return 2 * max(1, heads // tp) * size


def _itemsize(spec: EngineSpec) -> int:
    return getattr(torch, spec.dtype).itemsize


def _weight_bytes(spec: EngineSpec) -> int:
    shapes = {name: tensor.shape for name, tensor in stored_tensors(Path(spec.model)).items()}
    if not is_quantised(Path(spec.model)):  # an engine loads no MTP layer, and Qwen3.5's tower only for images
        shapes = {name: shapes[name] for name in destinations(meta_model(config_of(spec.model), spec.tower), shapes)}
    experts = {name: shape for name, shape in shapes.items() if in_experts(name)}

    def size(some: Shapes) -> int:
        return sum(map(math.prod, some.values())) * _itemsize(spec) - (bytes_saved(some) if spec.quantization else 0)

    return spec.layout.weight_bytes(size(shapes), size(experts)) + adapter_bytes(spec.lora, _itemsize(spec))
