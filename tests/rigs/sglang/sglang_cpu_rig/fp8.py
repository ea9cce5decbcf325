"""Block-FP8 kernels in plain torch. They hold the weights as Triton's do, and leave activations unquantised."""

from types import SimpleNamespace

import torch
from torch.nn import functional


def install():
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.models.deepseek_common import deepseek_weight_loader

    fp8.Fp8LinearMethod.apply = multiply
    fp8.Fp8MoEMethod.apply = mix_experts
    # MLA's absorbed matrices are then in bfloat16, as on a GPU.
    deepseek_weight_loader.block_quant_to_tensor_quant = lambda w, scales, _: (
        dequantised(w, scales, torch.bfloat16),
        1.0,
    )


def multiply(_, layer, x, bias=None):
    return functional.linear(x, dequantised(layer.weight, layer.weight_scale_inv, x.dtype), bias)


def mix_experts(method, layer, dispatch_output):
    from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    x = dispatch_output.hidden_states
    plain = SimpleNamespace(
        num_experts=layer.num_experts,
        w13_weight=dequantised(layer.w13_weight, layer.w13_weight_scale_inv, x.dtype),
        w2_weight=dequantised(layer.w2_weight, layer.w2_weight_scale_inv, x.dtype),
    )
    return StandardCombineInput(moe_forward_native(plain, x, dispatch_output.topk_output, method.moe_runner_config))


def dequantised(weight, scales, dtype):
    each = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return (weight.float() * each[..., : weight.shape[-2], : weight.shape[-1]]).to(dtype)
