"""Runs each step of a refit inside vLLM's engine core, between two forward passes.

From the API server, pausing, dropping the cache, writing, naming the version and resuming would each be a call of its
own, with the GPU idle between them.

A data-parallel replica has several cores. They halt together first, and then take every decision from the same facts,
so that all of them commit and resume, or none does.
"""

from concurrent.futures import Future
from typing import Any

from vllm.v1.core.sched.interface import PauseState
from vllm.v1.engine.core import EngineCoreProc

from pitstop.engines.vllm.data_parallel import core_count


def add_refit_methods() -> None:
    """Gives the engine core the methods that the API server calls as vLLM's utilities."""
    EngineCoreProc.pitstop, EngineCoreProc.pitstop_halt = _run_step, _halt
    EngineCoreProc.must_resume = False  # the engine is paused by a refit, and not by its owner


def _halt(core: Any) -> Future[None] | None:
    """Pauses one of several cores. Those of an MoE take each pass together, so they go on until all have agreed."""
    if not core.is_scheduler_paused():
        core.must_resume = True
        return core.pause_scheduler("keep", clear_cache=False)
    idle: Future[None] = Future()  # pausing again would take a pass, with weights that may have been released
    core._idle_state_callbacks.append(lambda _: idle.set_result(None))
    return idle


def _run_step(core: Any, step: str, body: dict[str, Any]) -> list[str]:
    """Returns what went wrong, if anything. After an exception the engine stays paused, as its state is unknown."""
    scheduler = core.scheduler
    core.must_resume |= not core.is_scheduler_paused()
    scheduler.set_pause_state(PauseState.PAUSED_ALL)
    while core.has_work():  # the passes in flight, whose tokens must go out under the old version
        core._process_engine_step()

    # The caches go first, so that a failure leaves the old version serving. Nothing refills them during the pause.
    problems = _drop_caches(core, keep=bool(body.get("keep"))) if step in ("commit", "release") else []
    problems = _of_all_cores(core, problems) or _on_workers(core, step, body)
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
    return _of_all_cores(core, list(filter(None, core.collective_rpc("pitstop", args=(step, body)))))


def _of_all_cores(core: Any, problems: list[str]) -> list[str]:
    """Returns every core's problems. It is a collective of the cores."""
    return core.collective_rpc("pitstop_gather", args=(problems,))[0] if core_count() > 1 else problems
