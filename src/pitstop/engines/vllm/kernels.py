"""Chooses kernels that compute with weights as they were loaded, where the user has left the choice to vLLM."""

from argparse import Namespace

_BLOCK_FP8 = "fp8_block_w8a8"


def choose_kernels(arguments: Namespace, capability: tuple[int, int]) -> None:
    """Fills in vLLM's parsed arguments for a GPU of this compute capability.

    Left to itself, vLLM takes FlashInfer's experts on any GPU but Hopper, and DeepGEMM or Marlin for FP8's linear
    layers. All of them rearrange or requantise the weights.
    """
    kernels = arguments.kernel_config
    if arguments.moe_backend == kernels.moe_backend == "auto":
        kernels.moe_backend = "triton"
    if arguments.linear_backend == kernels.linear_backend == "auto" and capability >= (8, 9):
        linear = "cutlass" if capability >= (9, 0) else "triton"
        kernels.linear_backend_per_quant = {_BLOCK_FP8: linear} | (kernels.linear_backend_per_quant or {})
