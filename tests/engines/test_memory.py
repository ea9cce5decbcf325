"""The sizes that keep an engine within its share of a GPU. benchmarks/engine_memory.py measures the engines."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from pitstop.engines.builtin.runner import TransformersRunner
from pitstop.engines.common.memory import GIB, cache_bytes, context_for, token_bytes
from pitstop.engines.serving.device import sized_args
from pitstop.engines.sglang.server import memory_flags
from pitstop.errors import InputError
from pitstop.messages import EngineSpec
from pitstop.models.huggingface import check_heads
from pitstop.models.storage import write_weights
from tests.support.models import load


@pytest.fixture
def spec(model_folder):
    return lambda family="llama", **fields: EngineSpec(model=model_folder(family), **{"dtype": "float32"} | fields)


def test_an_engine_is_told_the_runs_context_with_room_to_score_and_never_more_than_the_models(spec):
    assert [context_for(spec(context=context)) for context in (None, 40, 256, 2040)] == [None, 256, 512, None]


def test_weights_in_the_engines_dtype_and_a_staged_copy_come_out_of_the_cache(spec, model_folder):
    weights = sum(parameter.nbytes for parameter in load(model_folder()).parameters())
    plain, halved, staged = (
        cache_bytes(spec(**fields), 8 * GIB, rows=1, batch_tokens=0, key="size")
        for fields in ({}, {"dtype": "bfloat16"}, {"staged_copy": True})
    )
    assert (halved - plain, plain - staged) == (weights // 2, weights)


def test_a_share_with_no_room_for_a_cache_is_refused_with_what_to_change(spec):
    with pytest.raises(InputError, match=r"1\.0 GiB, leaves no room.*engine\.args\.size"):
        cache_bytes(spec(), GIB, 256, 8192, "size")


def test_a_tokens_size_is_that_of_the_models_real_cache(spec, model_folder):
    assert token_bytes(spec()) == TransformersRunner(load(model_folder())).token_bytes == 2 * token_bytes(spec(tp=2))


def test_a_gpus_default_cache_holds_the_longest_sequence_and_the_users_size_stands(spec, model_folder, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=10 * GIB))
    runner = TransformersRunner(load(model_folder()))
    runner.token_bytes = 2**20
    assert sized_args(spec(gpus=[0], context=64), runner).cache_mb == 2048
    assert sized_args(spec(gpus=[0], context=2560), runner).cache_mb == 2560
    assert sized_args(spec(gpus=[0], args={"cache_mb": 7}), runner).cache_mb == 7
    assert sized_args(spec(context=2560), runner).cache_mb is None


def test_sglang_gets_a_number_of_tokens_unless_the_user_has_sized_it(spec, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * GIB))
    shared = {"gpus": [0], "gpu_share": 0.25}
    flags = memory_flags(spec(gpus=[0], gpu_share=0.025))
    assert 0.6 < flags["max_total_tokens"] * token_bytes(spec()) / GIB < 0.75 and "mem_fraction_static" not in flags
    assert memory_flags(spec(**shared, context=200))["max_total_tokens"] == 2048 * 256
    assert memory_flags(spec("lfm2", **shared))["mem_fraction_static"] == 0.25
    assert memory_flags(spec(**shared, args={"mem_fraction_static": 0.3})) == memory_flags(spec(gpus=[0])) == {}


@pytest.mark.parametrize("family", ["gemma4_text", "gemma3n_text", "falcon_mamba", "gpt2", "deepseek_v3"])
def test_a_config_whose_sizes_are_unusual_gets_a_cache(family, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * GIB))
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    write_weights(tmp_path, {"weight": torch.ones(1)}, lambda _: torch.ones(1))
    flags = memory_flags(EngineSpec(model=str(tmp_path), dtype="bfloat16", gpus=[0], gpu_share=0.25))
    assert flags["max_total_tokens"] > 10_000
    assert ("mem_fraction_static" in flags) == (family == "falcon_mamba")


def test_layers_that_differ_in_their_heads_each_count(tmp_path):
    sizes = {"num_attention_heads": 12, "num_key_value_heads": 6, "head_dim": 16, "attention_k_eq_v": True}
    sizes |= {"num_global_key_value_heads": 4, "global_head_dim": 32}
    layers = ["sliding_attention", "sliding_attention", "full_attention"]
    config = transformers.Gemma4TextConfig(num_hidden_layers=3, layer_types=layers, **sizes)
    config.save_pretrained(tmp_path)
    assert token_bytes(EngineSpec(model=str(tmp_path), dtype="float32")) == 2 * 4 * (2 * 6 * 16 + 4 * 32)
    check_heads(config, 2)
    with pytest.raises(InputError, match="does not divide 12 heads and 4 key-value heads"):
        check_heads(config, 3)
