"""The plan chooses whether engines get a LoRA run's adapter or merged weights, and says why."""

import json

import pytest

from pitstop.backends import find_backend
from pitstop.config.load import load_config
from pitstop.config.schema import TrainerConfig
from pitstop.controller.preflight.lora import choose_lora, with_lora_experts
from pitstop.controller.preflight.plan import make_plan
from pitstop.errors import InputError
from pitstop.models.huggingface import load_model
from pitstop.trainers.fsdp.adapter import Fsdp
from tests.support.cluster import ROOT, config_for
from tests.support.models import config_of, random_model


def chosen(family, engine, lora="auto"):
    config = config_for("m", trainer={"lora_rank": 4}, engine=engine, refit={"lora": lora})
    backend = object if config.engine.backend == "other" else find_backend("engine", config.engine.backend)
    choice = choose_lora(config, Fsdp, backend, random_model(family).config)
    return (config := choice.resolved(config)).refit.lora, choice.described(config)


@pytest.mark.parametrize(("family", "images"), [("qwen3_5", False), ("qwen3_5", True), ("mistral3", False)])
def test_a_wrappers_adapter_names_the_layers_of_the_model_that_the_workers_load(family, images, model_folder):
    config = config_for("m", trainer={"lora_rank": 4}, data={"train": "unused", "images": images})
    adapter = choose_lora(config, Fsdp, find_backend("engine", "builtin"), config_of(family)).adapter
    model = load_model(model_folder(family), "float32", tower=images)
    assert adapter.layers and {model.get_submodule(name) for name in adapter.layers} < {*model.get_decoder().modules()}
    assert chosen(family, {"backend": "vllm"})[0] == "merged"


@pytest.mark.parametrize("backend", ["builtin", "vllm", "sglang", "megatron"])
def test_every_engine_that_a_run_starts_takes_the_adapter(backend):
    assert chosen("qwen3", {"backend": backend})[0] == "adapter"
    assert chosen("qwen3", {"backend": backend}, "merged")[0] == "merged"


@pytest.mark.parametrize(
    ("family", "engine", "why"),
    [
        ("llama", {"urls": ["http://127.0.0.1:1"]}, "engine.urls"),
        ("llama", {"backend": "vllm", "quantization": "fp8"}, "engine.quantization"),
        ("llama", {"backend": "vllm", "args": {"load_format": "dummy"}}, "--load-format"),
        ("llama", {"backend": "other"}, "other serves no adapters"),
        ("gpt2", {"backend": "sglang"}, "only for llama"),
        ("qwen3_moe", {"backend": "vllm"}, "only without the experts"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_merged_unless_it_was_asked_for(family, engine, why):
    lora, line = chosen(family, engine)
    assert lora == "merged" and line.startswith("merged") and why in line
    with pytest.raises(InputError, match=why):
        chosen(family, engine, "adapter")


def test_the_plan_hands_the_adapter_to_the_trainer_and_the_engines(model_folder):
    settings = [f"model={model_folder()}", "device=cpu", 'trainer.lora_targets=["q_proj"]']
    plan = make_plan(load_config(ROOT / "examples/lora.toml", settings))
    assert plan.config.refit.lora == "adapter" and "only its 4,096 parameters travel" in plan.summary["lora"]
    assert (plan.adapter.scale, plan.adapter.layers["model.layers.1.self_attn.q_proj"]) == (2, (64, 64))


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("qwen3_moe", {}, {"gate_up_proj", "down_proj"}),
        ("qwen3_moe", {"lora_experts": False}, set()),
        ("qwen3_moe", {"lora_targets": ["q_proj"]}, set()),
        ("qwen3_moe", {"lora_targets": ["gate_proj", "up_proj"]}, {"gate_up_proj"}),
        ("qwen3_moe", {"lora_targets": ["up_proj"]}, "share one adapter"),
        ("qwen3_moe", {"lora_targets": ["down_proj"], "lora_experts": False}, "only experts match down_proj"),
        ("deepseek_v3", {"lora_targets": ["shared_experts.down_proj"]}, set()),
        ("nemotron_h", {"lora_targets": ["experts"]}, {"up_proj", "down_proj"}),
    ],
)
def test_targets_choose_the_weights_of_experts_as_they_do_in_peft(family, settings, expected):
    trainer = TrainerConfig(lora_rank=4, **settings)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            Fsdp.check(trainer, config_of(family))
    else:
        assert {name.rpartition(".")[2] for name in Fsdp.adapter_of(trainer, config_of(family)).experts} == expected


@pytest.mark.parametrize(("stored", "expected"), [({}, False), ({"trainer.lora_experts": True}, True)])
def test_a_resumed_run_adapts_experts_only_if_it_started_so(stored, expected, tmp_path):
    def chosen(**trainer):
        config = config_for("m", trainer={"lora_rank": 4} | trainer).model_copy(update={"out": str(tmp_path)})
        return with_lora_experts(config).trainer.lora_experts

    assert chosen() is True and chosen(lora_experts=False) is False
    (tmp_path / "checkpoints").mkdir()
    (tmp_path / "run.json").write_text(json.dumps({"format": 3, "identity": {"settings": stored}}))
    assert chosen() is chosen(lora_experts=expected) is expected
    with pytest.raises(InputError, match=f"lora_experts was {expected}"):
        chosen(lora_experts=not expected)
