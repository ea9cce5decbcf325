"""Holds the hooks that give SGLang's model the adapter which refits will write, and that keep its base in place."""

import os
from collections.abc import Callable
from typing import Any

import msgspec

from pitstop.engines.common.lora import Adapter, adapt_by_tracing
from pitstop.messages import LoraSpec

LORA_VARIABLE = "PITSTOP_SGLANG_LORA"  # carries the LoraSpec to SGLang's own processes


def adapter_of(runner: Any) -> Adapter | None:
    return getattr(runner, "pitstop_adapter", None)


def with_adapter(start_own_lora: Callable[[Any], None], runner: Any) -> None:
    """Adapts the model once it is loaded, and before any graph is recorded."""
    if not runner.is_draft_worker:
        spec, model = LoraSpec.model_validate_json(os.environ[LORA_VARIABLE]), runner.model
        runner.pitstop_adapter = adapt_by_tracing(spec, model, model.load_weights, runner.dtype)
        for module in model.modules():
            if hasattr(module, "dual_gemm") and module.gate_up_proj in runner.pitstop_adapter.layers:
                module.dual_gemm.mode = None  # it would multiply by the weight without calling the layer
    start_own_lora(runner)


def keeping_the_base(release: Callable[[Any, Any], Any], updater: Any, request: Any) -> Any:
    """Releases all but the weights, which no refit of an adapter would bring back."""
    from sglang.srt import constants

    tags = [tag for tag in constants.GPU_MEMORY_ALL_TYPES if tag != constants.GPU_MEMORY_TYPE_WEIGHTS]
    return release(updater, msgspec.structs.replace(request, tags=tags))
