"""What expert and data parallelism need on a CPU, where SGLang's plain-torch paths have neither."""


def install():
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper
    from sglang.srt.runtime_context import get_parallel

    mix, sleep = fused_moe_native.moe_forward_native, IdleSleeper.maybe_sleep

    def mix_own_experts(layer, x, chosen, config):
        """Another rank's expert has the number -1."""
        weights, ids = chosen.topk_weights * (chosen.topk_ids >= 0), chosen.topk_ids.clamp(min=0)
        return mix(layer, x, chosen._replace(topk_weights=weights, topk_ids=ids), config)

    def sleep_briefly(sleeper):
        """A group that sleeps holds up the others, and wakes only for requests of its own."""
        return sleeper.poller.poll(20) if get_parallel().attn_dp_enabled else sleep(sleeper)

    fused_moe_native.moe_forward_native, IdleSleeper.maybe_sleep = mix_own_experts, sleep_briefly
    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _: 1  # the length of a row that is only padding
