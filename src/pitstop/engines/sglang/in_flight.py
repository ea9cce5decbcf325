"""Decides what becomes of the KV cache of SGLang's running requests when the weights change.

They keep it, or are retracted and compute it again. Either way, no request that starts later may use it.
"""

from collections.abc import Callable
from typing import Any


def pause_and_retract(scheduler: Any) -> None:
    """Pauses, and sends the running requests back to the queue, where one of each prompt goes before the others.

    SGLang does not look for shared prefixes within a batch, so each sample of a group would compute the prompt.
    """
    from sglang.srt.managers import io_struct

    scheduler.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))
    leaders: dict[Any, Any] = {}
    for request in scheduler.waiting_queue:
        prompt = request.extra_key, request.cache_salt, request.origin_input_ids.tobytes()
        leader = leaders.setdefault(prompt, request) if request.is_retracted else request
        request.pitstop_follows = None if leader is request else (leader, len(leader.output_ids))
    scheduler.waiting_queue.reorder(sorted(scheduler.waiting_queue, key=lambda each: bool(each.pitstop_follows)))


def after_its_leader(should_defer: Callable[[Any, Any], bool], adder: Any, request: Any) -> bool:
    """Holds a retracted request back while another computes its prompt, which is cached with that one's next token."""
    if follows := getattr(request, "pitstop_follows", None):
        leader, sampled = follows
        if len(leader.output_ids) == sampled and (leader.kv.holds_kv or leader in adder.can_run_list):
            return True
    return should_defer(adder, request)


def pause_in_place(scheduler: Any) -> None:
    """Pauses, and leaves the decoding requests their cache.

    The overlap scheduler has a pass in flight, whose tokens must be counted under the old version. Its loop takes a
    last batch to mean that they have not been, so that batch joins the running one here.
    """
    from sglang.srt.managers import io_struct
    from sglang.srt.managers.scheduler_components.request_list import move

    scheduler.pause_generation(io_struct.PauseGenerationReqInput(mode="in_place"))
    while scheduler.inflight_steps:
        step = scheduler.inflight_steps.popleft()
        scheduler.process_batch_result(step.batch, step.result)
    last, scheduler.last_batch = scheduler.last_batch, None
    if last and last.forward_mode.is_extend() and last is not scheduler.running_batch:
        last.filter_batch(reqs_to_exclude=[each for each in (scheduler.chunked_req, last.chunked_req) if each])
        move([request for request in last.reqs if request not in scheduler.running_reqs], scheduler.running_reqs)
        if scheduler.running_batch.is_empty():
            scheduler.running_batch = last
        elif not last.is_empty():
            scheduler.running_batch.merge_batch(last)
    # A request that is still reading its prompt starts again, so that a first token never has an older cache.
    scheduler._retract_batches([])
    scheduler.running_batch.batch_is_full = False


def forget_prefixes(scheduler: Any) -> None:
    """Gives all requests that are yet to start a new namespace in the radix tree. The scheduler must be paused.

    Running requests go on adding to their old one, in which nothing is looked up again. SGLang evicts it as it needs
    the room.
    """
    from sglang.srt.managers.mm_schedule import clear_mm_embedding_cache

    scheduler.pitstop_namespace = getattr(scheduler, "pitstop_namespace", 0) + 1
    for request in scheduler.waiting_queue:
        _enter_namespace(scheduler, request)
    clear_mm_embedding_cache()


def in_the_newest_namespace(
    queue: Callable[..., None], scheduler: Any, request: Any, *rest: Any, **options: Any
) -> None:
    """Wraps the one way into the queue, which both new and retracted requests take."""
    _enter_namespace(scheduler, request)
    queue(scheduler, request, *rest, **options)


def _enter_namespace(scheduler: Any, request: Any) -> None:
    if namespace := getattr(scheduler, "pitstop_namespace", 0):
        request.pitstop_own_key = getattr(request, "pitstop_own_key", request.extra_key)
        request.extra_key = f"{request.pitstop_own_key or ''}|pitstop={namespace}"
