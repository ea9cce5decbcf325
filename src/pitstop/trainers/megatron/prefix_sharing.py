"""Makes a Megatron model with local layers attend over a PrefixLayout."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams

from pitstop.models.megatron.attention import TorchAttention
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
        return attend(query.squeeze(1), key.squeeze(1), value.squeeze(1), packed.layout).flatten(1)[:, None]


def run_shared(model: Any, rotary: torch.nn.Module, layout: PrefixLayout, **options: Any) -> torch.Tensor:
    """Calls `model`, whose rotary embedding is `rotary`, on the layout's row."""
    packed = _Packed(layout=layout)
    packed.max_seqlen_q = packed.max_seqlen_kv = layout.longest
    # Megatron ignores position ids, and gives the angles of positions 0, 1, 2... to the row's tokens in turn.
    with rotary.register_forward_hook(lambda _module, _arguments, angles: angles[layout.positions]):
        return model(layout.tokens[None], None, None, packed_seq_params=packed, **options)
