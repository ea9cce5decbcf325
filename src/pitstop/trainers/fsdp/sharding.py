"""Lays a model out over the ranks with FSDP2: in copies, in shards of a copy, and in shares of the experts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from pitstop.config.schema import TrainerConfig
from pitstop.models.experts import stacked_experts, take_over
from pitstop.trainers.fsdp.expert_parallel import share_experts


def blocks_of(model: Any) -> list[nn.Module]:
    """Returns the decoder's layers, which are the members of its outermost module lists."""
    blocks, pending = [], [model.get_decoder()]
    while pending:
        module = pending.pop()
        if isinstance(module, nn.ModuleList):
            blocks += [block for block in module if type(block).__name__ in (model._no_split_modules or ())]
        else:
            pending += module.children()
    return blocks


def shard(
    network: nn.Module,
    blocks: Sequence[nn.Module],
    settings: TrainerConfig,
    device: torch.device,
    dtype: torch.dtype,
    reshards: bool,
) -> None:
    """Shards a network on `meta`. What trains is held in float32, and a pass gathers a block at a time in `dtype`.

    Neighbouring ranks are likely to share a node. So they shard one copy, and the nearest share its experts.
    """
    for parameter in network.parameters():  # buffers such as rotary tables keep their dtype
        if parameter.dtype != (held := torch.float32 if parameter.requires_grad else dtype):
            parameter.data = parameter.data.to(held)
    # Inputs are left alone: rotary tables and the like come in the dtype the model wants.
    precision = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    copies = {"dp_replicate": settings.dp_replicate} if settings.dp_replicate > 1 else {}
    shards = dist.get_world_size() // settings.dp_replicate

    if settings.ep == 1:
        for experts in stacked_experts(network).values():
            take_over(experts)
    else:
        mesh = _mesh(device, **copies, ep_shard=shards // settings.ep, ep=settings.ep)
        for experts in stacked_experts(network).values():
            share_experts(experts, mesh["ep"])
            fully_shard(experts, mesh=mesh[(*copies, "ep_shard")], mp_policy=precision, reshard_after_forward=True)
    mesh = _mesh(device, **copies, dp_shard=shards)
    for block in blocks:
        fully_shard(block, mesh=mesh, mp_policy=precision, reshard_after_forward=reshards)
    fully_shard(network, mesh=mesh, mp_policy=precision)


def optimizer_groups(masters: Iterable[Any]) -> list[dict[str, list[nn.Parameter]]]:
    """Groups sharded parameters by their mesh, since one fused update takes only one."""
    groups = defaultdict(list)
    for master in masters:
        groups[master.device_mesh].append(master)
    return [{"params": group} for group in groups.values()]


def gradient_norm(shards: Sequence[torch.Tensor], copies: int, device: torch.device) -> float:
    """Returns the norm of a gradient whose every element is in the `shards` of so many ranks. It is a collective."""
    squares = nn.utils.get_total_norm(shards).to(device).square()
    dist.all_reduce(squares)
    return (squares / copies).sqrt().item()


def _mesh(device: torch.device, **sizes: int) -> DeviceMesh:
    return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
