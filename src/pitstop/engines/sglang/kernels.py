"""Chooses kernels that compute with weights as they were loaded, where the user has left the choice to SGLang."""

from importlib.util import find_spec

from pitstop.engines.common.translate import Args, flags_of

_NEED_OTHER_EXPERTS = ("--moe-a2a-backend", "--quantization", "--lora-backend")


def kernel_flags(args: Args, capability: tuple[int, int]) -> dict[str, str]:
    """Returns flags for a GPU of this compute capability. The user's `args` come after them, and so override them.

    On Blackwell, SGLang takes TensorRT-LLM's experts, and DeepGEMM for FP8's linear layers. The first rearrange the
    weights, and the second requantises them.
    """
    flags = {}
    if not any(flag.startswith(_NEED_OTHER_EXPERTS) for flag in flags_of(args)):
        flags["moe_runner_backend"] = "triton"
    if capability[0] == 10:
        flags["fp8_gemm_backend"] = "flashinfer_trtllm" if find_spec("flashinfer") else "triton"
    return flags
