"""Lets an MoE layer run under tensor parallelism in a model that has no sequence parallelism."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel


def scatter_tokens(layer: Any, group: dist.ProcessGroup) -> None:
    """Divides the tokens between tensor-parallel ranks on the way into the layer, and gathers them on the way out.

    Megatron's layer expects each rank to bring different tokens, but its local norms refuse sequence parallelism. Fed
    the same tokens on every rank, it would count the experts' gradients once for each.
    """
    forward = layer.forward

    def divided(hidden: torch.Tensor, **options: Any) -> tuple[torch.Tensor, None]:
        tokens = hidden.reshape(-1, 1, hidden.shape[-1])
        padded = F.pad(tokens, (0, 0, 0, 0, 0, -len(tokens) % group.size()))
        output, _ = forward(tensor_parallel.scatter_to_sequence_parallel_region(padded, group), **options)
        output = tensor_parallel.gather_from_sequence_parallel_region(output, False, group)
        return output[: len(tokens)].reshape(hidden.shape), None

    def summed(gradient: torch.Tensor) -> torch.Tensor:
        dist.all_reduce(total := gradient.clone(), group=group)
        return total

    layer.forward = divided
    layer.router.weight.register_hook(summed)  # each rank's router has seen only its own tokens
    layer.training = False  # all that the layer does with this flag is insist on sequence parallelism
