"""Supplies multi-head latent attention (MLA), as DeepSeek's models have it."""

import functools
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.attention import Attention

from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.replicated import ReplicatedLinear, rms_norm

_NORM_EPS = 1e-6  # of the latents, whatever the config says of the other norms


class LatentAttention(Attention):
    """Makes queries, keys and values from latents, and leaves the rest to Megatron's ordinary attention.

    That rotates the front of each head, so the rotary part is moved there. Megatron's own MLA needs Transformer Engine
    for queries without a latent, and takes neither a packed row's positions nor a cache whose rows move.
    """

    def __init__(self, config: Any, submodules: Any, model: Architecture, **options: Any) -> None:
        super().__init__(config, submodules, attention_type="self", **options)
        assert model.latent
        self._latent = latent = model.latent
        self.key_hidden_size, self.q_layernorm, self.k_layernorm = model.head_size, None, None
        by_heads = functools.partial(
            submodules.linear_qkv,
            config=config,
            init_method=config.init_method,
            gather_output=False,
            bias=False,
            skip_bias_add=False,
            is_expert=False,
            tp_group=self.tp_group,
        )
        if latent.query_rank:
            self.q_down = ReplicatedLinear(model.hidden, latent.query_rank, config)
            self.q_norm = rms_norm(config=config, hidden_size=latent.query_rank, eps=_NORM_EPS)
            self.q_up = by_heads(latent.query_rank, model.heads * model.head_size)
        else:
            self.q_proj = by_heads(model.hidden, model.heads * model.head_size)
        self.kv_down = ReplicatedLinear(model.hidden, latent.kv_rank + latent.rotated, config)
        self.kv_norm = rms_norm(config=config, hidden_size=latent.kv_rank, eps=_NORM_EPS)
        self.kv_up = by_heads(latent.kv_rank, model.heads * (model.head_size - latent.rotated + model.value_size))

    def get_query_key_value_tensors(self, hidden: torch.Tensor, *_: Any, **__: Any) -> tuple[torch.Tensor, ...]:
        """Returns each as [tokens, rows, this rank's heads, size]."""
        latent, heads = self._latent, self.num_attention_heads_per_partition
        plain = self.key_hidden_size - latent.rotated
        queries = (self.q_up(self.q_norm(self.q_down(hidden))) if latent.query_rank else self.q_proj(hidden))[0]
        query, rotary_query = queries.unflatten(-1, (heads, -1)).split([plain, latent.rotated], -1)
        compressed, rotary_key = self.kv_down(hidden).split([latent.kv_rank, latent.rotated], -1)
        expanded = self.kv_up(self.kv_norm(compressed))[0]
        key, value = expanded.unflatten(-1, (heads, -1)).split([plain, self.val_hidden_size], -1)
        if self.config.sequence_parallel:
            rotary_key = tensor_parallel.gather_from_sequence_parallel_region(rotary_key, group=self.tp_group)
        rotary_key = rotary_key[:, :, None].expand(-1, -1, heads, -1)
        return self._head(rotary_query, query), self._head(rotary_key, key), value.contiguous()

    def _head(self, rotary: torch.Tensor, plain: torch.Tensor) -> torch.Tensor:
        front = [rotary[..., ::2], rotary[..., 1::2]] if self._latent.interleaved else [rotary]
        return torch.cat([*front, plain], -1)
