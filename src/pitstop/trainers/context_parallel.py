"""Divides a micro-batch's row between the ranks of a context-parallel group, for any backend.

Each rank has every n-th token, and so an equal part of the prompts, the sampled tokens and the images. Most of a model
works on one token at a time, and needs no more. For a kernel that mixes tokens, the ranks trade their tokens of all
heads for all tokens of some heads, and then trade back, as in DeepSpeed's Ulysses.

To a backend these ranks are data-parallel: each finds the gradient that its own tokens cause, and it adds those up.
"""

import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def context_group(data_rank: int, size: int, timeout_s: float) -> dist.ProcessGroup | None:
    """Joins ranks that hold the same part of the model in `size` neighbouring data-parallel ranks, as a collective."""
    if size == 1:
        return None
    data_ranks = [data_rank] * dist.get_world_size()
    dist.all_gather_object(data_ranks, data_rank)
    holders = [[rank for rank, its in enumerate(data_ranks) if its == each] for each in sorted(set(data_ranks))]
    neighbours = (holders[first : first + size] for first in range(0, len(holders), size))
    groups = [list(ranks) for some in neighbours for ranks in zip(*some, strict=True)]
    return dist.new_subgroups_by_enumeration(groups, timedelta(seconds=timeout_s))[0]


def over_whole_row(
    kernel: Callable[..., Tensor],
    group: dist.ProcessGroup | None,
    by_token: Sequence[Tensor],  # each [tokens, heads, ...]; a head of one that has fewer serves several neighbours
    by_head: Sequence[Tensor | None] = (),  # each [heads, ...]
) -> Tensor:
    """Returns this rank's tokens of `kernel(*by_token, *by_head)`, which must treat each head alone.

    Heads are repeated, or heads of zeros are added, until the ranks can have equally many.
    """
    if group is None:
        return kernel(*by_token, *by_head)
    ranks, heads = group.size(), max(part.shape[1] for part in by_token)
    parts = [_divisible(part, heads, ranks).unflatten(1, (ranks, -1)) for part in by_token]
    own = [
        part if part is None else _divisible(part[None], heads, ranks)[0].chunk(ranks)[group.rank()] for part in by_head
    ]
    output = kernel(*(part.flatten(0, 1) for part in _exchange(parts, group.group_name)), *own)
    return _exchange([output.unflatten(0, (-1, ranks))], group.group_name)[0].flatten(1, 2)[:, :heads]


def gathered(own: Tensor, is_own: Tensor, group: dist.ProcessGroup | None) -> Tensor:
    """Returns the rows that all ranks have between them. Only this rank's own, where `is_own`, carry a gradient."""
    whole = own.new_zeros(len(is_own), *own.shape[1:]).index_put_((is_own,), own.detach())
    dist.all_reduce(whole, group=group)
    return whole.index_put((is_own,), own)


def _divisible(part: Tensor, heads: int, ranks: int) -> Tensor:
    spare = -heads % ranks
    if spare or part.shape[1] % ranks:
        wanted = heads if spare else math.lcm(int(part.shape[1]), ranks)
        part = part.repeat_interleave(wanted // part.shape[1], dim=1)
    return torch.cat([part, part.new_zeros(len(part), spare, *part.shape[2:])], dim=1) if spare else part


@torch.library.custom_op("pitstop::exchange", mutates_args=())
def _exchange(parts: list[Tensor], group_name: str) -> list[Tensor]:
    """Sends each rank its index of every part's second dimension, which afterwards counts the ranks that sent.

    That is its own inverse, and so its own gradient. It is one operator for all the parts, so that ranks send them in
    the same order whether or not they run compiled.
    """
    group, results = dist.distributed_c10d._resolve_process_group(group_name), []  # type: ignore[arg-type]
    for part in parts:
        sent = part.transpose(0, 1).contiguous()
        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=group)
        results.append(part.new_empty(part.shape).copy_(received.transpose(0, 1)))
    return results


@_exchange.register_fake
def _exchanged_shapes(parts: list[Tensor], group_name: str) -> list[Tensor]:
    return [part.new_empty(part.shape) for part in parts]


def _keep(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    ctx.group_name = inputs[1]


_exchange.register_autograd(lambda ctx, gradients: (_exchange(gradients, ctx.group_name), None), setup_context=_keep)
