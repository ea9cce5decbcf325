"""Builds this rank's part of a Megatron model and loads it from a Hugging Face folder."""

import math
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.transformer import TransformerConfig

from pitstop.models.boxes import read_boxes
from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.attention import TorchAttention
from pitstop.models.megatron.layers import stage_spec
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
    attention: type[TorchAttention] = TorchAttention,
    trains: bool = False,
    transformer_engine: bool = False,
) -> Any:
    """Returns the model. One that `trains` has sequence parallelism between its tensor-parallel ranks.

    Its rows must then divide between them, and its `output_layer` takes hidden states that have been gathered.
    """
    config = _config(architecture, dtype, trains, transformer_engine)
    rows = _VOCABULARY_ALIGNMENT * config.tensor_model_parallel_size
    layers = architecture.stages(config.pipeline_model_parallel_size)[parallel_state.get_pipeline_model_parallel_rank()]
    model = GPTModel(
        config,
        stage_spec(architecture, layers, attention, config.transformer_impl),
        vocab_size=math.ceil(architecture.vocabulary / rows) * rows,
        max_sequence_length=architecture.context,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=architecture.tied,
        position_embedding_type="rope",
    ).to(device)
    model.rotary_pos_emb.inv_freq = torch.tensor(architecture.rope_frequencies, device=device)
    for layer in model.decoder.layers:
        layer.self_attention._yarn_concentration_factor = architecture.rope_factor
    if model.post_process and config.sequence_parallel:
        model.output_layer.sequence_parallel, model.output_layer.allreduce_dgrad = False, True
    for parameter in model.parameters():
        parameter.detach().zero_()  # padding keeps this value
    read_boxes(Path(folder), MegatronWeights(model, architecture).inventory())
    return model


def _config(model: Architecture, dtype: torch.dtype, trains: bool, transformer_engine: bool) -> Any:
    tp = parallel_state.get_tensor_model_parallel_world_size()
    pp = parallel_state.get_pipeline_model_parallel_world_size()
    optional: dict[str, Any] = {}
    if pp > 1:
        stages = [["decoder"] * len(layers) for layers in model.stages(pp)]
        optional["pipeline_model_parallel_layout"] = [["embedding", *stages[0]], *stages[1:-1], [*stages[-1], "loss"]]
    if model.latent:
        optional["softmax_scale"] = model.latent.softmax_factor / math.sqrt(model.head_size)
    if experts := model.experts:
        optional |= {
            "num_moe_experts": experts.count,
            "moe_ffn_hidden_size": experts.width,
            "moe_shared_expert_intermediate_size": experts.shared * experts.width or None,
            "moe_router_topk": experts.per_token,
            "moe_router_pre_softmax": True,  # for a router that is not used, and would refuse one expert for each token
            "moe_router_load_balancing_type": "none",
        }
    return TransformerConfig(
        num_layers=model.layers,
        hidden_size=model.hidden,
        ffn_hidden_size=model.mlp,
        num_attention_heads=model.heads,
        num_query_groups=model.kv_heads,
        kv_channels=model.value_size,
        normalization="RMSNorm",
        layernorm_epsilon=model.norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        add_qkv_bias=model.qkv_bias,
        qk_layernorm=model.qk_norms,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        fp16=dtype == torch.float16,
        perform_initialization=False,
        transformer_impl="transformer_engine" if transformer_engine else "local",
        tensor_model_parallel_size=tp,
        sequence_parallel=trains and tp > 1,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=parallel_state.get_expert_model_parallel_world_size(),
        variable_seq_lengths=True,  # stages tell each other the shape of each micro-batch
        moe_token_dispatcher_type="alltoall",  # the default needs as many tokens on every rank
        **optional,
    )
