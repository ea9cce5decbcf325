"""Says which modules make up the layers of a pipeline stage."""

import functools
from typing import Any

from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.models.backends import get_backend
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, TransformerLayerSubmodules

from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.attention import TorchAttention
from pitstop.models.megatron.experts import GroupedExperts, Router
from pitstop.models.megatron.latent_attention import LatentAttention
from pitstop.models.megatron.replicated import rms_norm


def stage_spec(model: Architecture, layers: range, kernel: type[TorchAttention], implementation: str) -> Any:
    """Returns the spec of those layers.

    With Transformer Engine as the `implementation`, the norms and the dense linear layers are its own. Their parameters
    have the same names and shapes either way.
    """
    backend = get_backend(implementation)
    column, row = backend.column_parallel_linear(), backend.row_parallel_linear()
    norm = rms_norm if implementation == "local" else backend.layer_norm(rms_norm=True)
    qk_norm = norm if model.qk_norms else None
    attention = ModuleSpec(
        LatentAttention if model.latent else SelfAttention,
        params={"attn_mask_type": AttnMaskType.causal} | ({"model": model} if model.latent else {}),
        submodules=SelfAttentionSubmodules(column, kernel, row, qk_norm, qk_norm),
    )
    linears = MLPSubmodules(linear_fc1=column, linear_fc2=row)
    dense = functools.partial(MLP.as_mlp_submodule, submodules=linears, ffn_hidden_size=model.mlp)
    shared = functools.partial(SharedExpertMLP, submodules=linears)
    moe = MoESubmodules(GroupedExperts, shared, model.experts and functools.partial(Router, model.experts))

    def layer(index: int) -> Any:
        parts = TransformerLayerSubmodules(
            input_layernorm=norm,
            self_attention=attention,
            self_attn_bda=get_bias_dropout_add,
            pre_mlp_layernorm=norm,
            mlp=functools.partial(MoELayer, submodules=moe) if model.sparse[index] else dense,
            mlp_bda=get_bias_dropout_add,
        )
        return ModuleSpec(TransformerLayer, submodules=parts)

    return TransformerBlockSubmodules(list(map(layer, layers)), norm)
