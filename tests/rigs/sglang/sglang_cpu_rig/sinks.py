"""Gives SGLang's torch attention the sinks of gpt-oss. A sink is one more key, with a given score and no value."""

import functools
from unittest import mock

import torch


def install():
    from sglang.srt.layers.attention import torch_native_backend as backend

    def with_sinks(forward):
        def run(*arguments, sinks=None, **options):
            if sinks is None:
                return forward(*arguments, **options)
            with mock.patch.object(backend, "scaled_dot_product_attention", functools.partial(attend, sinks)):
                return forward(*arguments, **options)

        return run

    for name in ("forward_extend", "forward_decode"):
        setattr(backend.TorchNativeAttnBackend, name, with_sinks(getattr(backend.TorchNativeAttnBackend, name)))


def allow():
    """Gets gpt-oss past SGLang's check that its attention has sinks."""
    from sglang.srt.arg_groups import model_hook
    from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of

    def backends(view):
        has_sinks = model_config_of(view).hf_config.model_type == "gpt_oss"
        return ("triton", "triton") if has_sinks else attention_backends_of(view)

    model_hook.attention_backends_of = backends


def attend(sinks, query, key, value, *, scale, is_causal, attn_mask=None, **_):
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = (query @ key.mT * scale).float()
    visible = torch.ones(scores.shape[-2:], dtype=torch.bool).tril() if is_causal else attn_mask
    if visible is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    scores = torch.cat([scores, sinks.float()[:, None, None].expand(*scores.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., :-1].to(value.dtype) @ value
