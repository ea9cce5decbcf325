"""Makes the convolutions, linear attention and Mamba layers of a transformers model take the row of a PrefixLayout.

Such a layer mixes tokens only in a few functions of its model's module, behind which transformers puts the best kernel
that is installed. Not all kernels can be told where a sequence ends, and none knows of shared prefixes. So each gets
stacks with a row for each sequence, between which no state can pass. The rest of the layer works on the packed row.

A stack is copied out of the row, and again in the backward pass. So only the row's own inputs are kept until then.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from pitstop.trainers.context_parallel import over_whole_row
from pitstop.trainers.prefix_layout import PrefixLayout, Stack


def keep_sequences_apart(model: nn.Module) -> None:
    """Wraps the kernels of the model's family. A call without a `layout` goes through unchanged."""
    for module in {sys.modules[type(part).__module__] for part in model.modules()}:
        for name, on_layout in _KERNELS.items():
            kernel = vars(module).get(name)
            if kernel and not isinstance(kernel, _Wrapped):
                setattr(module, name, _Wrapped(kernel, on_layout))


@dataclass(frozen=True)
class _Wrapped:
    """Takes the place of a kernel."""

    kernel: Callable
    on_layout: Callable

    @torch.compiler.disable
    def __call__(self, *arguments: Any, layout: PrefixLayout | None = None, **options: Any) -> Any:
        if layout is None:
            return self.kernel(*arguments, **options)
        return self.on_layout(self.kernel, layout, *arguments, **options)


def _convolution(
    kernel: Callable, layout: PrefixLayout, hidden: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any
) -> Tensor:
    def convolve(hidden: Tensor, *parameters: Tensor) -> Tensor:
        return kernel(hidden.mT, *parameters, **options).mT

    return _apart(convolve, layout, [hidden.mT], [weight, bias]).mT  # each channel is a head


def _delta_rule(
    kernel: Callable, layout: PrefixLayout, *inputs: Tensor, g: Tensor, beta: Tensor, **options: Any
) -> tuple[Tensor, None]:
    def attend(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        return kernel(query, key, value, g=g, beta=beta, **options)[0]

    return _apart(attend, layout, [*inputs, g, beta]), None


def _scan(
    kernel: Callable, layout: PrefixLayout, *inputs: Tensor, D: Tensor, dt_bias: Tensor, **options: Any
) -> Tensor:
    def scan(hidden: Tensor, dt: Tensor, B: Tensor, C: Tensor, A: Tensor, D: Tensor, dt_bias: Tensor) -> Tensor:
        return kernel(hidden, dt, A, B, C, D=D, dt_bias=dt_bias, **options)

    hidden, dt, A, B, C = inputs
    return _apart(scan, layout, [hidden, dt, B, C], [A, D, dt_bias])


_KERNELS: dict[str, Callable] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "mamba2_chunk_scan": _scan,
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,  # its layer then calls the convolution and the scan
}


def _apart(
    kernel: Callable[..., Tensor],
    layout: PrefixLayout,
    by_token: Sequence[Tensor],  # each [1, tokens, heads, ...]
    by_head: Sequence[Tensor | None] = (),
) -> Tensor:
    """Returns what a causal `kernel(*by_token, *by_head)` gives each token in its own sequence."""
    count = len(by_token)

    def on_stack(stack: Stack, *inputs: Tensor) -> Tensor:
        output = kernel(*(rows[stack.places] for rows in inputs[:count]), *inputs[count:])
        return output.flatten(0, 1).index_select(0, stack.new)

    def on_row(*inputs: Tensor) -> Tensor:
        stacks, order = layout.stacks
        outputs = [checkpoint(on_stack, stack, *inputs, use_reentrant=False) for stack in stacks]
        return torch.cat(outputs).index_select(0, order)

    return over_whole_row(on_row, layout.context, [rows.squeeze(0) for rows in by_token], by_head)[None]
