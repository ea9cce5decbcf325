"""Estimates the GPU memory of one Megatron rank."""

import torch

from pitstop.algorithms.registry import roles_of
from pitstop.config.schema import Config
from pitstop.models.size import ModelSize
from pitstop.trainers.footprint import ADAM_BYTES, MASTER_BYTES, Footprint, activations_of


def footprint(config: Config, size: ModelSize, padded_to: int) -> Footprint:
    """Counts a pipeline's first stage, which holds as many micro-batches as there are stages."""
    settings, roles, itemsize = config.trainer, roles_of(config), getattr(torch, config.dtype).itemsize
    tp, pp, data_ranks = settings.tp, settings.pp, settings.ranks // (settings.tp * settings.pp)
    embeddings = (size.embeddings if pp == 1 else size.vocabulary * size.hidden) // tp
    dense = embeddings + (size.parameters - size.embeddings - size.experts) // (tp * pp)
    experts = size.experts // (tp * pp * settings.ep)
    trained, held = len(roles) - ("reference" in roles), dense + experts
    own = dense // data_ranks + experts // (data_ranks // settings.ep)  # that it updates, as one of their replicas
    masters = MASTER_BYTES * own if itemsize < MASTER_BYTES else 0
    saved = size.saved_by(config.engine.quantization) * (held - embeddings) // (size.parameters - size.embeddings)
    return Footprint(
        weights=itemsize * held * len(roles) + masters * trained,
        optimizer=ADAM_BYTES * own * trained,
        gradients=MASTER_BYTES * held * trained + itemsize * embeddings,
        keeps_gradients=True,
        snapshot=itemsize * held - saved,
        activations=activations_of(config, size, padded_to),
        data_ranks=data_ranks,
        stages=pp,
        compiles=tp == 1 and not size.experts,  # otherwise a layer has collectives inside it
    )
