"""Lets an MoE layer run under tensor parallelism in a model that has no sequence parallelism."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel


def scatter_tokens(layer: Any) -> None:
    """Divides the tokens between tensor-parallel ranks on the way to the routed experts, and gathers them afterwards.

    Megatron's layer expects each rank to bring different tokens, and would compute the same ones once for each rank.
    """
    routed, group = layer.forward, layer.tp_group
    layer.use_shared_expert = False  # it takes all the tokens on every rank

    def forward(hidden: torch.Tensor, **options: Any) -> tuple[torch.Tensor, None]:
        tokens = hidden.reshape(-1, 1, hidden.shape[-1])
        padded = F.pad(tokens, (0, 0, 0, 0, 0, -len(tokens) % group.size()))
        output, _ = routed(tensor_parallel.scatter_to_sequence_parallel_region(padded, group), **options)
        output = tensor_parallel.gather_from_sequence_parallel_region(output, False, group)
        output = output[: len(tokens)].reshape(hidden.shape)
        return (output + layer.shared_experts(hidden) if layer.shared_experts else output), None

    layer.forward = forward
