"""Runs a GPU's fused attention kernels over the bundles of a PrefixLayout, as one operator that torch can compile.

FlashAttention takes a bundle of branches in one call. cuDNN takes a long branch, where it is the faster of the two.
Both are called as operators, because torch's `varlen_attn` changes with each release.

A bundle's keys are copied out of the row, and again in the backward pass. So what is kept between the passes is the
row's own queries, keys, values and outputs, however many branches share a prefix.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pitstop.trainers.prefix_layout import Bundle, Bundles

_aten = torch.ops.aten
_CUDNN_LENGTHS = 8  # between one power of two and the next; cuDNN takes over a second to plan for each new length


def flash_takes(query: Tensor) -> bool:
    """Says whether FlashAttention trains with these queries, on a GPU that has it."""
    size = query.shape[-1]
    return query.dtype in (torch.bfloat16, torch.float16) and size % 8 == 0 and (size <= 192 or size == 256)


def flash_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bundles: Bundles,
    scale: float | None,
    window: int | None,
    sinks: Tensor | None,
) -> Tensor:
    """Does as `prefix_attention.attend` does, for values of the keys' size."""
    return _forward(query, key, value, bundles.table, bundles.keys, bundles.bounds, sinks, scale, window)[0]


@torch.library.custom_op("pitstop::attend", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    keys: Tensor,
    bounds: Tensor,
    sinks: Tensor | None,
    scale: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and the logsumexp of each query's scores as [heads, tokens].

    The kernels know no sinks, so both are corrected for those afterwards. From them, the kernels' gradients are right.
    """
    outputs, sums = [], []
    for bundle in Bundles(table, keys, bounds):
        inputs = _own(bundle, query), _attended(bundle, key), _attended(bundle, value)
        kernel = _Cudnn if _Cudnn.takes(bundle, query, window) else _Flash
        output, logsumexp = kernel(bundle, scale, window).forward(*inputs)
        outputs.append(output)
        sums.append(logsumexp)
    output, logsumexp = _joined(outputs), _joined(sums, dim=1)
    if sinks is None:
        return output, logsumexp
    with_sinks = torch.logaddexp(logsumexp, sinks.float()[:, None])
    return output.mul_((logsumexp - with_sinks).exp().T[..., None]), with_sinks


@torch.library.custom_op("pitstop::attend_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    output: Tensor,
    logsumexp: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    keys: Tensor,
    bounds: Tensor,
    scale: float | None,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the queries, keys and values. A prefix gets one from every branch, summed in float32."""
    grad_queries = []
    grad_keys, grad_values = (part.new_zeros(part.shape, dtype=torch.float32) for part in (key, value))
    for bundle in Bundles(table, keys, bounds):
        inputs = _own(bundle, query), _attended(bundle, key), _attended(bundle, value)
        results = _own(bundle, output), logsumexp[:, bundle.queries].contiguous()
        kernel = _Cudnn if _Cudnn.takes(bundle, query, window) else _Flash
        grad_query, *others = kernel(bundle, scale, window).backward(_own(bundle, gradient), *inputs, *results)
        grad_queries.append(grad_query)
        for total, part in zip((grad_keys, grad_values), others, strict=True):
            if bundle.shares_keys:
                total.index_add_(0, bundle.keys, part.float())
            else:
                total[bundle.queries] += part
    return _joined(grad_queries), grad_keys.to(key.dtype), grad_values.to(value.dtype)


@_forward.register_fake
def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), query.new_empty((query.shape[1], query.shape[0]), dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(part.new_empty(part.shape) for part in arguments[3:6])


def _keep(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*output, *tensors)


def _gradients(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    output, logsumexp, *inputs, sinks = ctx.saved_tensors
    grad_sinks = None
    if sinks is not None:
        shares = (sinks.float()[:, None] - logsumexp).exp()
        grad_sinks = -(shares * (gradient.float() * output).sum(-1).T).sum(-1).to(sinks.dtype)
    gradients = _backward(gradient, output, logsumexp, *inputs, ctx.scale, ctx.window)
    return *gradients, None, None, None, grad_sinks, None, None


_forward.register_autograd(_gradients, setup_context=_keep)


class _Flash:
    """Calls FlashAttention, which lines up each branch's last query with its last key."""

    def __init__(self, bundle: Bundle, scale: float | None, window: int | None) -> None:
        max_queries = max(2, bundle.max_queries)  # at 1 it takes a path for decoding, which has no gradient
        self._arguments = (*bundle.bounds, max_queries, bundle.max_keys, 0.0, True)  # no dropout; causal
        sides = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        self._options = {"scale": scale, **sides}

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        return _aten._flash_attention_forward(*inputs, *self._arguments, False, **self._options)[:2]

    def backward(self, gradient: Tensor, *kept: Tensor) -> tuple[Tensor, ...]:
        for_dropout = gradient.new_empty(2, dtype=torch.uint64), gradient.new_empty(0)
        return _aten._flash_attention_backward(gradient, *kept, *self._arguments, *for_dropout, **self._options)


class _Cudnn:
    """Calls cuDNN on one branch. Queries of zeros stand for its prefix, and all is padded to one of a few lengths."""

    @staticmethod
    def takes(bundle: Bundle, query: Tensor, window: int | None) -> bool:
        return (
            bundle.is_long
            and window is None
            and query.shape[-1] in (64, 128)
            and torch.backends.cudnn.is_available()
            and torch.cuda.get_device_capability(query.device)[0] in (9, 10)
        )

    def __init__(self, bundle: Bundle, scale: float | None, window: int | None) -> None:
        self._scale, self._start, self._stop = scale, bundle.max_keys - bundle.max_queries, bundle.max_keys
        step = 2 ** (self._stop.bit_length() - 1) // _CUDNN_LENGTHS
        self._length = math.ceil(self._stop / step) * step

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        padded = map(self._padded, inputs)
        output, sums, *_ = _aten._scaled_dot_product_cudnn_attention(*padded, None, True, 0.0, True, scale=self._scale)
        return self._cut(output, self._start), sums[0].flatten(1)[:, self._start : self._stop]

    def backward(self, gradient: Tensor, *kept: Tensor) -> tuple[Tensor, ...]:
        *tensors, logsumexp = kept
        sums = F.pad(logsumexp, (self._start, self._length - self._stop))[None, :, :, None]
        seed = offset = gradient.new_zeros((), dtype=torch.long)
        unused, lengths = [None] * 3, [self._length] * 2  # no bias, and no bounds
        query, key, value = _aten._scaled_dot_product_cudnn_attention_backward(
            *map(self._padded, (gradient, *tensors)),
            sums,
            seed,
            offset,
            *unused,
            *lengths,
            0.0,
            True,
            scale=self._scale,
        )
        return self._cut(query, self._start), self._cut(key, 0), self._cut(value, 0)

    def _padded(self, rows: Tensor) -> Tensor:
        """Turns [tokens, heads, head size], which ends where the branch does, into [1, heads, length, head size]."""
        return F.pad(rows, (0, 0, 0, 0, self._stop - len(rows), self._length - self._stop))[None].transpose(1, 2)

    def _cut(self, padded: Tensor, start: int) -> Tensor:
        return padded[0].transpose(0, 1)[start : self._stop]


def _own(bundle: Bundle, rows: Tensor) -> Tensor:
    return rows[bundle.queries].contiguous()


def _attended(bundle: Bundle, rows: Tensor) -> Tensor:
    return rows.index_select(0, bundle.keys) if bundle.shares_keys else _own(bundle, rows)


def _joined(parts: list[Tensor], dim: int = 0) -> Tensor:
    """Concatenates parts into memory that starts with them, as compiled code expects of an operator's outputs."""
    if len(parts) == 1 and parts[0].is_contiguous() and not parts[0].storage_offset():
        return parts[0]
    return torch.cat(parts, dim).contiguous()
