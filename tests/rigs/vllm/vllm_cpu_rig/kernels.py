"""The kernels of vLLM's CPU build, in plain torch. Enough for causal decoders, dense or MoE."""

import torch
from torch.nn import functional

_operators = torch.library.Library("_C", "FRAGMENT")  # they last as long as this does


def install():
    from vllm import _custom_ops
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

    for schema, kernel in [
        ("init_cpu_memory_env(int[] nodes) -> ()", lambda nodes: None),
        ("compute_slot_mapping_kernel_impl(Tensor s, Tensor p, Tensor t, Tensor(a!) out, int size) -> ()", find_slots),
        ("fused_gumbel_argmax(Tensor logits, Tensor seeds) -> Tensor", draw),
        ("greedy_argmax(Tensor logits) -> Tensor", lambda logits: logits.argmax(-1)),
    ]:
        _operators.impl(_operators.define(schema), kernel, "CompositeExplicitAutograd")
    _custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _custom_ops.cpu_attn_reshape_and_cache = store
    _custom_ops.cpu_attention_with_kv_cache = attend
    _custom_ops.mla_decode_kvcache_cpu = attend_to_latents
    CPUAttentionBackendImpl.process_weights_after_loading = copy_sinks
    cpu_moe.cpu_fused_moe = mix_experts
    del cpu_moe.CPUUnquantizedExperts.process_weights_after_loading  # mix_experts reads the weights as they were loaded
    torch.cpu._is_amx_tile_supported = lambda: False  # with AMX, vLLM would pick compiled kernels for bfloat16


def find_slots(starts, positions, tables, out, block_size):
    rows = torch.repeat_interleave(starts.diff().long())
    positions = positions[: len(rows)]
    out[: len(rows)] = tables[rows, positions // block_size] * block_size + positions % block_size


def draw(logits, seeds):
    chosen = [
        torch.multinomial(row, 1, generator=torch.Generator().manual_seed(seed))
        for row, seed in zip(logits.softmax(-1), seeds.tolist(), strict=True)
    ]
    return torch.cat(chosen)


def store(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are [block, key-value head, place in the block, channel]."""
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots // cache.shape[2], :, slots % cache.shape[2]] = new[: len(slots)]


def copy_sinks(attention, dtype):
    """Keeps the sinks in float32 as FlashInfer's backend does. B12x's has the same step, and imports without a GPU."""
    if attention.sinks is not None:
        from vllm.v1.attention.backends.b12x import B12xPagedAttentionImpl

        vars(attention).setdefault("_sinks_source", attention.sinks)
        B12xPagedAttentionImpl.process_weights_after_loading(attention, dtype)


def attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, scale, **options):
    if not options["causal"] or options["softcap"] or options["alibi_slopes"] is not None:
        raise NotImplementedError("the CPU rig has only causal attention, without a cap or ALiBi")
    block_size, counts = key_cache.shape[2], query_start_loc.diff()
    for count in set(counts.tolist()):  # requests with equally many new tokens go in one batch
        [rows] = torch.where(counts == count)
        lengths, new = seq_lens[rows, None], torch.arange(count)
        context = torch.arange(int(lengths.max()))
        # A short request repeats its last token as padding: slots past that may hold NaN, which no mask hides.
        places = torch.minimum(context, lengths - 1)
        blocks = block_table[rows].gather(1, places // block_size)
        keys, values = (cache[blocks, :, places % block_size].transpose(1, 2) for cache in (key_cache, value_cache))
        behind = (lengths - count + new)[:, None, :, None] - context
        visible = (behind >= 0) & (behind < options["sliding_window"]) if options["sliding_window"] > 0 else behind >= 0
        if (sinks := options["s_aux"]) is not None:  # a sink is one more key, with a given score and a value of zero
            keys, values = (functional.pad(each, (0, 0, 0, 1)) for each in (keys, values))
            hidden = torch.where(visible, 0, -torch.inf).expand(-1, len(sinks), -1, -1)
            visible = torch.cat([hidden, sinks[:, None, None].expand(*hidden.shape[:3], 1)], -1).to(query.dtype)
        tokens = query_start_loc[rows, None] + new
        output[tokens] = functional.scaled_dot_product_attention(
            query[tokens].transpose(1, 2), keys, values, visible, scale=scale, enable_gqa=True
        ).transpose(1, 2)


def attend_to_latents(output, queries, cache, scale, block_table, lengths):
    """The cache is [block, place in the block, channel], and a value is the start of its key."""
    for row, length in enumerate(lengths.tolist()):
        keys = cache[block_table[row, : -(-length // cache.shape[1])]].flatten(0, 1)[:length].float()
        output[row] = (queries[row].float() @ keys.T * scale).softmax(-1) @ keys[:, : output.shape[-1]]


def activate(gate_up, activation):
    if activation == "silu":
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate) * up
    gate, up = gate_up[:, ::2].clamp(max=7), gate_up[:, 1::2].clamp(-7, 7)  # as in gpt-oss
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def mix_experts(output, hidden, gate_up, down, gate_up_bias, down_bias, weights, experts, activation, isa, weighted):
    if activation not in ("silu", "swigluoai") or weighted:
        raise NotImplementedError("the CPU rig has only SiLU experts, and those of gpt-oss")
    mixed = torch.zeros_like(hidden)
    for expert in experts.unique().tolist():
        tokens, choices = torch.where(experts == expert)
        first, second = (None if bias is None else bias[expert] for bias in (gate_up_bias, down_bias))
        inner = activate(functional.linear(hidden[tokens], gate_up[expert], first), activation)
        result = functional.linear(inner, down[expert], second)
        mixed.index_add_(0, tokens, result * weights[tokens, choices, None].to(result.dtype))
    output.copy_(mixed)
