"""Block-FP8 kernels in plain torch. They hold weights as CUTLASS and Triton do, and leave activations unquantised."""

from vllm_cpu_rig.kernels import mix_experts
from vllm_cpu_rig.parallel import with_own_experts


def install():
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.kernels.linear.scaled_mm.BlockScaledMMLinearKernel import Fp8BlockScaledMMLinearKernel
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.quantization import fp8
    from vllm.platforms import PlatformEnum

    class TorchLinear(Fp8BlockScaledMMLinearKernel):
        apply_input_quant = False

        @classmethod
        def is_supported(cls, compute_capability=None):
            return True, None

        def apply_block_scaled_mm(self, A, B, As, Bs):
            return A @ dequantised(B, Bs, A.dtype).T

    class TorchExperts(CPUExpertsFp8):
        @with_own_experts
        def apply(self, output, hidden_states, w1, w2, topk_weights, topk_ids, activation, **_):
            matrices = (dequantised(*pair, output.dtype) for pair in ((w1, self.w1_scale), (w2, self.w2_scale)))
            mix_experts(output, hidden_states, *matrices, None, None, topk_weights, topk_ids, activation.value, "", 0)

    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [TorchLinear]
    fp8.select_fp8_moe_backend = lambda **_: (Fp8MoeBackend.TRITON, TorchExperts)


def dequantised(weight, scales, dtype):
    each = scales.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return (weight.float() * each[..., : weight.shape[-2], : weight.shape[-1]]).to(dtype)
