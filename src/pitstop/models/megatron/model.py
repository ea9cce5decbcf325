"""Builds this rank's part of a Megatron model and loads it from a Hugging Face folder."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import TransformerConfig

from pitstop.models.boxes import read_boxes
from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.attention import TorchAttention
from pitstop.models.megatron.experts import scatter_tokens
from pitstop.models.megatron.families import QK_NORMS, QKV_BIAS
from pitstop.models.megatron.weights import MegatronWeights

_VOCABULARY_ALIGNMENT = 128  # of each rank's rows, for the GPU's matrix kernels


def start_megatron(tp: int, pp: int = 1, ep: int = 1, *, seed: int, timeout_s: float) -> None:
    """Makes Megatron's groups, as a collective of torch.distributed. Ranks count through tp, then data, then pp."""
    # Megatron compiles some small functions, and would do so again for the shapes of each new batch.
    torch.compiler.set_stance("force_eager")
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        distributed_timeout_minutes=math.ceil(timeout_s / 60),
        create_gloo_process_groups=False,
    )
    tensor_parallel.model_parallel_cuda_manual_seed(seed)


def load_gpt(
    folder: str,
    architecture: Architecture,
    dtype: torch.dtype,
    device: torch.device,
    *,
    attention: type[TorchAttention] = TorchAttention,  # of the local layers
    transformer_engine: bool = False,
) -> Any:
    tp = parallel_state.get_tensor_model_parallel_group()
    rows = _VOCABULARY_ALIGNMENT * tp.size()
    model = GPTModel(
        _config(architecture, dtype, transformer_engine),
        _layer_spec(architecture, attention, transformer_engine),
        vocab_size=math.ceil(architecture.vocabulary / rows) * rows,
        max_sequence_length=architecture.context,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=architecture.tied,
        position_embedding_type="rope",
        rotary_base=architecture.rope_base,
        rope_scaling=architecture.rope_factor is not None,
        rope_scaling_factor=architecture.rope_factor,
    ).to(device, dtype)
    if architecture.experts and tp.size() > 1:
        for layer in model.decoder.layers:
            scatter_tokens(layer.mlp, tp)
    for parameter in model.parameters():
        parameter.detach().zero_()  # padding keeps this value
    read_boxes(Path(folder), MegatronWeights(model, architecture).inventory())
    return model


def _config(model: Architecture, dtype: torch.dtype, transformer_engine: bool) -> Any:
    optional: dict[str, Any] = {}
    if model.experts:
        optional |= {
            "num_moe_experts": model.experts.count,
            "moe_ffn_hidden_size": model.mlp,
            "moe_router_topk": model.experts.per_token,
            "moe_router_pre_softmax": not model.experts.normalised,
            "moe_router_load_balancing_type": "none",
        }
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.mlp,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.head_size,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=model.has(QKV_BIAS),
        qk_layernorm=model.has(QK_NORMS),
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        perform_initialization=False,
        transformer_impl="transformer_engine" if transformer_engine else "local",
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        pipeline_model_parallel_size=parallel_state.get_pipeline_model_parallel_world_size(),
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
        variable_seq_lengths=True,  # stages tell each other the shape of each micro-batch
        moe_token_dispatcher_type="alltoall",  # the default needs as many tokens on every rank
        **optional,
    )


def _layer_spec(model: Architecture, attention: type[TorchAttention], transformer_engine: bool) -> Any:
    shape = {"num_experts": model.experts.count if model.experts else None, "qk_layernorm": model.has(QK_NORMS)}
    if transformer_engine:
        return gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**shape)
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm", **shape)
    spec.submodules.self_attention.submodules.core_attention = attention
    return spec
