"""Prints the kernels that an engine's own logic takes on several GPUs, by itself and with Pitstop's flags.

    ENGINE_PYTHON -m tests.support.kernel_choice vllm|sglang

Only the facts of the machine are made up: its compute capability, and that FlashInfer and DeepGEMM are installed.
"""

import argparse
import json
import sys
from contextlib import ExitStack
from types import SimpleNamespace
from unittest import mock

import torch

CAPABILITIES = [(8, 9), (9, 0), (10, 0), (12, 0)]


def patch_everywhere(stack, package, **values):
    """Modules import these by name, so each has its own reference."""
    for module in [module for name, module in sys.modules.items() if name.startswith(package)]:
        for name in values.keys() & vars(module).keys():
            stack.enter_context(mock.patch.object(module, name, values[name]))


def vllm(capability, choose):
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.fused_moe import config as moe
    from vllm.model_executor.layers.fused_moe.activation import MoEActivation
    from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized
    from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym, kFp8Static128BlockSym
    from vllm.platforms import PlatformEnum, current_platform
    from vllm.platforms.interface import DeviceCapability
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from pitstop.engines.vllm import repacking
    from pitstop.engines.vllm.kernels import choose_kernels

    fp8.backend_to_kernel_cls(fp8.Fp8MoeBackend.FLASHINFER_TRTLLM)  # imports them, so that they are patched below
    unquantized.backend_to_kernel_cls(unquantized.UnquantizedMoeBackend.FLASHINFER_TRTLLM)
    arguments, config = make_arg_parser(FlexibleArgumentParser()).parse_args([]), VllmConfig()
    if choose:
        choose_kernels(arguments, capability)
    config.kernel_config, config.model_config = arguments.kernel_config, mock.Mock(dtype=torch.bfloat16)
    experts = moe.FusedMoEConfig(
        *(128, 8, 2048, 768, 128, 128, MoEActivation.SILU, "cuda", moe.RoutingMethodType.Renormalize),
        moe_parallel_config=moe.FusedMoEParallelConfig.make_no_parallel(),
        in_dtype=torch.bfloat16,
        moe_backend=config.kernel_config.moe_backend,
    )
    keys = kFp8Static128BlockSym, kFp8Dynamic128Sym
    machine = {
        "_enum": PlatformEnum.CUDA,
        "get_device_capability": classmethod(lambda *_, **__: DeviceCapability(*capability)),
        "supports_fp8": classmethod(lambda _: True),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(type(current_platform), **machine))
        stack.enter_context(set_current_vllm_config(config))
        since_hopper = dict.fromkeys(["is_deep_gemm_supported", "is_deep_gemm_e8m0_used"], lambda: capability >= (9, 0))
        patch_everywhere(stack, "vllm", has_flashinfer_trtllm_fused_moe=lambda: True, **since_hopper)
        patch_everywhere(stack, "vllm", CUTLASS_BLOCK_FP8_SUPPORTED=capability >= (9, 0))
        kernel = linear.init_fp8_linear_kernel(*keys[::-1], torch.bfloat16, torch.bfloat16, (4096, 2048))
        return {
            "experts": unquantized.select_unquantized_moe_backend(experts)[0].name,
            "fp8 experts": fp8.select_fp8_moe_backend(experts, *keys)[0].name,
            "fp8 linear": type(kernel).__name__,
            "refused": bool(repacking._cause_in_fp8_kernel(None, kernel)),
        }


def sglang(capability, choose):
    from sglang.srt.arg_groups import overrides
    from sglang.srt.arg_groups.model_overrides import qwen3_moe
    from sglang.srt.layers import deep_gemm_wrapper
    from sglang.srt.layers.quantization import fp8_utils
    from sglang.srt.runtime_context import override_platform
    from sglang.srt.server_args import ServerArgs

    from pitstop.engines.common.translate import flags_of
    from pitstop.engines.sglang import kernels

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    facts = {f"is_sm{major}0": capability[0] == major for major in (9, 10, 12)} | {"is_blackwell": capability[0] >= 10}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(kernels, "find_spec"))
        flags = flags_of(kernels.kernel_flags([], capability)) if choose else []
        arguments = ServerArgs.from_cli_args(parser.parse_args(["--model-path", "unused", *flags]))
        arguments._quantization_explicitly_unset, arguments.moe_a2a_backend = False, "none"  # as it resolves them
        stack.enter_context(override_platform(**facts))
        stack.enter_context(mock.patch.object(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", capability >= (9, 0)))
        stack.enter_context(mock.patch.object(fp8_utils, "get_exec", lambda: mock.Mock(kernel=arguments)))
        patch_everywhere(stack, fp8_utils.__name__, is_flashinfer_available=lambda: True)
        patch_everywhere(stack, fp8_utils.__name__, check_deterministic_block_fp8_backend=lambda: None)
        deepseek = SimpleNamespace(hf_config=SimpleNamespace(architectures=["DeepseekV3ForCausalLM"]))
        deepseek.hf_config.quantization_config = {"quant_method": "fp8"}
        stack.enter_context(mock.patch.object(overrides, "model_config_of", lambda _: deepseek))
        chosen = {
            "experts": qwen3_moe._qwen3_moe_family_overrides(arguments, SimpleNamespace(architectures=["Qwen3Moe"])),
            "fp8 experts": overrides._deepseek_moe_quant_resolution(arguments),
        }
        fp8_utils.initialize_fp8_gemm_config()
        found = {name: each.get("moe_runner_backend", arguments.moe_runner_backend) for name, each in chosen.items()}
        return found | {"fp8 linear": fp8_utils.dispatch_w8a8_block_fp8_linear([128, 128]).__name__}


if __name__ == "__main__":
    engine = {"vllm": vllm, "sglang": sglang}[sys.argv[1]]
    print(json.dumps({f"{a}.{b}": [engine((a, b), choose) for choose in (False, True)] for a, b in CAPABILITIES}))
