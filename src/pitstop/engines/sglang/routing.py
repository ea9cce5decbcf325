"""Makes SGLang return each token's experts as they were when it was sampled, in an array that tells its own shape.

SGLang keeps them beside the KV cache, and reads them when a request ends. So those of a retracted request would be
the ones that were computed again, perhaps by newer weights. It would also send four bytes for each, and no shape.
"""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pitstop.engines.sglang.adapter import ROUTING_KEY
from pitstop.models.routing import RoutingShape

_EARLIER = "pitstop_earlier_routing"  # on a request: the rows that it had when it was last retracted


def before_retracting(retract: Callable[..., bool], retirer: Any, request: Any, **options: Any) -> bool:
    from sglang.srt.state_capturer.routed_experts import get_global_experts_capturer

    capturer, read = get_global_experts_capturer(), len(request.origin_input_ids) + len(request.output_ids)
    # One that is still reading its context has sampled nothing since it was admitted.
    is_new = len(request.output_ids) and read - 1 > len(getattr(request, _EARLIER, ()))
    if _asks(request) and capturer and capturer.has_host_cache and is_new and request.kv.holds_kv:
        rows = capturer.get_topk(request.kv.req_pool_idx, read, retirer.tree_cache.req_to_token_pool)
        setattr(request, _EARLIER, _with_earlier(rows, request))
    return retract(retirer, request, **options)


def when_finished(collect: Callable[[Any, Any], None], processor: Any, request: Any) -> None:
    collect(processor, request)
    if request.routed_experts is not None and _asks(request):
        dtype = RoutingShape.of(processor.model_config.hf_text_config).dtype
        np.save(stored := io.BytesIO(), _with_earlier(request.routed_experts, request).numpy().astype(dtype))
        request.routed_experts = torch.frombuffer(bytearray(stored.getvalue()), dtype=torch.uint8)


def _asks(request: Any) -> bool:
    """Tells Pitstop's requests from those of other clients, which get SGLang's own format."""
    return ROUTING_KEY in (request.sampling_params.custom_params or {})


def _with_earlier(rows: torch.Tensor, request: Any) -> torch.Tensor:
    earlier = getattr(request, _EARLIER, rows[:0])
    rows[: len(earlier)] = earlier[: len(rows)]
    return rows
