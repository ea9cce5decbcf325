"""Sorts what vLLM does to a model after loading it: a refit repeats some steps, and refuses the layers of others.

A kernel may take a layer's weights into a layout of its own, and writing to them as the loader does would be wrong.
Only kernels that are known to leave them alone are allowed, so a new one is refused until someone has looked at it.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
from vllm.model_executor.kernels.linear.scaled_mm.deep_gemm import DeepGemmFp8BlockScaledMMKernel
from vllm.model_executor.layers.attention import Attention, MLAAttention, is_deferred_attention_layer
from vllm.model_executor.layers.attention.mm_encoder_attention import MMEncoderAttention
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.quantization.fp8 import Fp8KVCacheMethod, Fp8LinearMethod, Fp8MoEMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.blocks import BLOCK
from pitstop.refit.model.derived import DerivedWeights, Step

_PLAIN_EXPERTS = ("TRITON", "BATCHED_TRITON", "CPU")
_OWN_WEIGHTS = "this build's kernels hold their own weights, so use the CUDA build or another engine"
_ONLY_BLOCKS = f"serve the model unquantised, or in FP8 with blocks of {BLOCK} x {BLOCK}"


def derived_weights(model: nn.Module, dtype: torch.dtype) -> DerivedWeights:
    """Returns what a refit must refresh, or raises RefitError if it could not leave the model right."""
    causes = {name: cause for name, module in model.named_modules() if (cause := _cause(module))}
    if causes:
        raise RefitError(
            f"a refit cannot write {listing(causes, 4)} in place, because vLLM repacks them after loading: "
            + "; ".join(dict.fromkeys(causes.values()))
        )
    derived = DerivedWeights(model, _steps(model, dtype))
    if derived.idle:  # such a step may note that it has run, and then leave its results stale
        raise RefitError(f"vLLM's step after loading {listing(derived.idle, 4)} cannot be repeated; use another engine")
    return derived


def _steps(model: Any, dtype: torch.dtype) -> Iterator[Step]:
    """Yields the steps that follow the kernels' own, in vLLM's order."""
    for name, layer in model.named_modules():
        if is_deferred_attention_layer(layer):
            known = any(_inherits(layer, base) for base in (Attention, MLAAttention, MMEncoderAttention))
            # Only its backend's part can involve weights, as FlashInfer's float32 copy of the sinks does.
            owner = layer.impl if _inherits(layer, Attention) else layer
            yield Step(name, layer, functools.partial(owner.process_weights_after_loading, dtype), opaque=not known)
    if hasattr(model, "process_weights_after_loading"):
        yield Step(type(model).__name__, model, model.process_weights_after_loading, opaque=True)


def _cause(layer: Any) -> str | None:
    method = getattr(layer, "quant_method", None)
    if not isinstance(method, QuantizeMethodBase) or type(method) is Fp8KVCacheMethod:
        return None
    if type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        # The CPU build hands a weight to its kernel and leaves an empty one, or packs a convolution's where it lies.
        return _OWN_WEIGHTS if not layer.weight.numel() or hasattr(layer, "_cpu_unpacked_conv_weight") else None
    if type(method) is UnquantizedFusedMoEMethod:
        return _cause_in_experts(method, method.unquantized_backend.name)
    if type(method) not in (Fp8LinearMethod, Fp8MoEMethod) or method.weight_block_size != [BLOCK, BLOCK]:
        return f"they use {type(method).__name__}, so {_ONLY_BLOCKS}"
    if any(weight.dtype == torch.float8_e4m3fnuz for weight in layer.parameters()):
        return "this GPU has another FP8 format, so serve the model unquantised"
    if type(method) is Fp8MoEMethod:
        return _OWN_WEIGHTS if method.fp8_backend.name == "CPU" else _cause_in_experts(method, method.fp8_backend.name)
    return _cause_in_fp8_kernel(layer, method.fp8_linear)


def _cause_in_experts(method: Any, backend: str) -> str | None:
    if backend in _PLAIN_EXPERTS and _inherits(method.moe_kernel.fused_experts, FusedMoEExperts):
        return None
    return f'the {backend} experts have their own layout, so set moe_backend = "triton"'


def _cause_in_fp8_kernel(layer: Any, kernel: Any) -> str | None:
    kernel = getattr(kernel, "fallback", kernel)  # FlashInfer's kernel for few rows leaves the weights to DeepGEMM's
    if type(kernel) is DeepGemmFp8BlockScaledMMKernel:
        plain = not kernel.use_deep_gemm_e8m0 and layer.weight_scale_inv.dtype == torch.float32
    else:
        plain = _inherits(kernel, Fp8BlockScaledMMLinearKernel)
    if plain:
        return None
    return f'{type(kernel).__name__} has its own layout or scales, so set linear_backend = "cutlass" or "triton"'


def _inherits(part: Any, base: Any) -> bool:
    """Says whether a layer or a kernel does after loading just what `base` does."""
    return type(part).process_weights_after_loading is base.process_weights_after_loading
