"""What expert and data parallelism need on a CPU, where SGLang's plain-torch paths have neither."""

import functools
from unittest import mock


def mix_own_experts(mix, layer, x, chosen, config):
    """Leaves out the experts of other ranks, which have the number -1."""
    if (own := chosen.topk_ids >= 0).all() and len(x):
        return mix(layer, x, chosen, config)
    tokens, total = own.nonzero()[:, 0], x.new_zeros(x.shape)
    each = chosen._replace(topk_weights=chosen.topk_weights[own, None], topk_ids=chosen.topk_ids[own, None])
    return total.index_add_(0, tokens, mix(layer, x[tokens], each, config)) if len(tokens) else total


def install():
    from sglang.srt.distributed import parallel_state
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper
    from sglang.srt.runtime_context import get_parallel

    mix, sleep = fused_moe_native.moe_forward_native, IdleSleeper.maybe_sleep

    def sleep_briefly(sleeper):
        """A group that sleeps holds up the others, and wakes only for requests of its own."""
        return sleeper.poller.poll(20) if get_parallel().attn_dp_enabled else sleep(sleeper)

    fused_moe_native.moe_forward_native, IdleSleeper.maybe_sleep = (
        functools.partial(mix_own_experts, mix),
        sleep_briefly,
    )
    groups = parallel_state.GroupCoordinator
    for name in ("all_gather_into_tensor", "all_gatherv", "reduce_scatter_tensor", "reduce_scatterv"):
        setattr(groups, name, mock.patch.object(parallel_state, "_is_cpu", True)(getattr(groups, name)))
    dp_attention.memcpy_func = dp_attention.memcpy_cpu
    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _: 1  # the length of a row that is only padding
