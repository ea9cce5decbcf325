"""Collectives with uneven parts, which Megatron's experts use. NCCL takes them as they come, and gloo does not."""

import torch
import torch.distributed as dist


def allow_uneven_parts():
    all_to_all_single = dist.all_to_all_single

    def all_to_all(output, data, output_split_sizes=None, input_split_sizes=None, **options):
        # Megatron turns the sizes from tensors into numbers only when it moves them off a GPU.
        sizes = (s.tolist() if torch.is_tensor(s) else s for s in (output_split_sizes, input_split_sizes))
        return all_to_all_single(output, data, *sizes, **options)

    def all_gather(parts, mine, group=None):
        parts[dist.get_rank(group)].copy_(mine)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)

    def reduce_scatter(mine, parts, group=None):
        dist.all_reduce(total := torch.cat(parts), group=group)
        mine.copy_(total.split([len(part) for part in parts])[dist.get_rank(group)])

    dist.all_to_all_single, dist.all_gather, dist.reduce_scatter = all_to_all, all_gather, reduce_scatter
