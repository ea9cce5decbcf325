"""What expert and data parallelism need of vLLM's CPU build, which has neither."""

import functools
import os

import torch
import torch.distributed as dist


def install():
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

    os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")  # if it is unset, each core wants a NUMA node of its own
    CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = gather_rows, sum_own_rows
    CPUUnquantizedExperts.apply = with_own_experts(CPUUnquantizedExperts.apply)


def with_own_experts(apply):
    """Renumbers the experts as this rank holds them. A token's weight for any other rank's becomes zero."""

    @functools.wraps(apply)
    def own_only(experts, *, topk_weights, topk_ids, expert_map, **others):
        if expert_map is not None:
            local = expert_map[topk_ids]
            topk_weights, topk_ids = topk_weights * (local >= 0), local.clamp(min=0)
        return apply(experts, topk_weights=topk_weights, topk_ids=topk_ids, expert_map=None, **others)

    return own_only


def _own_rows(communicator, sizes):
    start = sum(sizes[: communicator.rank_in_group])
    return slice(start, start + sizes[communicator.rank_in_group])


def gather_rows(communicator, tensors, dim, sizes):
    if not torch.is_tensor(tensors):
        return [gather_rows(communicator, tensor, dim, sizes) for tensor in tensors]
    whole = tensors.new_zeros(sum(sizes), *tensors.shape[1:])
    whole[_own_rows(communicator, sizes)] = tensors
    dist.all_reduce(whole, group=communicator.device_group)
    return whole


def sum_own_rows(communicator, tensor, dim, sizes):
    dist.all_reduce(total := tensor.clone(), group=communicator.device_group)
    return total[_own_rows(communicator, sizes)]
