"""Steers SGLang away from its compiled kernels. Refits are unaffected; generation is slower than it really is.

A .pth file imports this as Python starts, because SGLang reads these variables while it is being imported.
"""

import contextlib
import os
import sys

for name, value in {
    "SGLANG_FORCE_FUSED_OP_BACKEND": "torch",
    "SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK": "1",
    "SGLANG_ENABLE_JIT_DEEPGEMM": "0",
    "SGLANG_IS_FLASHINFER_AVAILABLE": "false",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",
}.items():
    os.environ.setdefault(name, value)

FLAGS = [
    "--attention-backend=triton",
    "--mm-attention-backend=sdpa",
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
    "--disable-prefill-cuda-graph",
    "--disable-custom-all-reduce",
    "--disable-flashinfer-autotune",
]
if "SGLANG_RIG_OVERLAP" not in os.environ:  # these work too, but take longer to start
    FLAGS += ["--disable-decode-cuda-graph", "--disable-overlap-schedule"]
PAUSE_STATE = "managers.scheduler_components.pause_state.PauseState"


def log_the_pause(_, state):
    """The scheduler's own record of it, for benchmarks."""
    began, ended = state._windows[-1]
    print(f"the scheduler was paused for {ended - began:f} s", flush=True)


def quantise_by_triton(x, codes, scales, group_size, eps, **_):
    """Takes the place of the kernel for FP8's activations, which SGLang would compile with nvcc."""
    from sglang.kernels.ops.quantization.fp8_kernel import _per_token_group_quant_8bit_raw

    _per_token_group_quant_8bit_raw(x, group_size, eps, output_q=codes, output_s=scales)


def convolve_by_triton(*_, **__):
    """Has Mamba's layers take the convolution that SGLang has for other GPUs. It runs once their module is imported."""
    if module := sys.modules.get("sglang.srt.layers.attention.mamba.causal_conv1d"):
        module._HAS_CONV1D_KERNEL = False


def mix_ungated_experts(mix, layer, hidden, chosen, settings):
    """Gives SGLang's torch experts the squared ReLU of Nemotron-H, and the scale that Triton's would apply."""
    if settings.activation != "relu2":
        return mix(layer, hidden, chosen, settings)
    weights, experts, _ = chosen
    inner = (layer.w13_weight[experts] @ hidden[:, None, :, None]).relu().square()
    mixed = ((layer.w2_weight[experts] @ inner)[..., 0] * weights[..., None]).sum(1)
    scale = 1 if layer.should_fuse_routed_scaling_factor_in_topk else settings.routed_scaling_factor
    return (mixed * scale).to(hidden.dtype)


def without_pynccl(_, group, *__, **___):
    """Leaves a group to torch's collectives if this machine's NCCL is too old for SGLang's own binding."""
    if group.pynccl_comm and not group.pynccl_comm.available:
        group.pynccl_comm = None


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def with_flags(prepare, argv):
        return prepare([*FLAGS, *argv])

    HookRegistry.register("sglang.srt.server_args.prepare_server_args", with_flags, HookType.AROUND)
    HookRegistry.register(f"sglang.srt.{PAUSE_STATE}.resume", log_the_pause, HookType.AFTER)
    quantiser = "sglang.kernels.ops.quantization.fp8_kernel._run_per_token_group_quant_8bit_kernel"
    HookRegistry.register(quantiser, quantise_by_triton, HookType.REPLACE)
    # Torch's rotary embedding cannot also store the keys.
    fuses = "sglang.srt.layers.rotary_embedding.base.RotaryEmbedding.can_fuse_kv_store"
    HookRegistry.register(fuses, lambda *_: False, HookType.REPLACE)
    mixes = "sglang.srt.layers.moe.fused_moe_native.moe_forward_native"
    HookRegistry.register(mixes, mix_ungated_experts, HookType.AROUND)
    if "SGLANG_RIG_ONE_GPU" in os.environ:  # all ranks share the first GPU, and NCCL takes each for another machine's
        from tests.rigs.sglang.sglang_cpu_rig.parallel import mix_own_experts

        HookRegistry.register(mixes, mix_own_experts, HookType.AROUND)
        HookRegistry.register(
            "sglang.srt.distributed.parallel_state.GroupCoordinator.__init__", without_pynccl, HookType.AFTER
        )
        os.environ.update(NCCL_HOSTID=f"sglang-{os.getpid()}", NCCL_IB_DISABLE="1")
        choose = "sglang.srt.utils.device.maybe_reindex_device_id"
        HookRegistry.register(choose, lambda _: contextlib.nullcontext(0), HookType.REPLACE)
    loads = "sglang.srt.model_executor.model_runner.ModelRunner.load_model"
    HookRegistry.register(loads, convolve_by_triton, HookType.AFTER)
    # The fused mode needs CUTLASS.
    HookRegistry.register("sglang.srt.layers.dual_gemm.DualGemm._select_mode", lambda *_, **__: None, HookType.REPLACE)
