"""Prepares an engine's device, and fits its KV cache to its share of that device."""

import math

import torch

from pitstop.engines.common.memory import OUTSIDE_TORCH, cache_bytes, shares_a_gpu, text_config
from pitstop.engines.serving.args import Args
from pitstop.engines.serving.model import Runner
from pitstop.messages import EngineSpec
from pitstop.refit.ops.memory import free_bytes


def use_device(spec: EngineSpec, rank: int) -> torch.device:
    """Selects and returns the device of one of the engine's ranks."""
    if not spec.gpus:
        return torch.device("cpu")
    device = torch.device("cuda", spec.gpus[rank])
    torch.cuda.set_device(device)
    _limit_memory(spec, device)
    # cuDNN's attention plans again for every new length, and decoding meets one at each step.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return device


def sized_args(spec: EngineSpec, runner: Runner) -> Args:
    """Returns the engine's arguments, with `cache_mb` filled in if it is on a GPU."""
    if (args := Args.model_validate(spec.args)).cache_mb or not spec.gpus:
        return args
    context, device = spec.context or runner.context or 0, runner.device
    total = torch.cuda.get_device_properties(device).total_memory
    if shares_a_gpu(spec):
        room = cache_bytes(spec, spec.gpu_share * total, args.max_running, args.max_prefill_tokens, "cache_mb")
        # New prompts may have a cache of their own until they join the batch, and moving rows copies a layer at a time.
        room -= min(max(args.max_prefill_tokens, context) * runner.token_bytes, room // 2)
        layers = text_config(spec).num_hidden_layers
        room = room * layers // (layers + 2)
    else:
        longest = runner.cache_tokens(1, context) * runner.token_bytes
        room = min(max(total // 5, longest), free_bytes(device) * 3 // 4)
    return args.model_copy(update={"cache_mb": math.ceil(room / 2**20)})


def _limit_memory(spec: EngineSpec, device: torch.device) -> None:
    """Makes torch reuse what it has cached before it takes more than the engine's share."""
    if shares_a_gpu(spec) and not Args.model_validate(spec.args).cache_mb:
        outside = OUTSIDE_TORCH / torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(max(spec.gpu_share - outside, outside), device)
