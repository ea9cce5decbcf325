"""Runs early in each of vLLM's processes."""

import os

from vllm.platforms.cpu import CpuPlatform

from vllm_cpu_rig import fp8, kernels

_configure = CpuPlatform.check_and_update_config


def register():
    kernels.install()
    fp8.install()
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
