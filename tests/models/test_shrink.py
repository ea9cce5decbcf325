import pytest
import torch
import transformers

from pitstop.models.huggingface import auto_class, check_heads, layer_configs
from pitstop.models.megatron.architecture import Architecture
from pitstop.models.shrink import shrunk_config
from tests.support.models import random_model

LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
HYBRID = (["mamba"] * 5 + ["attention"] + ["mamba"] * 2) * 4
# transformers' defaults are the sizes of real models. These settings add what released models have besides.
REAL = {
    "llama": {"num_key_value_heads": 8},
    "qwen2": {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4},
    "qwen2_moe": {"decoder_sparse_step": 3},
    "qwen3": {"hidden_size": 2560, "num_key_value_heads": 8},
    "qwen3_moe": {"head_dim": 128, "mlp_only_layers": [2]},
    "qwen3_next": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "gemma2": {},
    "gemma3": {},
    "gemma3_text": {"num_key_value_heads": 1},
    "gemma4_text": {"num_kv_shared_layers": 12},
    "mistral": {},
    "mixtral": {},
    "deepseek_v3": {"quantization_config": {"quant_method": "fp8"}},
    "gpt_oss": {},
    "glm4": {},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {},
    "olmo2": {},
    "olmo3": {},
    "olmoe": {},
    "phi": {},
    "phi3": {"max_position_embeddings": 131072, "rope_parameters": LONG_ROPE},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {},
    "llama4_text": {"interleave_moe_layer_step": 2},
    "smollm3": {},
    "cohere2": {},
    "ernie4_5_moe": {},
    "minimax_m2": {},
    "lfm2": {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "num_hidden_layers": 16},
    "granitemoehybrid": {"layer_types": HYBRID, "mamba_d_state": 16, "mamba_chunk_size": 16},
    "nemotron_h": {"ssm_state_size": 16, "chunk_size": 16},
    "jamba": {},
    "mistral3": {},
    "qwen3_vl": {},
    "idefics3": {},
    "kimi_k25": {},
    "kimi_linear": {"linear_head_dim": 32},
}


def real_config(family):
    return transformers.AutoConfig.for_model(family, **REAL[family])


def on_meta(config):
    with torch.device("meta"):
        return auto_class(config).from_config(config)


def kinds_of_layer(config):
    """Tells layers apart by what transformers builds for them."""
    text = config.get_text_config()
    lists = (module for module in on_meta(config).get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
    layers = next(found for found in lists if len(found) == text.num_hidden_layers)
    types = getattr(text, "layer_types", None) or [None] * len(layers)
    return {(kind, *dict(layer.named_parameters())) for kind, layer in zip(types, layers, strict=True)}


def head_sizes(config):
    layers = layer_configs(config.get_text_config())
    return {getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads for layer in layers}


@pytest.mark.parametrize("family", REAL)
def test_a_shrunk_model_is_tiny_has_every_kind_of_layer_and_trains(family, tmp_path):
    real = real_config(family)
    before = real.to_dict()
    shrunk_config(real, vocabulary=300).save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path)

    assert real.to_dict() == before
    assert type(config) is type(real) and not hasattr(config, "quantization_config")
    assert kinds_of_layer(config) == kinds_of_layer(real)
    assert head_sizes(config) == head_sizes(real)
    assert on_meta(config).get_decoder().num_parameters() < 25e6 and on_meta(config).num_parameters() < 100e6
    model = auto_class(config).from_config(config)
    logits = model(torch.arange(3, 11)[None], use_cache=False).logits
    logits.logsumexp(-1).sum().backward()
    assert logits.shape == (1, 8, 300)
    assert 0 < model.get_input_embeddings().weight.grad.norm() < torch.inf


@pytest.mark.parametrize("ways", [2, 3, 4, 8])
@pytest.mark.parametrize("family", REAL)
def test_what_divided_over_the_ranks_still_does(family, ways):
    real = real_config(family).get_text_config()
    shrunk = shrunk_config(real, ways)
    names = ["num_hidden_layers", "num_attention_heads", "num_key_value_heads", "num_experts", "num_local_experts"]
    names += ["intermediate_size", "moe_intermediate_size", "linear_num_key_heads", "linear_num_value_heads"]
    for name in names:
        if (count := getattr(real, name, None)) and count % ways == 0:
            assert getattr(shrunk, name) % ways == 0, name
    assert shrunk.vocab_size == real.vocab_size
    assert head_sizes(shrunk) == head_sizes(real)
    assert shrunk.num_attention_heads % getattr(shrunk, "num_key_value_heads", 1) == 0


def test_ranks_that_share_a_key_value_head_still_do():
    config = shrunk_config(transformers.AutoConfig.for_model("qwen3_moe", head_dim=128), ways=8)
    assert (config.num_attention_heads, config.num_key_value_heads) == (16, 4)
    check_heads(config, 8)
    Architecture.of(config).check_layout("trainer", tp=8, pp=8, ep=8)


def test_a_tiny_model_does_not_grow():
    tiny = random_model("qwen3_moe")
    assert on_meta(shrunk_config(tiny.config, ways=2)).num_parameters() == tiny.num_parameters()


def test_qwen3_vl_with_experts_keeps_the_three_deepstack_levels_that_sglang_assumes():
    config = shrunk_config(transformers.AutoConfig.for_model("qwen3_vl_moe"))
    assert list(config.vision_config.deepstack_visual_indexes) == [0, 1, 2]
    assert config.vision_config.depth == config.text_config.num_hidden_layers == 3
