"""Estimates the GPU memory of one trainer rank, before it starts. Each backend adds how it holds its state."""

import importlib.util
import math
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch

from pitstop.config.schema import Config
from pitstop.models.size import ModelSize
from pitstop.trainers.activations import Activations
from pitstop.trainers.compiled import CHUNK_LOGITS, FUSED_CHUNK_LOGITS

MASTER_BYTES, ADAM_BYTES = 4, 8  # for each parameter that trains
_MASK_BYTES = 20  # for each id of a sampling mask: itself, its index, and its logit
# For each token and channel, what transformers' own code for a recurrent layer takes, by the package that replaces it.
_RECURRENT_BYTES = {"fla": 48, "mamba_ssm": 96}
_MARGIN_OF_RANKS = 1.1  # on the activations of several ranks, which cannot go on if one runs out of memory


@dataclass(frozen=True)
class Footprint:
    """Holds the bytes that the fullest rank needs for all its models."""

    weights: int
    optimizer: int
    gradients: int  # with any copies of weights that only a pass needs
    keeps_gradients: bool  # whether their memory stays taken between steps
    snapshot: int  # its part of one
    activations: Activations
    data_ranks: int  # that share out a batch
    stages: int = 1  # of a pipeline
    compiles: bool = True  # whether its layers are known to compile whole


@runtime_checkable
class KnowsItsMemory(Protocol):
    """Marks a trainer's adapter that can say how it would run a model on GPUs. Any other is taken to be like FSDP2."""

    @staticmethod
    def why_padded(config: Config, size: ModelSize) -> str:
        """Returns why the model takes padded rows, or nothing if it takes packed ones."""

    @staticmethod
    def footprint(config: Config, size: ModelSize, padded_to: int) -> Footprint:
        """Estimates a rank's memory. `padded_to` is the longest sequence if rows are padded, and otherwise 0."""


def activations_of(config: Config, size: ModelSize, padded_to: int, least: int = 0) -> Activations:
    """Counts what autograd keeps of a gated MLP and of attention with normed queries and keys.

    Compiled code keeps a tensor before and after each matrix product. Eager code also keeps norms' inputs in float32.
    Tensor parallelism comes with sequence parallelism, and so divides all but the tokens that go to experts.
    """
    itemsize, tp = getattr(torch, config.dtype).itemsize, config.trainer.tp
    attention, routed = (size.queries + size.keys) // tp, size.routed * size.hidden
    if config.trainer.compile:
        kept = itemsize * (4 * size.hidden // tp + 3 * attention + 3 * size.mlp // tp + 2 * routed)
    else:
        kept = itemsize * (8 * size.hidden // tp + 5 * attention + 4 * size.mlp // tp + 3 * routed)
    kept += itemsize * (2 if config.trainer.compile else 4) * sum(size.recurrent) // size.layers
    if (cp := config.trainer.cp) > 1:  # attention's output before and after its exchange, and repeated keys and values
        kv_heads = max(1, size.heads * size.keys // size.queries // tp)
        keys = min(size.queries // tp, size.queries // size.heads * math.lcm(kv_heads, cp))
        kept += itemsize * (size.queries // tp + 2 * (keys - size.keys // tp))
    if padded_to:  # its attention may keep every score, and a recurrent layer computes in float32
        scores = 0 if size.model.config._attn_implementation == "sdpa" else size.heads * padded_to * (4 + itemsize)
        kept = kept * 3 // 2 + scores // tp
    columns = size.vocabulary // tp
    if config.trainer.compile:
        logits, chunk_targets, chunk_logits = columns * itemsize, FUSED_CHUNK_LOGITS // columns, columns * itemsize
    else:
        logits, chunk_targets, chunk_logits = 0, CHUNK_LOGITS // columns, columns * (8 + 2 * itemsize)
    if kept_ids := config.rollout.most_kept:
        logits += _MASK_BYTES * kept_ids
    if config.algorithm.entropy and (kept_ids or not config.trainer.compile):  # it has a gradient of its own
        chunk_logits += columns * itemsize
    checkpoint = size.hidden * itemsize // tp
    head, margin = (logits, max(1, chunk_targets), chunk_logits), 1.0 if config.trainer.ranks == 1 else _MARGIN_OF_RANKS
    return Activations(size.layers, kept, checkpoint, kept // 2 + _recurrent_bytes(config, size), *head, least, margin)


def _recurrent_bytes(config: Config, size: ModelSize) -> int:
    """Returns what a recurrent layer works in for each token, unless the trainer is known to have kernels for it."""
    package = "fla" if hasattr(size.config.get_text_config(), "linear_num_value_heads") else "mamba_ssm"
    has_kernels = not config.trainer.python and importlib.util.find_spec(package)
    return 0 if has_kernels else _RECURRENT_BYTES[package] * max(size.recurrent, default=0)
