"""Runs an engine's server with a fault in it: `python -m tests.support.faulty_engine MODULE SPEC`.

While the file that FAULT_FILE names exists, the last rank raises as it builds or runs a layer. SGLang cannot hook the
method that FAULT_HOOK names, as on a version that has renamed it. With FAULT_REPACK, it repacks its embeddings
around each update, as it does TensorRT-LLM's experts. With FAULT_STEP, vLLM's Llama has a step after loading
that notes that it has run. With FAULT_HTTP, SGLang's HTTP server raises as it starts.
"""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import torch.distributed as dist
from torch.nn.modules import module


def strike(*_):
    last = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
    if last and Path(os.environ["FAULT_FILE"]).exists():
        raise FloatingPointError("the first cause")


class WithFaultyRanks(subprocess.Popen):
    def __init__(self, argv, *more, **options):
        if "pitstop.engines.megatron.rank" in argv:
            argv = [*argv[:3], "tests.support.faulty_engine", *argv[3:]]
        super().__init__(argv, *more, **options)


def fail_to_hook(method):
    from sglang.srt.plugins.hook_registry import HookRegistry

    apply = HookRegistry._apply_target
    HookRegistry._apply_target = lambda target, hooks: apply(target.replace(method, "renamed"), hooks)


def fail_as_http_starts():
    from sglang.srt.entrypoints.openai.serving_completions import OpenAIServingCompletion

    def fail(*_, **__):
        raise FloatingPointError("the first cause")

    OpenAIServingCompletion.__init__ = fail


def repack_by_negating():
    from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod as Method

    Method.use_flashinfer_trtllm_moe = True
    Method.process_weights_after_loading = Method.restore_weights_before_loading = lambda _, it: it.weight.data.neg_()


def derive_only_once():
    from vllm.model_executor.models.llama import LlamaForCausalLM

    def step(model):
        if not hasattr(model, "transposed"):
            model.transposed = model.lm_head.weight.T.contiguous()

    LlamaForCausalLM.process_weights_after_loading = step


if "FAULT_STEP" in os.environ:
    derive_only_once()
if "FAULT_REPACK" in os.environ:
    repack_by_negating()
if "FAULT_FILE" in os.environ:  # here, so that a process that multiprocessing spawns has it too
    module.register_module_parameter_registration_hook(strike)
    module.register_module_forward_pre_hook(strike)
if "FAULT_HTTP" in os.environ:
    fail_as_http_starts()
if "FAULT_HOOK" in os.environ:
    fail_to_hook(os.environ["FAULT_HOOK"])

if __name__ == "__main__":
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # or each of its processes would import it again
    subprocess.Popen = WithFaultyRanks
    runpy.run_module(sys.argv.pop(1), run_name="__main__")
