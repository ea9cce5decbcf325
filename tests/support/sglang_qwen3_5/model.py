"""Lets SGLang's own Qwen3.5 score one fresh sequence on a CPU, where it has no kernels for linear attention.

The weights are those that SGLang loaded. Its other Triton kernels need TRITON_INTERPRET=1.
"""

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.linear.gdn_backend import GDNAttnBackend
from sglang.srt.models.qwen3_5 import Qwen3_5ForConditionalGeneration


def gated_delta_rule(self, layer, forward_batch, mixed_qkv, a, b, **_):
    kernel, length = layer.conv_weights[:, None], len(mixed_qkv)
    mixed = F.silu(F.conv1d(F.pad(mixed_qkv.T, (kernel.shape[-1] - 1, 0)), kernel, groups=len(kernel))).T
    queries, keys, values = mixed.split([layer.q_dim, layer.k_dim, layer.v_dim], -1)
    queries, keys = (each.view(length, layer.num_k_heads, -1) for each in (queries, keys))
    queries, keys = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (queries, keys))
    queries, keys = (each.repeat_interleave(layer.num_v_heads // layer.num_k_heads, 1) for each in (queries, keys))
    values = values.view(length, layer.num_v_heads, -1)
    decays = (-layer.A_log.exp() * F.softplus(a + layer.dt_bias)).exp()
    state, outputs = values.new_zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim), []
    for query, key, value, decay, rate in zip(queries, keys, values, decays, b.sigmoid(), strict=True):
        state = state * decay[:, None, None]
        error = value - torch.einsum("hk,hkv->hv", key, state)
        state = state + torch.einsum("h,hk,hv->hkv", rate, key, error)
        outputs.append(torch.einsum("hk,hkv->hv", query, state) * layer.head_k_dim**-0.5)
    return torch.stack(outputs)[None]


GDNAttnBackend.forward_extend = gated_delta_rule
EntryClass = [Qwen3_5ForConditionalGeneration]
