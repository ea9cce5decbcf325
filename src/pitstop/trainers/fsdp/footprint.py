"""Estimates the GPU memory of one FSDP2 rank."""

import math
from dataclasses import replace

import torch

from pitstop.algorithms.registry import roles_of
from pitstop.config.schema import Config
from pitstop.models.size import ModelSize, tower_bytes
from pitstop.trainers.footprint import ADAM_BYTES, MASTER_BYTES, Footprint, activations_of
from pitstop.trainers.lora import publishes_merged
from pitstop.trainers.lora_targets import spec_for

_FULLEST_SHARE = 1.5  # the rows that a rank's experts get, over the layers, against the mean of the ranks


def footprint(config: Config, size: ModelSize, padded_to: int) -> Footprint:
    settings, roles, itemsize = config.trainer, roles_of(config), getattr(torch, config.dtype).itemsize
    shards = settings.ranks // settings.dp_replicate
    published, idle = size.parameters, 0 if config.trains_tower else size.tower
    lora = spec_for(size.model, settings) if settings.lora_rank else None
    if lora:  # the base is also the reference
        trained = lora.parameters
        if not publishes_merged(config):
            frozen, published = size.parameters, trained
        else:  # each adapted weight has a merged copy
            frozen = size.parameters + sum(map(math.prod, [*lora.layers.values(), *lora.experts.values()]))
    else:
        trained, frozen = size.parameters - idle, idle + (size.parameters if "reference" in roles else 0)
    if "value" in roles:
        trained, frozen = trained + size.parameters - idle, frozen + idle

    # A pass gathers embeddings and tower throughout, and two layers at a time. Gradients are whole until reduced.
    elsewhere, outer = size.experts - size.experts // settings.ep, size.embeddings + size.tower
    layer, trains_all = (size.parameters - outer - elsewhere) // size.layers, trained >= size.parameters - idle
    gathered = size.parameters if settings.ranks == 1 and trains_all else outer + 2 * layer
    unreduced = (itemsize * (outer - idle) + (itemsize + MASTER_BYTES) * layer) if trains_all else 0
    last_reduction = (itemsize + MASTER_BYTES) * (outer - idle) if trains_all else 0
    encoding = tower_bytes(size.config, itemsize, size.image, config.trains_tower) if size.image else 0
    activations = activations_of(config, size, padded_to, least=max(last_reduction, encoding))
    # Of a token's numbers in its experts, adapters keep a float32 copy, and a rank may get more rows than it sends.
    in_experts = size.routed * size.hidden + 4 * size.mlp
    more = in_experts * (MASTER_BYTES if lora and lora.experts else 0)
    if settings.ep > 1:
        more += int((_FULLEST_SHARE - 1) * (more + itemsize * in_experts))
        more += itemsize * size.mlp if settings.compile else 0  # the experts are then not compiled
    return Footprint(
        weights=(MASTER_BYTES * trained + itemsize * frozen) // shards,
        optimizer=ADAM_BYTES * trained // shards,
        gradients=MASTER_BYTES * trained // shards + itemsize * gathered + unreduced,
        keeps_gradients=False,
        snapshot=(itemsize * published - size.saved_by(config.engine.quantization)) // shards,
        activations=replace(activations, kept=activations.kept + more, working=activations.working + more),
        data_ranks=settings.ranks,
    )
