"""Shares a layer's experts between ranks. Tokens travel to the ranks that hold their experts, and weights stay."""

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from pitstop.models.experts import run_experts, take_over


def share_experts(experts: Any, mesh: DeviceMesh) -> None:
    """Leaves each rank of the mesh an equal run of the experts of a module on `meta`, with their adapters."""
    for module in experts.modules():
        for name, whole in list(module.named_parameters(recurse=False)):
            own = distribute_tensor(whole.detach(), mesh, [Shard(0)], src_data_rank=None)
            module.register_parameter(name, nn.Parameter(own, whole.requires_grad))
    take_over(experts, functools.partial(_run_where_held, group=mesh.get_group()))
    # Whether or not a rank compiles a micro-batch, it must exchange rows at the same points as the others.
    experts.forward = torch.compiler.disable(experts.forward)


def _run_where_held(experts: Any, rows: torch.Tensor, ids: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Does as `run_experts` does, for ids among all the layer's experts. It is a collective."""
    ranks, count = group.size(), experts.down_proj.shape[0]
    to_each = torch.searchsorted(ids, torch.arange(count + 1, device=ids.device)).diff()
    dist.all_to_all_single(from_each := torch.empty_like(to_each), to_each, group=group)
    sent, received = torch.stack([to_each, from_each]).view(2, ranks, -1).sum(-1).tolist()
    own = torch.arange(count // ranks, device=ids.device).repeat(ranks)
    own_ids, order = own.repeat_interleave(from_each, output_size=sum(received)).sort(stable=True)

    # FSDP takes the mean of an expert's gradient over its holders only, though it has the tokens of `ranks` times as
    # many. So between the two exchanges the gradient is that much smaller.
    arrived = _Exchange.apply(rows, sent, received, group, ranks)[order]
    if len(arrived):
        outputs = run_experts(experts, arrived, own_ids)
    else:  # a grouped product needs a row, and FSDP needs a gradient
        outputs = run_experts(experts, F.pad(arrived, (0, 0, 0, 1)), ids.new_zeros(1))[:0]
    return _Exchange.apply(torch.empty_like(outputs).index_copy_(0, order, outputs), received, sent, group, 1 / ranks)


class _Exchange(torch.autograd.Function):
    """Sends so many rows to each rank, and receives so many from each. Their gradient goes back times a factor."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        rows, ctx.sent, ctx.received, ctx.group, ctx.factor = arguments
        return _all_to_all(rows, ctx.sent, ctx.received, ctx.group)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return _all_to_all(gradient, ctx.received, ctx.sent, ctx.group).mul_(ctx.factor), None, None, None, None


def _all_to_all(rows: torch.Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> torch.Tensor:
    arrived = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group)
    return arrived
