"""Estimates the GPU memory of one FSDP2 rank."""

import torch

from pitstop.algorithms.registry import roles_of
from pitstop.config.schema import Config
from pitstop.models.size import ModelSize
from pitstop.trainers.footprint import ADAM_BYTES, MASTER_BYTES, Footprint, activations_of
from pitstop.trainers.lora_targets import find_targets


def footprint(config: Config, size: ModelSize, padded_to: int) -> Footprint:
    settings, roles, itemsize = config.trainer, roles_of(config), getattr(torch, config.dtype).itemsize
    shards = settings.ranks // settings.dp_replicate
    published = size.parameters
    if settings.lora_rank:  # the base is also the reference
        adapted = [size.model.get_submodule(name).weight for name in find_targets(size.model, settings.lora_targets)]
        trained = settings.lora_rank * sum(sum(weight.shape) for weight in adapted)
        if config.refit.lora == "adapter" or not config.generates:
            frozen, published = size.parameters, trained
        else:  # each adapted weight has a merged copy
            frozen = size.parameters + sum(weight.numel() for weight in adapted)
    else:
        trained, frozen = size.parameters, size.parameters if "reference" in roles else 0
    if "value" in roles:
        trained += size.parameters

    # A pass gathers the embeddings throughout, and two layers at a time. Their gradients are whole until reduced.
    layer, trains_all = (size.parameters - size.embeddings) // size.layers, trained >= size.parameters
    gathered = size.parameters if settings.ranks == 1 and trains_all else size.embeddings + 2 * layer
    unreduced = (itemsize * size.embeddings + (itemsize + MASTER_BYTES) * layer) if trains_all else 0
    last_reduction = (itemsize + MASTER_BYTES) * size.embeddings if trains_all else 0
    return Footprint(
        weights=(MASTER_BYTES * trained + itemsize * frozen) // shards,
        optimizer=ADAM_BYTES * trained // shards,
        gradients=MASTER_BYTES * trained // shards + itemsize * gathered + unreduced,
        keeps_gradients=False,
        snapshot=(itemsize * published - size.saved_by(config.engine.quantization)) // shards,
        activations=activations_of(config, size, padded_to, least=last_reduction),
        data_ranks=settings.ranks,
    )
