"""What the Megatron trainer and engine refuse before any process starts, and what they make of a checkpoint."""

import math

import pytest
import transformers

from pitstop.config.load import load_config
from pitstop.config.schema import EngineConfig, TrainerConfig
from pitstop.controller.preflight.plan import make_plan
from pitstop.engines.megatron.adapter import MegatronEngine
from pitstop.errors import InputError
from pitstop.models.megatron.architecture import Architecture
from pitstop.trainers.fsdp.adapter import Fsdp
from pitstop.trainers.megatron.adapter import MegatronTrainer
from tests.support.cluster import MEGATRON_PYTHON, ROOT
from tests.support.models import config_of


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("gemma2", {}, "runs llama, qwen2, .* models, not gemma2; use the fsdp trainer"),
        ("qwen3", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e6, "factor": 4.0}}, "dynamic rope"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 4}, "sliding-window"),
        ("qwen3_moe", {"use_sliding_window": True, "sliding_window": 8}, "sliding-window"),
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
        ("llama", {"pp": 33}, "trainer.pp = 33 is more than the model's 32 layers"),
        ("deepseek_v3", {"tp": 3}, "trainer.tp = 3 does not divide the model's expert width of 2048"),
        ("llama", {"ep": 2}, "the model has no experts"),
        ("qwen3_moe", {"ep": 3}, "trainer.ep = 3 does not divide the model's 128 experts"),
        ("qwen3_moe", {"tp": 2, "ep": 2, "ranks": 2}, "trainer.ranks = 2 is not a multiple of tp x pp x ep = 4"),
    ],
)
def test_a_layout_that_does_not_divide_is_refused(family, layout, message):
    model = transformers.AutoConfig.for_model(family, hidden_size=768, num_attention_heads=12, num_key_value_heads=6)
    with pytest.raises(InputError, match=message):
        MegatronTrainer.check(TrainerConfig(**layout), model)


@pytest.mark.parametrize("layers", [1, 2, 7, 61])
def test_stages_take_every_layer_once_and_differ_by_one_at_most(layers):
    model = Architecture.of(transformers.AutoConfig.for_model("llama", num_hidden_layers=layers))
    for pp in range(1, layers + 1):
        stages = model.stages(pp)
        assert len(stages) == pp and [layer for stage in stages for layer in stage] == list(range(layers))
        assert {len(stage) for stage in stages} <= {layers // pp, math.ceil(layers / pp)}


@pytest.mark.parametrize(
    ("trainer", "settings", "message"),
    [
        (MegatronTrainer, {"transformer_engine": True, "lora_rank": 2}, "LoRA cannot adapt Transformer Engine's"),
        (Fsdp, {"transformer_engine": True}, "is for the Megatron trainer"),
        (MegatronTrainer, {"lora_rank": 2, "lora_targets": ["gate"]}, "lora_targets has gate, but"),
        (MegatronTrainer, {"lora_rank": 2, "lora_targets": ["experts"], "pp": 2}, "stage with layers 0 to 0 nothing"),
    ],
)
def test_transformer_engine_and_lora_are_refused_where_they_cannot_run(trainer, settings, message):
    with pytest.raises(InputError, match=message):
        trainer.check(TrainerConfig(**settings), config_of("glm4_moe"))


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


def test_the_plan_asks_the_interpreter_for_transformer_engine(model_folder):
    trainer = ["trainer.backend=megatron", f"trainer.python={MEGATRON_PYTHON}", "trainer.transformer_engine=true"]
    config = load_config(ROOT / "examples/quickstart.toml", [f"model={model_folder()}", "device=cpu", *trainer])
    with pytest.raises(InputError, match=r"lacks transformer-engine\[pytorch\]"):
        make_plan(config)


@pytest.mark.parametrize("section", ["trainer", "engine"])
def test_a_wrapper_is_refused_though_its_decoder_is_a_llama(section, model_folder):
    settings = [
        f"model={model_folder('idefics3')}",
        f"{section}.backend=megatron",
        f"{section}.python={MEGATRON_PYTHON}",
    ]
    with pytest.raises(InputError, match="text model within idefics3, which is multimodal; use the fsdp trainer"):
        make_plan(load_config(ROOT / "examples/quickstart.toml", settings))
