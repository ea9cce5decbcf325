"""What the controller refuses, and what it changes, for engines in FP8."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from pitstop.algorithms.registry import loss_of
from pitstop.backends import find_backend
from pitstop.cli.export import export
from pitstop.config.schema import EngineConfig
from pitstop.controller.preflight import quantization
from pitstop.controller.preflight.quantization import check_quantization
from pitstop.engines.common.served_model import served_config
from pitstop.errors import InputError, WorkerError
from pitstop.messages import EngineInfo
from pitstop.models.huggingface import ModelInfo
from pitstop.models.quantization import quantization_config
from pitstop.models.random_model import write_random_model
from pitstop.models.same_model import check_same_model, check_same_quantization
from tests.support.cluster import config_for
from tests.support.fp8 import ALIGNED_EXPERTS, quantised_checkpoint
from tests.support.models import load, save_model
from tests.support.tensors import assert_same_bits

SMALL = {"num_hidden_layers": 1, "vocab_size": 256}
MODELS = {
    "Qwen3-8B": ("qwen3", {"intermediate_size": 12288, "num_key_value_heads": 8}),
    "Qwen3-30B": ("qwen3_moe", {"head_dim": 128, "num_experts": 2}),
    "Qwen2.5-0.5B": (
        "qwen2",
        {"hidden_size": 896, "intermediate_size": 4864, "num_attention_heads": 14, "num_key_value_heads": 2},
    ),
    "SmolLM2": ("llama", {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3}),
    "DeepSeek-V3": ("deepseek_v3", {"first_k_dense_replace": 0, "n_routed_experts": 8}),
    "Phi-3": ("phi3", {"pad_token_id": None}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4}),
    "GPT-2": ("gpt2", {}),
    "quantised": ("llama", {"quantization_config": {"quant_method": "fp8"}}),
}


class TakesFp8:
    quantizations = ("fp8",)


def config_of(model):
    family, settings = MODELS[model]
    return transformers.AutoConfig.for_model(family, **SMALL, **settings)


def check(config, engine=TakesFp8, dtype="bfloat16", gpus=(), name="not/downloaded", **settings):
    model = ModelInfo(config, tokenizer=None, stop_tokens=[], name=name)
    check_quantization(engine, EngineConfig(quantization="fp8", **settings), model, dtype, gpus)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("Qwen3-8B", {"tp": 16}),  # two ranks share each key-value head
        ("Qwen3-30B", {"tp": 4, "ep": 4}),
        ("Qwen3-30B", {"tp": 2, "dp": 2, "ep": 2}),
        ("Qwen2.5-0.5B", {}),
        ("DeepSeek-V3", {"tp": 16}),  # the 576 rows of its latent are on every rank
        ("Phi-3", {"tp": 8}),
    ],
)
def test_a_layout_of_whole_blocks_passes_and_so_does_its_rehearsal(model, settings, tmp_path):
    check(real := config_of(model), **settings)
    if (tp := settings.get("tp", 1)) == 1:
        real.save_pretrained(tmp_path / "real")
        write_random_model(str(tmp_path / "real"), tmp_path / "tiny", tp, "bfloat16", 0, "fp8")
        check(transformers.AutoConfig.from_pretrained(tmp_path / "tiny"), **settings)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("Qwen3-30B", {"tp": 4}, r"gate_proj.weight has 768 rows, which 4 ranks divide; a tp of 2 or an ep of 4 would"),
        ("Qwen3-30B", {"dp": 4}, "which 4 ranks divide; an ep of 4 would fit"),
        ("Qwen2.5-0.5B", {"tp": 2}, r"q_proj.weight has 896 rows, which 2 ranks divide; a tp of 1 would fit"),
        ("Phi-3", {"tp": 16}, "which 16 ranks divide; a tp of 8"),
        ("SmolLM2", {}, r"q_proj.weight has 576 rows\. Change that, or leave out the quantization"),
        ("gpt-oss", {}, r"stacks them in model.layers.0.mlp.experts"),
        ("GPT-2", {}, "this model has none"),
        ("quantised", {}, "quantised already"),
        ("Qwen3-8B", {"dtype": "float32"}, "needs the dtype bfloat16 or float16"),
    ],
)
def test_what_an_engine_cannot_hold_is_refused(model, settings, message):
    with pytest.raises(InputError, match=message):
        check(config_of(model), **settings)


@pytest.mark.parametrize("backend", ["builtin", "megatron"])
def test_an_engine_without_fp8_is_refused(backend):
    with pytest.raises(InputError, match=f"the {backend} engine cannot generate in FP8, as vllm and sglang can"):
        check(config_of("Qwen3-8B"), find_backend("engine", backend), backend=backend)


def test_a_gpu_without_fp8_is_refused(monkeypatch):
    monkeypatch.setattr(quantization, "compute_capabilities", lambda gpus: {n: [(8, 9), (8, 0)][n] for n in gpus})
    check(config_of("Qwen3-8B"), gpus=[0])
    with pytest.raises(InputError, match=r"GPU 1 has compute capability 8\.0"):
        check(config_of("Qwen3-8B"), gpus=[0, 1])


def test_importance_weights_come_on_with_it():
    fp8 = {"engine": {"quantization": "fp8"}}
    configs = [config_for("m"), config_for("m", **fp8), config_for("m", **fp8, algorithm={"importance_cap": 5.0})]
    assert [loss_of(config).importance_cap for config in configs] == [None, 2, 5]


def test_a_running_server_must_have_the_runs_quantization(model_folder):
    config = served_config(model_folder(), overrides={"quantization_config": {"quant_method": "fp8"}})
    check_same_model(fp8 := EngineInfo(1, "bfloat16", config, "fp8"), model_folder(), "it")
    check_same_quantization(fp8, "fp8", "it")
    with pytest.raises(WorkerError, match="quant_method"):
        check_same_model(EngineInfo(1, "bfloat16", config), model_folder(), "it")
    with pytest.raises(WorkerError, match="it generates in FP8; set engine"):
        check_same_quantization(fp8, None, "it")
    with pytest.raises(WorkerError, match="start it with --quantization fp8"):
        check_same_quantization(EngineInfo(1, "bfloat16"), "fp8", "it")


def test_a_folder_that_stores_its_experts_stacked_is_refused_whatever_its_config_says():
    with pytest.raises(InputError, match="stacks them"):
        quantization_config({"layers.0.self_attn.q_proj.weight": (128, 128), "layers.0.experts.down_proj": (2, 8, 8)})


@pytest.mark.parametrize("on_hub", [False, True])
def test_check_finds_stacked_experts_in_the_files_of_a_model_whose_config_passes(tmp_path, monkeypatch, on_hub):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    (config := config_of("Qwen3-30B")).save_pretrained(folder := tmp_path / "models--some--moe/snapshots/main")
    name = "some/moe" if on_hub else str(folder)
    check(config, name=name)
    save_file({"model.layers.0.mlp.experts.down_proj": torch.zeros(2, 8, 8)}, folder / "model.safetensors")
    with pytest.raises(InputError, match="stacks them"):
        check(config, name=name)


def test_an_export_is_the_quantised_checkpoint_and_transformers_reads_it(tmp_path):
    source = save_model(tmp_path / "run/model", "qwen3_moe", **ALIGNED_EXPERTS)
    (tmp_path / "run/run.json").write_text('{"format": 3, "finished": 1}')
    export(tmp_path / "run", out := tmp_path / "fp8", quantization="fp8")
    stored = load_file(f"{source}/model.safetensors")
    projections = {name: tensor for name, tensor in stored.items() if name.endswith("_proj.weight")}
    assert_same_bits(load_file(out / "model.safetensors"), stored | quantised_checkpoint(projections))
    skipped = json.loads((out / "config.json").read_text())["quantization_config"]["modules_to_not_convert"]
    assert skipped == ["lm_head", "model.embed_tokens", "model.layers.0.mlp.gate", "model.layers.1.mlp.gate"]
    for ours, theirs in zip(load(source).parameters(), load(out).parameters(), strict=True):
        assert (ours - theirs).norm() < 0.04 * ours.norm()
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template
