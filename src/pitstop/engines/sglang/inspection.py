"""Answers `pitstop verify` over SGLang's route for plugins, without the pause and the session of a weight update."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec
from safetensors import SafetensorError

from pitstop.engines.common.inspector import Inspector, RecentPrompts
from pitstop.engines.common.served_model import with_shapes_of
from pitstop.engines.sglang.derived import derived_weights, load_only
from pitstop.engines.sglang.lora import adapter_of
from pitstop.engines.sglang.refusals import moves_experts, refused_layers
from pitstop.engines.sglang.session import UpdateSession
from pitstop.inspection import Inspect, Inspection, RankReading
from pitstop.refit import RefitError
from pitstop.refit.model.trace import Loader
from pitstop.refit.receiver.worker import RefitWorker

_prompts = RecentPrompts()  # of the HTTP server's process


def remember(request: Any, tokens: Any) -> None:
    """Notes a prompt, unless it is only scored from its start, which takes nothing from the cache."""
    if tokens and not (getattr(request, "return_logprob", False) and request.logprob_start_len == 0):
        _prompts.add(tokens)


async def completed(replies: Any, manager: Any) -> Any:
    """Adds what the HTTP server's process knows to the schedulers' reply."""
    reply, *_ = await replies  # with data-parallel attention there are several, all alike
    if reply.success:
        template = getattr(manager.tokenizer, "chat_template", None)
        inspection = Inspection(
            msgspec.json.decode(reply.message, type=list[RankReading]),
            _prompts.some(),
            takes_text=manager.tokenizer is not None,
            chat_template=template if isinstance(template, str) else None,
        )
        reply.message = msgspec.json.encode(inspection).decode()
    return [reply]


def inspect(updater: Any, payload: dict[str, Any], rank_state: Callable[[], Any]) -> Any:
    """Reads each TP rank's weights on its scheduler's thread, and gives all of them in the first one's reply.

    `rank_state` returns what the plugin keeps, or raises RefitError if no refit could write this model.
    """
    from sglang.srt.managers.io_struct import PluginWeightUpdateReqOutput

    try:
        request = msgspec.convert(payload, Inspect)
    except msgspec.ValidationError as error:
        return PluginWeightUpdateReqOutput(success=False, message=f"malformed request: {error}")
    readings: list[RankReading | None] = []
    # All ranks agree on these, since they take the same requests.
    if not (updater.scheduler.pause_state.paused or updater._session is not None or updater.offload_tags):
        inspector = _inspector(updater, rank_state)
        refit_worker = inspector.refit_worker
        readings = refit_worker.from_all_ranks(None if refit_worker.torn else inspector.read(request))
    message = msgspec.json.encode([] if None in readings else readings).decode()
    return PluginWeightUpdateReqOutput(success=True, message=message)


def _inspector(updater: Any, rank_state: Callable[[], Any]) -> Inspector:
    from sglang.srt.runtime_context import get_context

    runner = updater.tp_worker.model_runner
    loader: Loader = functools.partial(load_only, runner.model)
    with suppress(OSError, SafetensorError):  # another checkpoint may be being written to that folder
        loader = with_shapes_of(runner.model_config.model_path, loader)
    try:
        rank = rank_state()
        refit_worker, session, derived, doubts = rank.refit_worker, rank.session, rank.derived, []
    except RefitError:  # some causes, such as a cache that would outlive a refit, say nothing of the weights
        refit_worker, derived, doubts = RefitWorker(updater.tp_cpu_group), None, refused_layers(runner.model)
        session = UpdateSession(updater, refit_worker)
        with suppress(RefitError):
            derived = None if doubts or session.needed else derived_weights(runner.model)
    if session.needed or moves_experts(get_context().resolved_server_args_dict()):
        doubts.append("SGLang repacks or moves its experts after loading")
    return Inspector(refit_worker, runner.model, loader, adapter_of(runner), derived, "; ".join(doubts) or None)
