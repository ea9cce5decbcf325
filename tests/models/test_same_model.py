import json

import pytest
import transformers

from pitstop.engines.common.served_model import served_config
from pitstop.errors import WorkerError
from pitstop.messages import EngineInfo
from pitstop.models.same_model import check_same_model

OLD = {"rope_theta": 5e5, "rope_scaling": {"type": "yarn", "factor": 4.0}, "torch_dtype": "bfloat16"}
YARN = {"rope_type": "yarn", "rope_theta": 500000, "factor": 4, "original_max_position_embeddings": 2048}
WINDOW = {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}


def write(folder, family, settings):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": family} | settings))
    return str(folder)


def check(tmp_path, family, server, checkpoint, overrides=None):
    info = EngineInfo(1, "float32", config=served_config(write(tmp_path / "a", family, server), None, overrides))
    check_same_model(info, write(tmp_path / "b", family, checkpoint), "the server")


@pytest.mark.parametrize(
    ("family", "server", "checkpoint", "name"),
    [
        ("llama", {"rope_theta": 1e4}, {"rope_theta": 1e6}, "rope_theta is 1000000.0 in the checkpoint and 10000.0 on"),
        ("llama", {}, {"rope_parameters": {"rope_theta": 1e6}}, "rope_theta"),
        ("llama", {"rope_theta": 5e5}, OLD, "rope_type"),
        ("llama", OLD, {"rope_parameters": YARN | {"factor": 2}}, "factor"),
        ("llama", {}, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {}, {"rms_norm_eps": 1e-5}, "rms_norm_eps"),
        ("llama", {}, {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {}, {"num_attention_heads": 16}, "num_attention_heads"),
        ("llama", {}, {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("llama", {}, {"model_type": "granite"}, "model_type"),
        ("llama", {}, {"quantization_config": {"quant_method": "fp8"}}, "quant_method"),
        ("llama", OLD, OLD | {"max_position_embeddings": 4096}, "max_position_embeddings"),
        ("mistral", {}, {"sliding_window": None}, "sliding_window"),
        ("qwen2", {}, WINDOW, "sliding_window"),
        ("qwen2", WINDOW, WINDOW | {"max_window_layers": 1}, "layer_types"),
        ("qwen3_moe", {}, {"num_experts_per_tok": 4}, "num_experts_per_tok"),
        ("qwen3_moe", {}, {"num_experts": 4}, "num_local_experts"),
        ("gemma2", {}, {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma3", {}, {"text_config": {"rope_local_base_freq": 5.0}}, "text_config.*sliding_attention.rope_theta"),
        ("deepseek_v3", {"scoring_func": "sigmoid"}, {"scoring_func": "softmax"}, "scoring_func"),
        ("gemma4_text", {}, {"global_head_dim": 64}, "per_layer_config.*head_dim"),
        ("gemma3", {}, {"vision_config": {"layer_norm_eps": 0.1}}, "vision_config.layer_norm_eps"),
    ],
)
def test_a_setting_that_changes_the_logits_is_named(tmp_path, family, server, checkpoint, name):
    with pytest.raises(WorkerError, match=name):
        check(tmp_path, family, server, checkpoint)


@pytest.mark.parametrize(
    ("family", "server", "checkpoint"),
    [
        ("llama", OLD, {"rope_parameters": YARN, "dtype": "float32"}),
        ("llama", {"rope_scaling": None, "rope_theta": 10000}, {"partial_rotary_factor": 1.0, "head_dim": 128}),
        ("llama", {"transformers_version": "4.40.0"}, {"_name_or_path": "tuned", "unsloth_version": "2026.1"}),
        ("llama", {}, {"eos_token_id": [2, 7], "pad_token_id": 0, "use_cache": False, "attention_dropout": 0.1}),
        ("llama", {}, {"max_position_embeddings": 8192, "architectures": ["LlamaForCausalLM"]}),
        ("qwen2", {"sliding_window": 4096, "max_window_layers": 21}, {"sliding_window": None}),
        ("qwen3_moe", {"num_experts": 8}, {"num_local_experts": 8, "output_router_logits": True}),
    ],
)
def test_other_differences_pass(tmp_path, family, server, checkpoint):
    check(tmp_path, family, server, checkpoint)


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "deepseek_v3", "qwen3_5", "phi3", "mamba2", "gemma4"])
def test_a_config_passes_after_transformers_has_saved_it_again(tmp_path, family):
    server = write(tmp_path / "a", family, {})
    transformers.AutoConfig.from_pretrained(server).save_pretrained(tmp_path / "b")
    for served, pushed in [(server, tmp_path / "b"), (tmp_path / "b", server)]:
        check_same_model(EngineInfo(1, "float32", config=served_config(str(served))), str(pushed), "the server")


def test_the_servers_config_has_its_overrides(tmp_path):
    plain, overrides = (
        {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}},
        {"rope_scaling": OLD["rope_scaling"]},
    )
    check(tmp_path, "llama", plain, OLD, overrides)
    with pytest.raises(WorkerError, match="rope_type"):
        check(tmp_path, "llama", plain, plain, overrides)


def test_the_servers_config_is_the_one_that_it_started_with(tmp_path):
    check(tmp_path, "llama", {}, {})
    with pytest.raises(WorkerError, match="rope_theta"):
        check(tmp_path, "llama", {"rope_theta": 7.0}, {"rope_theta": 7.0})
