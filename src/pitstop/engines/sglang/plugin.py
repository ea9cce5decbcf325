"""Runs inside SGLang's processes, which find it through the entry point group `sglang.srt.plugins`.

SGLang's own sequence is five calls: pause, begin, update, end and continue. Generation stands still from the first to
the last, and most of that time goes to the calls themselves. For Pitstop's handler the scheduler takes all five steps
in the one call, between two forward passes.
"""

import functools
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import msgspec
import torch

from pitstop.announcement import announce_logged_failures
from pitstop.engines.common.limits import check_sampling, check_tokens
from pitstop.engines.common.quantization import MODEL_VARIABLE
from pitstop.engines.common.served_model import served_config, with_shapes_of
from pitstop.engines.sglang import data_parallel, fp8, images, in_flight, inspection, lora, routing
from pitstop.engines.sglang.adapter import HANDLER
from pitstop.engines.sglang.derived import derived_weights, load_only
from pitstop.engines.sglang.refusals import refused_layers, refused_settings
from pitstop.engines.sglang.session import UpdateSession
from pitstop.engines.sglang.stopping import watch_for_stop_strings
from pitstop.messages import Attach, Commit
from pitstop.refit import RefitError
from pitstop.refit.layout.shards import dtype_name
from pitstop.refit.model.derived import DerivedWeights
from pitstop.refit.receiver.worker import RefitWorker

_MANAGERS = "sglang.srt.managers"
_RESULTS = "scheduler_components.batch_result_processor.SchedulerBatchResultProcessor"
_LOADER = "sglang.srt.model_loader.loader.DefaultModelLoader"
# SGLang catches an exception, logs it in these words, and then kills all its processes with SIGKILL.
_FATAL_LOGS = {
    f"{_MANAGERS}.scheduler": "Scheduler hit an exception",
    f"{_MANAGERS}.data_parallel_controller": "DataParallelController hit an exception",
    f"{_MANAGERS}.tokenizer_manager": "TokenizerManager hit an exception",
    f"{_MANAGERS}.detokenizer_manager": "DetokenizerManager hit an exception",
    "sglang.srt.utils.watchdog": "Subprocess .* crashed",
    "uvicorn.error": "Traceback",  # of the HTTP server's start; a request's error has a sentence before it
}


class Discard(msgspec.Struct, tag=True):
    """Tells each rank that its weights are about to be released, and so are no longer whole."""


@dataclass
class _RankState:
    """Holds what the plugin keeps on one scheduler between calls."""

    refit_worker: RefitWorker
    session: UpdateSession
    derived: DerivedWeights | None  # none where the session refreshes them, or refits write only an adapter
    must_resume: bool = False  # the scheduler is paused because the weights are not whole, and for no other reason


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    for logger, pattern in _FATAL_LOGS.items():
        announce_logged_failures(logger, pattern)
    for target, hook in _hooks().items():
        HookRegistry.register(target, hook, HookType.AROUND)


def _hooks() -> dict[str, Callable[..., Any]]:
    in_managers: dict[str, Callable[..., Any]] = {
        "tokenizer_control_mixin.TokenizerControlMixin._weight_update_session_replies": _without_draining,
        "tokenizer_manager.TokenizerManager._tokenize_one_request": images.with_our_images,
        "tokenizer_manager.TokenizerManager._validate_one_request": _within_limits,
        "scheduler_components.weight_updater.SchedulerWeightUpdaterManager.plugin_weight_update": _in_one_step,
        "scheduler.Scheduler.continue_generation": _unless_torn,
        "scheduler.Scheduler._add_request_to_queue": _queued,
        "scheduler_components.prefill_admission.PrefillAdder.should_defer": in_flight.after_its_leader,
        "scheduler_components.request_retirer.RequestRetirer.retract": routing.before_retracting,
        f"{_RESULTS}._maybe_collect_routed_experts": routing.when_finished,
        "scheduler.Scheduler.init_model_worker": data_parallel.with_its_own_seed,
        "data_parallel_controller.DataParallelController.get_init_info": data_parallel.with_what_schedulers_say,
        "scheduler.Scheduler.get_init_info": _with_model,
        "scheduler.Scheduler.get_internal_state": _with_progress,
    }
    handlers = "sglang.srt.platforms.interface.SRTPlatform.get_weight_update_handlers"
    hooks = {handlers: _with_handler} | {f"{_MANAGERS}.{target}": hook for target, hook in in_managers.items()}
    hooks["sglang.srt.utils.torch_memory_saver_adapter._TorchMemorySaverAdapterReal.pause"] = _once_idle
    hooks["sglang.srt.model_executor.model_runner.ModelRunner.load_model"] = _with_plain_positions
    hooks[f"{_LOADER}.load_weights_only"] = fp8.with_scales
    if os.environ.get(MODEL_VARIABLE):
        hooks[f"{_LOADER}._get_all_weights"] = fp8.quantising
    if os.environ.get(lora.LORA_VARIABLE):
        updater = f"{_MANAGERS}.scheduler_components.weight_updater.SchedulerWeightUpdaterManager"
        hooks[f"{updater}.release_memory_occupation"] = lora.keeping_the_base
        hooks["sglang.srt.model_executor.model_runner.ModelRunner.maybe_init_lora_manager"] = lora.with_adapter
    return hooks


