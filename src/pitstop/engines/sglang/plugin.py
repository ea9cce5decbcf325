"""Runs inside SGLang's processes, which find it through the entry point group `sglang.srt.plugins`.

SGLang's own sequence is five calls: pause, begin, update, end and continue. Generation stands still from the first to
the last, and most of that time goes to the calls themselves. For Pitstop's handler the scheduler takes all five steps
in the one call, between two forward passes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from pitstop.engines.sglang.adapter import HANDLER
from pitstop.engines.sglang.session import Session
from pitstop.engines.shapes import with_shapes_of
from pitstop.protocols import Attach, Commit
from pitstop.refit import RefitError
from pitstop.refit.follower import Follower

_MANAGERS = "sglang.srt.managers"


class Discard(msgspec.Struct, tag=True): ...


@dataclass
class _Rank:
    follower: Follower
    session: Session
    owes_a_resume: bool = False  # the scheduler is paused because the weights are not whole, and for no other reason


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    handlers = "sglang.srt.platforms.interface.SRTPlatform.get_weight_update_handlers"
    HookRegistry.register(handlers, lambda known, *_: {**known, HANDLER: _handle}, HookType.AFTER)
    for target, hook in {
        "tokenizer_control_mixin.TokenizerControlMixin._weight_update_session_replies": _without_draining,
        "scheduler_components.weight_updater.SchedulerWeightUpdaterManager.plugin_weight_update": _in_one_step,
        "scheduler.Scheduler.continue_generation": _unless_torn,
    }.items():
        HookRegistry.register(f"{_MANAGERS}.{target}", hook, HookType.AROUND)


def _without_draining(send: Callable[..., Any], manager: Any, communicator: Any, request: Any) -> Any:
    """In the HTTP server's process, which would wait for all requests to end unless it had been told to pause."""
    if getattr(request, "handler", None) != HANDLER:
        return send(manager, communicator, request)
    manager.auto_create_handle_loop()
    return communicator(request)


def _in_one_step(update: Callable[[Any, Any], Any], updater: Any, request: Any) -> Any:
    if request.handler != HANDLER:
        return update(updater, request)
    from sglang.srt.managers import io_struct

    scheduler = updater.scheduler
    if HANDLER not in updater._plugin_state:
        follower = Follower(updater.tp_cpu_group)
        updater._plugin_state[HANDLER] = _Rank(follower, Session(updater, follower))
    rank = updater._plugin_state[HANDLER]
    rank.owes_a_resume |= not scheduler.pause_state.paused
    scheduler.pause_generation(io_struct.PauseGenerationReqInput(mode="retract"))
    if rank.session.needed is False and updater._session is None and request.payload.get("type") == "Commit":
        reply = _commit_directly(updater, request, rank.follower)
    else:
        reply = rank.session.around(lambda: update(updater, request))
        if "cache was not flushed" in reply.message:  # the old weights' cache would be served with the new
            rank.follower.discard()
    if rank.owes_a_resume:
        scheduler.continue_generation(io_struct.ContinueGenerationReqInput(torch_empty_cache=False))
    return reply


def _commit_directly(updater: Any, request: Any, follower: Follower) -> Any:
    """SGLang's own route first asks every layer whether it allows updates. The attach has asked, and that was final."""
    from sglang.srt.managers import io_struct

    def flush() -> None:
        if not updater.flush_cache(empty_cache=False):
            raise RefitError("SGLang could not drop its prefix cache")

    try:
        version = msgspec.convert(request.payload, Commit).version
        updater.scheduler.wait_for_launched_forward()
        follower.together(flush)
        follower.commit(version)
    except Exception as error:  # on every rank, and only the first one's reply is read
        _, message, _ = updater._agree_across_tp_ranks(error=str(error), count=0)
        return io_struct.PluginWeightUpdateReqOutput(success=False, message=message)
    updater.record_weight_version_after_update(request.weight_version)
    return io_struct.PluginWeightUpdateReqOutput(success=True, message="Success")


def _handle(*, context: Any, payload: dict[str, Any]) -> list[Any]:
    """On each TP rank's scheduler thread. It writes the weights itself, so it returns none."""
    rank: _Rank = context.state[HANDLER]
    match msgspec.convert(payload, Attach | Commit | Discard):
        case Attach(address, replica, timeout_s):
            runner = dict(context.runners)["target"]
            loader = with_shapes_of(runner.model_config.model_path, runner.model.load_weights)
            rank.follower.attach(runner.model, loader, address, replica, timeout_s)
        case Commit(version):
            rank.follower.commit(version)
        case Discard():
            rank.follower.discard()
    return []


def _unless_torn(resume: Callable[[Any, Any], None], scheduler: Any, request: Any) -> None:
    if rank := scheduler.weight_updater._plugin_state.get(HANDLER):
        rank.owes_a_resume = rank.follower.torn
    if not (rank and rank.owes_a_resume):
        resume(scheduler, request)
