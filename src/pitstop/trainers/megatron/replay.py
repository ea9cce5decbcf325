"""Replays the engine's routing in this rank's part of a Megatron model."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from megatron.core import parallel_state

from pitstop.models.routing import routers_of
from pitstop.trainers.megatron.prefix_sharing import filled
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.replay import RoutingReplay


def replay_in(gpt: Any) -> RoutingReplay:
    """Returns a replay that the model's routers obey."""
    replay = RoutingReplay(gpt.config.num_moe_experts)
    router: Any
    for router in routers_of(gpt).values():
        router.choose = functools.partial(_choose, replay, router.choose)
    return replay


def own_routing(batch: MicroBatch, layers: Sequence[Any]) -> torch.Tensor | None:
    """Returns the experts of the tokens that this rank's routers see, in their order, for its own layers."""
    if batch.routing is None:
        return None
    ids = batch.routing[:, :, layers[0].layer_number - 1 : layers[-1].layer_number]  # these count from 1
    by_place = filled(ids.movedim(1, -1)).movedim(-1, 0)  # [width, rows, layers, ids]
    stretches = by_place.chunk(parallel_state.get_tensor_model_parallel_world_size())
    return stretches[parallel_state.get_tensor_model_parallel_rank()].flatten(0, 1)


def _choose(replay: RoutingReplay, choose: Callable[..., torch.Tensor], scores: torch.Tensor) -> torch.Tensor:
    return choose(replay.favoured(scores))