def _with_plain_positions(load: Callable[..., None], runner: Any) -> None:
    """Has a model that serves only text take plain positions. Qwen2.5-VL would ask for three a token, and get none."""
    load(runner)
    if runner.model_config.is_lm_only and getattr(runner.model, "is_mrope_enabled", False):
        runner.model.is_mrope_enabled = False


def _once_idle(unmap: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Waits for the GPU before memory is released. SGLang has just queued copies of the buffers that lie in it."""
    torch.accelerator.synchronize()
    return unmap(*arguments, **options)


def _queued(queue: Callable[..., None], scheduler: Any, request: Any, *rest: Any, **options: Any) -> None:
    watch_for_stop_strings(request)
    in_flight.in_the_newest_namespace(queue, scheduler, request, *rest, **options)


def _with_handler(known: Callable[[Any], dict[str, Any]], platform: Any) -> dict[str, Any]:
    return {**known(platform), HANDLER: _handle}


def _with_model(describe: Callable[[Any], dict[str, Any]], scheduler: Any) -> dict[str, Any]:
    """Adds to what a scheduler says when it has started, which `/server_info` repeats."""
    model = scheduler.model_config
    config = served_config(model.model_path, model.revision, model.model_override_args)
    described = describe(scheduler) | {"pitstop_inspects": not _unhooked()}
    return described | {"pitstop_config": config, "pitstop_dtype": dtype_name(model.dtype)}


def _with_progress(get: Callable[[Any, Any], Any], scheduler: Any, request: Any) -> Any:
    """Adds the count of forward passes to `/server_info`. SGLang's own counters leave out slow steps."""
    reply = get(scheduler, request)
    reply.internal_state["pitstop_progress"] = scheduler.forward_ct
    return reply


def _within_limits(validate: Callable[..., None], manager: Any, request: Any, tokens: Any, **options: Any) -> None:
    """Checks a request in the HTTP server's process. Every route's come here, and a ValueError becomes a 400."""
    vocabulary, sampling = manager.model_config.vocab_size, request.sampling_params
    # A processor's placeholders for images need not be in the vocabulary.
    check_tokens("the prompt", (request.input_ids if options.get("is_multimodal") else tokens) or (), vocabulary)
    check_sampling(sampling)
    if sampling.get("sampling_seed") is not None and not find_spec("sgl_kernel"):
        raise ValueError("a seed needs sglang-kernel, which this server lacks; leave it out")
    validate(manager, request, tokens, **options)
    if not options.get("is_multimodal"):
        inspection.remember(request, tokens)


def _without_draining(send: Callable[..., Any], manager: Any, communicator: Any, request: Any) -> Any:
    """Sends an update at once. The HTTP server's process would wait for all requests to end, unless it was paused."""
    if getattr(request, "handler", None) != HANDLER:
        return send(manager, communicator, request)
    manager.auto_create_handle_loop()
    if request.payload.get("type") == "Inspect":
        return inspection.completed(communicator(request), manager)
    return communicator(request)


def _in_one_step(update: Callable[[Any, Any], Any], updater: Any, request: Any) -> Any:
    if request.handler != HANDLER:
        return update(updater, request)
    from sglang.srt.managers import io_struct

    if request.payload.get("type") == "Inspect":
        return inspection.inspect(updater, request.payload, functools.partial(_state_of, updater))
    try:
        scheduler, rank = updater.scheduler, _state_of(updater)
    except RefitError as error:
        return io_struct.PluginWeightUpdateReqOutput(success=False, message=str(error))
    keep = request.payload.get("keep") is True
    if keep and scheduler.server_args.enable_streaming_session:
        cause = 'enable_streaming_session gives a request the cache of an earlier one; use in_flight = "recompute"'
        return io_struct.PluginWeightUpdateReqOutput(success=False, message=cause)
    rank.must_resume |= not scheduler.pause_state.paused
    if keep or request.payload.get("type") == "Attach":
        in_flight.pause_in_place(scheduler)
    else:
        in_flight.pause_and_retract(scheduler)
    if keep:
        in_flight.forget_prefixes(scheduler)
    if not rank.session.needed and updater._session is None and request.payload.get("type") == "Commit":
        reply = _commit_directly(updater, request, rank.refit_worker)
    else:
        reply = rank.session.around(lambda: update(updater, request))
        if "cache was not flushed" in reply.message:  # the old weights' cache would be served with the new
            rank.refit_worker.discard()
    if rank.must_resume:
        scheduler.continue_generation(io_struct.ContinueGenerationReqInput(torch_empty_cache=False))
    return reply


def _state_of(updater: Any) -> _RankState:
    if HANDLER not in updater._plugin_state:
        updater._plugin_state[HANDLER] = _first_state(updater)
    return updater._plugin_state[HANDLER]


def _first_state(updater: Any) -> _RankState:
    """Looks the model over, before a release has taken its memory or a session has shuffled the weights that serve."""
    if causes := _refusals(updater):
        raise RefitError("; ".join(causes))
    refit_worker = RefitWorker(updater.tp_cpu_group)
    session, runner = UpdateSession(updater, refit_worker), updater.tp_worker.model_runner
    derived = None if session.needed or lora.adapter_of(runner) else derived_weights(runner.model)
    return _RankState(refit_worker, session, derived)


def _unhooked() -> list[str]:
    """Lists the hooks that SGLang could not apply, which it only logs. Its other processes apply the same ones."""
    from sglang.srt.plugins.hook_registry import HookRegistry

    return [target for target in _hooks() if target not in getattr(HookRegistry, "_patched", ())]


def _refusals(updater: Any) -> list[str]:
    """Says why this server cannot be refitted. That is settled at its start, and alike on all ranks."""
    if missing := _unhooked():
        return [f"Pitstop's plugin could not hook {', '.join(missing)}; install sglang==1.0.1"]
    from sglang.srt.runtime_context import get_context

    settings = refused_settings(get_context().resolved_server_args_dict())
    runner = updater.tp_worker.model_runner
    return settings if lora.adapter_of(runner) else settings + refused_layers(runner.model)


def _commit_directly(updater: Any, request: Any, refit_worker: RefitWorker) -> Any:
    """Commits without SGLang's own route, which asks every layer again what the attach has already settled."""
    from sglang.srt.managers import io_struct

    def flush() -> None:
        if not updater.flush_cache(empty_cache=False):
            raise RefitError("SGLang could not drop its prefix cache")

    try:
        commit = msgspec.convert(request.payload, Commit)
        updater.scheduler.wait_for_launched_forward()
        if not commit.keep:
            refit_worker.together(flush)
        refit_worker.commit(commit.version)
    except Exception as error:  # on every rank, and only the first one's reply is read
        _, message, _ = updater._agree_across_tp_ranks(error=str(error), count=0)
        return io_struct.PluginWeightUpdateReqOutput(success=False, message=message)
    updater.record_weight_version_after_update(request.weight_version)
    return io_struct.PluginWeightUpdateReqOutput(success=True, message="Success")


def _handle(*, context: Any, payload: dict[str, Any]) -> list[Any]:
    """Runs an update on each TP rank's scheduler thread. It writes the weights itself, so it returns none."""
    rank: _RankState = context.state[HANDLER]
    match msgspec.convert(payload, Attach | Commit | Discard):
        case Attach(address, replica, timeout_s):
            runner = dict(context.runners)["target"]
            loader = with_shapes_of(runner.model_config.model_path, functools.partial(load_only, runner.model))
            if adapter := lora.adapter_of(runner):
                rank.refit_worker.attach(adapter, None, address, replica, timeout_s)
            else:
                rank.refit_worker.attach(runner.model, loader, address, replica, timeout_s, rank.derived)
        case Commit(version):
            rank.refit_worker.commit(version, repacks=rank.session.needed)
        case Discard():
            rank.refit_worker.discard()
    return []


def _unless_torn(resume: Callable[[Any, Any], None], scheduler: Any, request: Any) -> None:
    if rank := scheduler.weight_updater._plugin_state.get(HANDLER):
        rank.must_resume = rank.refit_worker.torn
    if not (rank and rank.must_resume):
        resume(scheduler, request)
