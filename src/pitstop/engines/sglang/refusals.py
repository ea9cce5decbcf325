"""Finds the settings and the layers of an SGLang server with which a refit would give wrong results."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pitstop.refit.errors import listing
from pitstop.refit.layout.blocks import BLOCK

_PLACES_EXPERTS = "takes experts out of the places to which a refit writes them"
_KEEPS_CACHE = "can keep what the old weights computed past a refit"
_SPLITS_RANKS = "lets the groups of ranks take a refit at different times"
# Each setting, with its value when it is off, and what it does otherwise.
_SETTINGS: dict[str, tuple[Any, str]] = {
    "enable_eplb": (False, _PLACES_EXPERTS),
    "ep_num_redundant_experts": (0, _PLACES_EXPERTS),
    "init_expert_location": ("trivial", _PLACES_EXPERTS),
    "elastic_ep_backend": (None, _PLACES_EXPERTS),
    "enable_elastic_expert_backup": (False, _PLACES_EXPERTS),
    "enable_paged_experts": (False, _PLACES_EXPERTS),
    "kt_weight_path": (None, _PLACES_EXPERTS),
    "dwdp_size": (1, _PLACES_EXPERTS),
    "enable_hierarchical_cache": (False, _KEEPS_CACHE),
    "enable_lmcache": (False, _KEEPS_CACHE),
    "enable_flexkv": (False, _KEEPS_CACHE),
    "enable_unified_cache_external_linker": (False, _KEEPS_CACHE),
    "radix_cache_backend": (None, _KEEPS_CACHE),
    "enable_mm_global_cache": (False, _KEEPS_CACHE),
    "disaggregation_mode": ("null", _KEEPS_CACHE),
    "enable_dp_attention_local_control_broadcast": (False, _SPLITS_RANKS),
}
_UNQUANTISED = {
    "UnquantizedLinearMethod",
    "UnquantizedEmbeddingMethod",
    "UnquantizedFusedMoEMethod",
    "Fp8KVCacheMethod",
}


def refused_settings(resolved: Mapping[str, Any]) -> list[str]:
    """Describes each refused setting. `resolved` follows SGLang's own decisions, which can turn one on unasked."""
    return [
        f"{name} = {resolved[name]!r} {effect}, so start the server without it"
        for name, (off, effect) in _SETTINGS.items()
        if resolved.get(name) and resolved[name] != off
    ]


def moves_experts(resolved: Mapping[str, Any]) -> bool:
    return any(_PLACES_EXPERTS in cause for cause in refused_settings(resolved))


def refused_layers(model: nn.Module) -> list[str]:
    """Describes the layers whose weights SGLang shuffles or requantises after loading, and cannot put back."""
    layers: dict[str, list[str]] = {}
    for name, layer in model.named_modules():
        if remedy := _shuffled(layer) or _requantised(layer):
            layers.setdefault(remedy, []).append(name)
    return [
        f"SGLang has repacked the weights of {listing(names, 2)} and cannot undo that, so {remedy}"
        for remedy, names in layers.items()
    ]


def _shuffled(layer: nn.Module) -> str | None:
    """Returns what to do instead, if the layer has one of the marks that SGLang leaves as it shuffles."""
    if getattr(getattr(layer, "quant_method", None), "w13_swiglu_interleaved", False):
        return "start the server with SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED=0"
    if getattr(layer, "_gluon_moe_backend", None) is not None or any(
        getattr(weight, "is_shuffled", False) for weight in layer.parameters(recurse=False)
    ):
        return 'start the server with moe_runner_backend = "triton"'
    if getattr(layer, "use_intel_amx_backend", False):
        return "use a GPU or another engine, and not SGLang's AMX kernels"
    return None


def _requantised(layer: nn.Module) -> str | None:
    """Returns what to do instead, unless the layer is unquantised or holds block FP8 as it was loaded."""
    method: Any = getattr(layer, "quant_method", None)
    weights = dict(layer.named_parameters(recurse=False))
    kinds = {kind.__name__ for kind in type(method).__mro__}
    if not (weights and hasattr(method, "process_weights_after_loading")) or kinds & _UNQUANTISED:
        return None
    if type(method).__name__ not in ("Fp8LinearMethod", "Fp8MoEMethod") or method.weight_block_size != [BLOCK, BLOCK]:
        return f"serve the model unquantised, or in FP8 with blocks of {BLOCK} x {BLOCK}"
    if method.use_marlin or any(weight.dtype == torch.float8_e4m3fnuz for weight in weights.values()):
        return "serve the model unquantised, or on a GPU that multiplies in e4m3 without Marlin"
    if "Fp8MoEMethod" in kinds and not method.get_moe_runner_backend(layer).is_triton():
        return 'start the server with moe_runner_backend = "triton"'
    if any(getattr(weight, "format_ue8m0", False) for weight in weights.values()):  # DeepGEMM's, on Blackwell
        return 'start the server with fp8_gemm_backend = "flashinfer_trtllm" or "triton"'
    return None
