"""Estimates the GPU memory of one Megatron rank."""

import math
from dataclasses import replace

import torch

from pitstop.algorithms.registry import roles_of
from pitstop.config.schema import Config
from pitstop.models.size import ModelSize
from pitstop.trainers.footprint import ADAM_BYTES, MASTER_BYTES, Footprint, activations_of
from pitstop.trainers.lora import publishes_merged
from pitstop.trainers.lora_targets import spec_for


def footprint(config: Config, size: ModelSize, padded_to: int) -> Footprint:
    """Counts a pipeline's first stage, which holds as many micro-batches as there are stages."""
    settings, roles, itemsize = config.trainer, roles_of(config), getattr(torch, config.dtype).itemsize
    tp, pp, data_ranks = settings.tp, settings.pp, settings.ranks // (settings.tp * settings.pp)
    embeddings = (size.embeddings if pp == 1 else size.vocabulary * size.hidden) // tp
    share = math.ceil(size.layers / pp) / size.layers  # of the layers, in the largest stage
    dense = embeddings + int(share * (size.parameters - size.embeddings - size.experts)) // tp
    experts = int(share * size.experts) // (tp * settings.ep)
    held = dense + experts
    own = dense // data_ranks + experts // (data_ranks // settings.ep)  # that it updates, as one of their replicas
    masters = MASTER_BYTES * own if itemsize < MASTER_BYTES else 0
    saved = size.saved_by(config.engine.quantization) * (held - embeddings) // (size.parameters - size.embeddings)
    trained = ("value" in roles) + (not settings.lora_rank)  # whole models
    models = trained + 1 if settings.lora_rank else len(roles)  # with LoRA, the base is also the reference
    whole = Footprint(
        weights=itemsize * held * models + masters * trained,
        optimizer=ADAM_BYTES * own * trained,
        gradients=MASTER_BYTES * held * trained + (itemsize * embeddings if trained else 0),
        keeps_gradients=True,
        snapshot=itemsize * held - saved,
        activations=activations_of(config, size, padded_to),
        data_ranks=data_ranks,
        stages=pp,
        # Otherwise a layer has collectives inside it, or modules that torch does not compile.
        compiles=tp == 1 and not size.experts and not settings.transformer_engine,
    )
    return _with_lora(whole, config, size, share) if settings.lora_rank else whole


def _with_lora(base: Footprint, config: Config, size: ModelSize, share: float) -> Footprint:
    """Adds the adapters of that `share` of the layers, as if no tensor- or data-parallel ranks divided them."""
    settings, itemsize = config.trainer, getattr(torch, config.dtype).itemsize
    spec = spec_for(size.model, settings)
    factors = int(share * (spec.parameters - spec.of_experts + spec.of_experts / settings.ep))
    adapted = sum(map(math.prod, spec.layers.values())) + sum(map(math.prod, spec.experts.values())) / settings.ep
    merged = int(itemsize * share * adapted / settings.tp) if publishes_merged(config) else 0
    # An adapter keeps its layer's gathered inputs, and those of experts keep their outputs in float32.
    more = itemsize * 2 * size.hidden if settings.tp > 1 else 0
    more += MASTER_BYTES * (size.routed * size.hidden + 3 * size.mlp // settings.tp) if spec.experts else 0
    activations = base.activations
    return replace(
        base,
        weights=base.weights + MASTER_BYTES * factors + merged,
        optimizer=base.optimizer + ADAM_BYTES * factors,
        gradients=base.gradients + MASTER_BYTES * factors,
        snapshot=base.snapshot if merged else itemsize * factors,
        activations=replace(activations, kept=activations.kept + more, working=activations.working + more),
    )
