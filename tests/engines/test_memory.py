"""The sizes that keep an engine within its share of a GPU. benchmarks/engine_memory.py measures the engines."""

from types import SimpleNamespace

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves

from pitstop.engines.builtin.runner import TransformersRunner
from pitstop.engines.common.memory import (
    BATCH_TOKENS,
    GIB,
    OUTSIDE_TORCH,
    ROWS,
    cache_bytes,
    context_for,
    state_bytes,
    token_bytes,
)
from pitstop.engines.serving.device import sized_args
from pitstop.engines.sglang.server import memory_flags
from pitstop.errors import InputError
from pitstop.messages import EngineSpec
from pitstop.models.huggingface import check_heads, load_model
from pitstop.models.storage import write_weights
from tests.support import sources
from tests.support.models import NEWER_FAMILIES, load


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


@pytest.mark.parametrize("family", NEWER_FAMILIES)
def test_tokens_and_recurrent_states_take_what_they_take_of_transformers_cache(family, spec, model_folder):
    def cached(length):
        layers = model(torch.arange(length)[None], use_cache=True).past_key_values.layers
        return sum(
            leaf.nbytes for layer in layers for leaf in tree_leaves(vars(layer)) if torch.is_tensor(leaf) and leaf.ndim
        )

    model = load(model_folder(family))
    assert [cached(length) for length in (5, 9)] == [
        n * token_bytes(spec(family)) + state_bytes(spec(family)) for n in (5, 9)
    ]


def test_the_built_in_engine_counts_each_rows_recurrent_states(spec, model_folder):
    runner = TransformersRunner(load(model_folder("qwen3_next")))
    assert runner.cache_tokens(3, 10) == 3 * (10 + state_bytes(spec("qwen3_next")) // runner.token_bytes) > 30


def test_tensors_that_no_engine_loads_leave_their_room_to_the_cache(tmp_path):
    folder = sources.save_source(tmp_path, sources.qwen3_5)
    text, whole = (
        cache_bytes(EngineSpec(model=folder, dtype="float32", tower=tower), 8 * GIB, 0, 0, "size")
        for tower in (False, True)
    )
    assert 8 * GIB - OUTSIDE_TORCH - text == 4 * load_model(folder, "float32").num_parameters() and whole < text


@pytest.mark.parametrize("context", [500, 30_000])
def test_sglangs_recurrent_states_and_tokens_share_its_room(context, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80 * GIB))
    transformers.AutoConfig.for_model("qwen3_5").save_pretrained(tmp_path)
    write_weights(tmp_path, {"weight": torch.ones(1)}, lambda _: torch.ones(1))
    spec = EngineSpec(model=str(tmp_path), dtype="bfloat16", gpus=[0], gpu_share=0.25, context=context)
    flags, room = memory_flags(spec), cache_bytes(spec, 20 * GIB, ROWS, BATCH_TOKENS, "")
    states, tokens = flags["max_mamba_cache_size"] * state_bytes(spec), flags["max_total_tokens"] * token_bytes(spec)
    assert 0.99 * room < states + tokens <= room and states > room / 3 and flags["max_total_tokens"] > context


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
