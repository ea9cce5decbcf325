"""Runs inside each of SGLang's TP workers, which find it through the entry point group `sglang.srt.plugins`."""

from collections.abc import Callable
from typing import Any

import msgspec

from pitstop.engines.sglang.adapter import HANDLER
from pitstop.engines.shapes import with_shapes_of
from pitstop.protocols import Attach, Commit
from pitstop.refit.follower import Follower


class Discard(msgspec.Struct, tag=True): ...


def register() -> None:
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    handlers = "sglang.srt.platforms.interface.SRTPlatform.get_weight_update_handlers"
    HookRegistry.register(handlers, lambda known, *_: {**known, HANDLER: handle}, HookType.AFTER)
    HookRegistry.register("sglang.srt.managers.scheduler.Scheduler.continue_generation", _unless_torn, HookType.AROUND)


def handle(*, context: Any, payload: dict[str, Any]) -> list[Any]:
    """Called by `/plugin_weight_update` on the scheduler's thread. It writes the weights itself, so it returns none."""
    if HANDLER not in context.state:
        from sglang.srt.runtime_context import get_parallel

        context.state[HANDLER] = Follower(get_parallel().tp_group.cpu_group)
    follower: Follower = context.state[HANDLER]
    match msgspec.convert(payload, Attach | Commit | Discard):
        case Attach(address, replica, timeout_s):
            runner = dict(context.runners)["target"]
            loader = with_shapes_of(runner.model_config.model_path, runner.model.load_weights)
            follower.attach(runner.model, loader, address, replica, timeout_s)
        case Commit(version):
            follower.commit(version)
        case Discard():
            follower.discard()
    return []


def _unless_torn(resume: Callable[[Any, Any], None], scheduler: Any, request: Any) -> None:
    follower = scheduler.weight_updater._plugin_state.get(HANDLER)
    if not (follower and follower.torn):
        resume(scheduler, request)
