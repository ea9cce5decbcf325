"""Tells SGLang how much memory to take."""

from typing import Any

import torch

from pitstop.engines.common.flags import flags_of
from pitstop.engines.serving.memory import cache_bytes, context_for, has_recurrent_layers, shares_a_gpu, token_bytes
from pitstop.protocols import EngineSpec

_ROWS, _BATCH_TOKENS = 512, 8192
_SIZES = ("--mem-fraction-static", "--max-total-tokens")


def memory_flags(spec: EngineSpec) -> dict[str, Any]:
    """Returns the sizes that apply unless the user gives others.

    SGLang's own fraction is of what is free when it starts, which depends on how far a trainer on its GPU has come.
    """
    flags: dict[str, Any] = {"context_length": context} if (context := context_for(spec)) else {}
    if shares_a_gpu(spec) and not any(flag.startswith(_SIZES) for flag in flags_of(spec.args)):
        budget = spec.gpu_share * torch.cuda.get_device_properties(spec.gpus[0]).total_memory
        room = cache_bytes(spec, budget, _ROWS, _BATCH_TOKENS, "max_total_tokens")
        flags |= {"max_total_tokens": room // token_bytes(spec), "max_running_requests": _ROWS}
        if has_recurrent_layers(spec):  # only the fraction bounds their states
            flags["mem_fraction_static"] = round(spec.gpu_share, 3)
    return flags
