"""Computes a linear layer with a LoRA adapter, in the same way for the trainer and for every engine.

Early in a run an adapter changes a layer's output by far less than the spacing of half-precision values. Added to an
output that is already rounded, as peft, vLLM and SGLang add it, nearly all of that change is rounded away again. So
here the adapter's product is the starting value of the weight's matrix product, and the sum is rounded once.
"""

from typing import Any

import torch
import torch.nn.functional as F

_ALIGNMENT = 8  # elements, which the fast matrix products need of a row


def factor_names(layer: str) -> tuple[str, str]:
    """Returns the names of a layer's two factors, which are [rank, inputs] and [outputs, rank]."""
    return f"{layer}.lora_A.weight", f"{layer}.lora_B.weight"


def aligned_factors(down: torch.Tensor, up: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Pads two factors, or stacks of them, with zeros to a rank that the fast matrix products take."""
    spare = -up.shape[-1] % _ALIGNMENT
    return F.pad(down, (0, 0, 0, spare)), F.pad(up, (0, spare))


def adapted_linear(
    inputs: torch.Tensor,
    weight: torch.Tensor,  # [outputs, inputs]; it gets no gradient
    bias: torch.Tensor | None,
    down: torch.Tensor,
    up: torch.Tensor,
    scale: float,
) -> torch.Tensor:
    """Returns `linear(inputs, weight + scale * up @ down, bias)`."""
    rows = inputs.reshape(-1, inputs.shape[-1])
    add = _uncompiled_sum if torch.compiler.is_compiling() else _sum_of_products
    outputs = add(rows, weight, rows @ down.T, up, scale).view(*inputs.shape[:-1], weight.shape[0])
    return outputs if bias is None else outputs + bias


def _sum_of_products(
    rows: torch.Tensor, weight: torch.Tensor, hidden: torch.Tensor, up: torch.Tensor, scale: float
) -> torch.Tensor:
    return (hidden @ up.T).addmm_(rows, weight.T, beta=scale)


# A compiler would be free to round the two products apart, and could not add in place.
_uncompiled_sum = torch.library.custom_op("pitstop::sum_of_products", _sum_of_products, mutates_args=())


@_uncompiled_sum.register_fake
def _shape_of_sum(rows: torch.Tensor, weight: torch.Tensor, *_: Any) -> torch.Tensor:
    return rows.new_empty(rows.shape[0], weight.shape[0])


def _keep_for_backward(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    _, *factors, ctx.scale = inputs
    ctx.save_for_backward(*factors)


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    weight, hidden, up = ctx.saved_tensors
    return gradient @ weight, None, gradient @ up * ctx.scale, gradient.T @ hidden * ctx.scale, None


_uncompiled_sum.register_autograd(_backward, setup_context=_keep_for_backward)
