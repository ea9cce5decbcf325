"""Extends vLLM's scheduler so that running requests can keep their KV cache when the weights change."""

import time
from typing import Any

from vllm.distributed.kv_events import AllBlocksCleared


class KeepsRunningCache:
    """Hides the blocks of older weights from the prefix cache, and leaves them to the requests that hold them.

    Such a request is stale until it ends or is preempted. All that it computes descends from the old blocks, so none of
    that is entered in the prefix cache. Its blocks are freed as any request's are.
    """

    requests: dict[str, Any]
    running: list[Any]
    kv_cache_manager: Any
    encoder_cache_manager: Any
    prev_step_scheduled_req_ids: set[str]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        coordinator = self.kv_cache_manager.coordinator
        self._cache_blocks, coordinator.cache_blocks = coordinator.cache_blocks, self._cache_unless_stale

    def forget_prefixes(self) -> None:
        """Empties the prefix cache. No forward pass may be in flight.

        A request that is still reading its prompt starts again, so that a first token never has an older cache.
        """
        for request in self.running[::-1]:
            if request.is_prefill_chunk or self.encoder_cache_manager.get_cached_input_ids(request):
                self.running.remove(request)
                self._preempt_request(request, time.monotonic())
                self.prev_step_scheduled_req_ids.discard(request.request_id)
        for request in self.requests.values():
            request.has_stale_cache = request.num_computed_tokens > 0
        # A block keeps its hash until it is reused, but is found only through this table.
        pool = self.kv_cache_manager.block_pool
        pool.cached_block_hash_to_block = type(pool.cached_block_hash_to_block)()
        if pool.enable_kv_cache_events:
            pool.kv_event_queue.append(AllBlocksCleared())

    def _preempt_request(self, request: Any, *arguments: Any, **options: Any) -> None:
        super()._preempt_request(request, *arguments, **options)  # type: ignore[misc]
        request.has_stale_cache = False

    def _cache_unless_stale(self, request: Any, tokens: int) -> None:
        if not getattr(request, "has_stale_cache", False):
            self._cache_blocks(request, tokens)
