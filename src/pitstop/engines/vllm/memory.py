"""Tells vLLM how much memory to take."""

from argparse import Namespace

from pitstop.engines.serving.memory import cache_bytes, context_for, shares_a_gpu
from pitstop.protocols import EngineSpec

_ROWS, _BATCH_TOKENS = 512, 8192


def fit_memory(arguments: Namespace, spec: EngineSpec) -> None:
    """Fills in the sizes that the user has left open.

    Left to itself, vLLM sizes its cache by how free memory falls while it starts, and so counts a trainer's as its own.
    """
    arguments.max_model_len = arguments.max_model_len or context_for(spec)
    if shares_a_gpu(spec) and not (arguments.kv_cache_memory_bytes or arguments.num_gpu_blocks_override):
        from vllm.platforms import current_platform

        arguments.max_num_seqs = rows = arguments.max_num_seqs or _ROWS
        arguments.max_num_batched_tokens = tokens = arguments.max_num_batched_tokens or _BATCH_TOKENS
        budget = arguments.gpu_memory_utilization * current_platform.get_device_total_memory(spec.gpus[0])
        arguments.kv_cache_memory_bytes = cache_bytes(spec, budget, rows, tokens, "kv_cache_memory_bytes")
