"""Checks that a run can replay its engine's routing, and says what that costs."""

import math
from typing import Any

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.models.routing import RoutingShape, chooses_by_top_k
from pitstop.protocols import Engine, ReturnsRouting, TrainerBackend


def check_routing_replay(engine: type[Engine], trainer: type[TrainerBackend], config: Config, model: Any) -> None:
    """Refuses routing replay unless the experts that the engine chose reach the trainer's routers."""
    if not config.trainer.routing_replay:
        return
    if not RoutingShape.of(model).experts:
        why = f"the model ({model.model_type}) has no experts"
    elif not chooses_by_top_k(model):
        why = f"the routers of {model.model_type} do not simply take the best of its experts"
    elif not getattr(trainer, "replays_routing", False):
        why = f"the trainer {config.trainer.backend} does not use them (`replays_routing`); use fsdp or megatron"
    elif not issubclass(engine, ReturnsRouting):
        why = f"the engine {config.engine.backend} does not return them; use vllm, sglang or builtin"
    else:
        why = engine.why_no_routing(config)
    if why:
        raise InputError(
            f"trainer.routing_replay takes each token's experts from the engine to the trainer, but {why}. Without "
            "that setting, the trainer routes for itself"
        )


def routing_line(config: Config, model: Any) -> str:
    if not config.trainer.routing_replay:
        return ""
    each, rollout = RoutingShape.of(model).nbytes, config.rollout
    most = each * rollout.prompts * rollout.samples * rollout.max_tokens
    return (
        f"the policy takes the engine's experts: {each:,} bytes a token, and at most {math.ceil(most / 2**20):,} MiB "
        "for a turn's samples; samples share a prefix only as far as it was routed alike"
    )
