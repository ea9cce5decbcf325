"""Finds the layers that vLLM rearranged after loading. Writing to them as its loader does would be wrong.

Only what is known to be left alone is allowed, so a new kernel is refused until someone has looked at it.
"""

from typing import Any

from torch import nn
from vllm.model_executor.layers.attention import Attention, is_deferred_attention_layer
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEExperts
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

from pitstop.refit.errors import RefitError, listing

_PLAIN_EXPERTS = ("TRITON", "BATCHED_TRITON", "CPU")


def check_not_repacked(model: nn.Module) -> None:
    if hasattr(model, "process_weights_after_loading"):
        raise RefitError(f"vLLM changes the weights of {type(model).__name__} after loading; use another engine")
    causes = {name: cause for name, module in model.named_modules() if (cause := _cause(module))}
    if causes:
        raise RefitError(
            f"a refit cannot write {listing(causes, 4)} in place, because vLLM repacks them after loading: "
            + "; ".join(dict.fromkeys(causes.values()))
        )


def _cause(layer: Any) -> str | None:
    if is_deferred_attention_layer(layer):
        plain = type(layer).process_weights_after_loading is Attention.process_weights_after_loading
        if not plain or getattr(layer.impl, "sinks", None) is not None:
            return f"{type(layer).__name__} keeps copies of weights, so use another engine"
    method = getattr(layer, "quant_method", None)
    if not isinstance(method, QuantizeMethodBase):
        return None
    if type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod):
        # The CPU build hands a weight to its kernel and leaves an empty one, or packs a convolution's where it lies.
        if not layer.weight.numel() or hasattr(layer, "_cpu_unpacked_conv_weight"):
            return "this build's kernels hold their own weights, so use the CUDA build or another engine"
        return None
    if type(method) is UnquantizedFusedMoEMethod:
        if method.unquantized_backend.name in _PLAIN_EXPERTS:
            kernel = type(method.moe_kernel.fused_experts)
            if kernel.process_weights_after_loading is FusedMoEExperts.process_weights_after_loading:
                return None
        return f'the {method.unquantized_backend.name} experts have their own layout, so set moe_backend = "triton"'
    return f"they use {type(method).__name__}, so serve the model unquantised"
