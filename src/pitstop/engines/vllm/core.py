"""Runs each step of a refit inside vLLM's engine core, between two forward passes.

From the API server, pausing, dropping the cache, writing, naming the version and resuming would each be a call of its
own, with the GPU idle between them.
"""

from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCoreProc


def add_refit_method() -> None:
    """Gives the engine core the method `pitstop`, which the API server calls as one of vLLM's utilities."""
    EngineCoreProc.pitstop = _run_step
    EngineCoreProc.must_resume = False  # the engine is paused by a refit, and not by its owner


def _run_step(core: Any, step: str, body: dict[str, Any]) -> list[str]:
    """Returns what went wrong, if anything. After an exception the engine stays paused, as its state is unknown."""
    scheduler = core.scheduler
    core.must_resume |= not core.is_scheduler_paused()
    scheduler.set_pause_state(PauseState.PAUSED_ALL)
    while core.has_work():  # the passes in flight, whose tokens must go out under the old version
        core._process_engine_step()

    # The caches go first, so that a failure leaves the old version serving. Nothing refills them during the pause.
    problems = _drop_caches(core, keep=bool(body.get("keep"))) if step in ("commit", "release") else []
    problems = problems or _on_workers(core, step, body)
    if committed := step == "commit" and not problems:
        core.set_weight_version(str(body["version"]))
    if core.must_resume and (committed or not _on_workers(core, "check_whole", {})):
        core.must_resume = False
        core.resume_scheduler()
    return problems


def _drop_caches(core: Any, keep: bool) -> list[str]:
    """Drops all that the weights have computed, except with `keep` the KV cache of the requests that are decoding."""
    scheduler = core.scheduler
    if keep and (scheduler.aux_output_connector or core.vllm_config.attention_config.hisparse_config):
        return [
            'routed experts and HiSparse have caches of their own, which would go stale; use in_flight = "recompute"'
        ]
    if keep:
        scheduler.forget_prefixes()
    elif not core.reset_prefix_cache(reset_running_requests=True, reset_connector=True):
        return ["vLLM could not drop its prefix cache"]
    if core.vllm_config.model_config.is_multimodal_model:  # its other multimodal cache holds only inputs
        scheduler.reset_encoder_cache()
        core.model_executor.reset_encoder_cache()
    return []


def _on_workers(core: Any, step: str, body: dict[str, Any]) -> list[str]:
    return list(filter(None, core.collective_rpc("pitstop", args=(step, body))))
