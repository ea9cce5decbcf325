"""Runs a micro-batch through a Megatron model, which attends over its PrefixLayout if it has one."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams

from pitstop.models.megatron.attention import TorchAttention
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.prefix_attention import attend
from pitstop.trainers.prefix_layout import PrefixLayout


@dataclass
class _Packed(PackedSeqParams):
    """Carries a layout. Megatron hands it on to attention, and keeps it for layers that are recomputed."""

    layout: PrefixLayout | None = None


class LayoutAttention(TorchAttention):
    """Attends over a micro-batch's PrefixLayout if it has one, and otherwise over its padded rows."""

    def forward(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, masked: torch.Tensor | None, **options: Any
    ) -> torch.Tensor:
        if (packed := options.get("packed_seq_params")) is None:
            return super().forward(query, key, value, masked)
        width = len(query)
        query, key, value = query.squeeze(1), key.squeeze(1), value.squeeze(1)
        if not (filler := width - len(packed.layout.tokens)):
            return attend(query, key, value, packed.layout, self.scale).flatten(1)[:, None]
        output = attend(query[:-filler], key[:-filler], value[:-filler], packed.layout, self.scale)
        return F.pad(output.flatten(1), (0, 0, 0, filler))[:, None]


def run_batch(model: Any, rotary: torch.nn.Module, batch: MicroBatch, **options: Any) -> torch.Tensor:
    """Calls `model`, whose rotary embedding is `rotary`, on the micro-batch's inputs."""
    inputs = filled(batch.inputs)
    if not batch.layout:
        return model(inputs, None, None, **options)
    packed, positions = _Packed(layout=batch.layout), filled(batch.layout.positions)
    packed.max_seqlen_q = packed.max_seqlen_kv = batch.layout.longest
    # Megatron ignores position ids, and gives the angles of positions 0, 1, 2... to the row's tokens in turn.
    with rotary.register_forward_hook(lambda _module, _arguments, angles: angles[positions]):
        return model(inputs, None, None, packed_seq_params=packed, **options)


def filled(rows: torch.Tensor) -> torch.Tensor:
    """Appends zeros to each row, until sequence parallelism can give every tensor-parallel rank an equal stretch."""
    return F.pad(rows, (0, -rows.shape[-1] % parallel_state.get_tensor_model_parallel_world_size()))
