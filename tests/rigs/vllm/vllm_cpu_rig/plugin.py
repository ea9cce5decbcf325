"""Runs early in each of vLLM's processes."""

import contextlib
import os
from unittest import mock

import torch
from vllm.config import VllmConfig
from vllm.platforms.cpu import CpuPlatform

from vllm_cpu_rig import fp8, kernels, parallel

_configure = CpuPlatform.check_and_update_config


def register():
    kernels.install()
    fp8.install()
    VllmConfig._verify_aux_output_compatibility = lambda config: None  # see routing.py
    parallel.install()
    if "VLLM_RIG_OVERLAP" in os.environ:
        _allow_overlap()
    CpuPlatform.pre_register_and_update = staticmethod(_set_defaults)
    CpuPlatform.check_and_update_config = staticmethod(_configure_for_quick_starts)


def _set_defaults(parser=None):
    if parser:
        parser.set_defaults(
            enforce_eager=True,
            compilation_config='{"custom_ops": ["none"]}',
            kv_cache_memory_bytes=512 << 20,
            block_size=32,
        )


def _configure_for_quick_starts(config):
    """vLLM spawns its CPU workers in order to bind their threads. Nothing is bound here, and a fork imports nothing."""
    _configure(config)
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
    config.scheduler_config.async_scheduling = "VLLM_RIG_OVERLAP" in os.environ
    if config.aux_output_config.enabled:
        config.parallel_config.worker_cls = "vllm_cpu_rig.routing.Worker"


def _allow_overlap():
    """Lets asynchronous scheduling, and seeded prompts that take several passes, run without CUDA."""
    from vllm.v1.worker import cpu_model_runner, gpu_model_runner

    torch.cuda.Stream = torch.cuda.Event = torch.Event = torch.cuda.current_stream = _Idle
    torch.cuda.stream = contextlib.nullcontext
    cpu_model_runner._torch_cuda_wrapper = contextlib.nullcontext
    keep_books = gpu_model_runner.GPUModelRunner._bookkeeping_sync

    def without_generators(runner, *arguments):  # it would rewind them, which a CPU's cannot do
        with mock.patch.object(runner.input_batch, "generators", {}):
            return keep_books(runner, *arguments)

    gpu_model_runner.GPUModelRunner._bookkeeping_sync = without_generators


class _Idle:
    """Stands for a stream or an event, on which there is never anything to wait for."""

    def __init__(self, *_, **__):
        pass

    record = synchronize = wait_stream = __init__
