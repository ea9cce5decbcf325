"""Steers SGLang away from its compiled kernels. Refits are unaffected; generation is slower than it really is.

A .pth file imports this as Python starts, because SGLang reads these variables while it is being imported.
"""

import os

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
    "--sampling-backend=pytorch",
    "--grammar-backend=none",
    "--disable-decode-cuda-graph",
    "--disable-prefill-cuda-graph",
    "--disable-overlap-schedule",
    "--disable-custom-all-reduce",
    "--disable-flashinfer-autotune",
]


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def with_flags(prepare, argv):
        return prepare([*FLAGS, *argv])

    HookRegistry.register("sglang.srt.server_args.prepare_server_args", with_flags, HookType.AROUND)
    # The fused mode needs CUTLASS.
    HookRegistry.register("sglang.srt.layers.dual_gemm.DualGemm._select_mode", lambda *_, **__: None, HookType.REPLACE)
