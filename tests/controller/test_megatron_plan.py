"""What the Megatron trainer and engine refuse before any process starts, and what they make of a checkpoint."""

import pytest
import transformers

from pitstop.config.load import load_config
from pitstop.config.schema import EngineConfig, TrainerConfig
from pitstop.controller.preflight.plan import make_plan
from pitstop.engines.megatron.adapter import MegatronEngine
from pitstop.errors import InputError
from pitstop.trainers.megatron.adapter import MegatronTrainer
from tests.support.cluster import ROOT

YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 2.0, "high_freq_factor": 4.0}


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gemma2", {}, "runs llama, qwen2, qwen3, qwen3_moe models, not gemma2"),
        ("qwen3", {"rope_parameters": YARN}, "yarn rope scaling"),
        ("llama", {"rope_parameters": LLAMA3, "max_position_embeddings": 32768}, "low_freq_factor = 2"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 4}, "sliding-window"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8}, "sliding-window"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "dense layers among"),
        ("llama", {"attention_bias": True, "hidden_act": "gelu"}, "the activation gelu and attention_bias"),
    ],
)
def test_a_model_that_megatron_would_compute_differently_is_refused(family, settings, message):
    model = transformers.AutoConfig.for_model(family, **settings)
    for backend, config in ((MegatronTrainer, TrainerConfig()), (MegatronEngine, EngineConfig())):
        with pytest.raises(InputError, match=message):
            backend.check(config, model)


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        ("llama", {"tp": 5}, "trainer.tp = 5 does not divide the model's 12 heads"),
        ("llama", {"tp": 4}, "trainer.tp = 4 does not divide the model's 6 key-value heads"),
        ("llama", {"tp": 3}, "trainer.tp = 3 does not divide the model's MLP width of 11008"),
        ("llama", {"pp": 3}, "trainer.pp = 3 does not divide the model's 32 layers"),
        ("llama", {"ep": 2}, "the model has no experts"),
        ("qwen3_moe", {"ep": 3}, "trainer.ep = 3 does not divide the model's 128 experts"),
        ("qwen3_moe", {"tp": 2, "ep": 2, "ranks": 2}, "trainer.ranks = 2 is not a multiple of tp x pp x ep = 4"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused(family, layout, message):
    model = transformers.AutoConfig.for_model(family, hidden_size=768, num_attention_heads=12, num_key_value_heads=6)
    with pytest.raises(InputError, match=message):
        MegatronTrainer.check(TrainerConfig(**layout), model)


def test_the_engines_layout_and_args_are_checked():
    model = transformers.AutoConfig.for_model("llama")
    for config, message in [({"tp": 3}, "engine.tp = 3 does not divide"), ({"args": {"x": 1}}, "engine.args.x")]:
        with pytest.raises(InputError, match=message):
            MegatronEngine.check(EngineConfig(**config), model)


def test_ranks_default_to_the_least_that_the_layout_needs():
    assert [TrainerConfig(**given).ranks for given in ({}, {"tp": 2, "pp": 3, "ep": 2}, {"tp": 2, "ranks": 6})] == [
        1,
        12,
        6,
    ]


def test_the_plan_asks_the_trainer(model_folder):
    config = load_config(ROOT / "examples/quickstart.toml", [f"model={model_folder()}", "device=cpu", "trainer.pp=2"])
    with pytest.raises(InputError, match=r"trainer.pp = 2, but the FSDP2 trainer .* trainer.backend = megatron"):
        make_plan(config)
