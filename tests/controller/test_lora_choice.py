"""The plan chooses whether engines get a LoRA run's adapter or merged weights, and says why."""

import pytest

from pitstop.backends import find_backend
from pitstop.config.load import load_config
from pitstop.controller.preflight.lora import choose_lora
from pitstop.controller.preflight.plan import make_plan
from pitstop.errors import InputError
from pitstop.trainers.fsdp.adapter import Fsdp
from tests.support.cluster import ROOT, config_for
from tests.support.models import random_model


def chosen(family, engine, lora="auto"):
    config = config_for("m", trainer={"lora_rank": 4}, engine=engine, refit={"lora": lora})
    backend = object if config.engine.backend == "other" else find_backend("engine", config.engine.backend)
    choice = choose_lora(config, Fsdp, backend, random_model(family).config)
    return (config := choice.resolved(config)).refit.lora, choice.described(config)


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
