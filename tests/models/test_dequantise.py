"""A model that was published quantised becomes the plain one that transformers would dequantise it to."""

import functools
import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import save_file

from pitstop.config.load import load_config
from pitstop.controller.preflight.plan import make_plan
from pitstop.errors import InputError
from pitstop.models.dequantise import dequantised
from pitstop.models.huggingface import load_model
from tests.support import sources
from tests.support.models import random_model, save_model
from tests.support.runs import write_project
from tests.support.tensors import assert_same_bits


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/pitstop/dequantised"


def deepseek(block):
    def plain(folder):
        random_model("deepseek_v3").bfloat16().save_pretrained(folder)

    return functools.partial(sources.fp8, build=plain, layers=r"_proj(_with_mqa)?\.weight", block=block)


@pytest.mark.parametrize("build", [sources.fp8, deepseek(64), sources.mxfp4], ids=["qwen", "deepseek", "gpt-oss"])
def test_the_copy_has_the_bits_that_transformers_dequantises_to(build, tmp_path):
    folder = sources.save_source(tmp_path / "source", build)
    config = transformers.AutoConfig.from_pretrained(folder)
    config.quantization_config["dequantize"] = True
    ours = load_model(plain := dequantised(folder), "auto")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, config=config, dtype=ours.dtype)
    assert ours.dtype == (torch.float32 if build is sources.fp8 else torch.bfloat16)
    assert_same_bits(ours.state_dict(), theirs.state_dict())
    assert "quantization_config" not in Path(plain, "config.json").read_text()
    assert all(Path(plain, name).read_text() == text for name, text in sources.SIDE_FILES.items())
    assert not [name for name in sources.tensors_in(plain) if name.endswith(("_scale_inv", "_scales", "_blocks"))]


def test_a_last_block_that_is_cut_short_has_its_own_scale(tmp_path):
    """DeepSeek's kv_a_proj_with_mqa has four and a half blocks of rows, which transformers cannot dequantise."""
    folder, name = (
        sources.save_source(tmp_path / "source", deepseek(128)),
        "model.layers.0.self_attn.kv_a_proj_with_mqa",
    )
    stored, ours = (sources.tensors_in(each) for each in (folder, dequantised(folder)))
    rows = zip(stored[f"{name}.weight"].split(128), stored[f"{name}.weight_scale_inv"], strict=True)
    expected = torch.cat([block.float() * scale for block, scale in rows])
    assert len(expected) == 576 and torch.equal(ours[f"{name}.weight"], expected.bfloat16())


def test_the_copy_is_written_once_and_again_if_the_source_changes(tmp_path, model_folder):
    assert dequantised(model_folder()) == model_folder()
    first = dequantised(folder := sources.save_source(tmp_path / "source", sources.mxfp4))
    Path(first, "mark").touch()
    assert Path(dequantised(folder), "mark").exists()
    os.utime(Path(folder, "model.safetensors"), (1, 1))
    assert not Path(dequantised(folder), "mark").exists()


@pytest.mark.parametrize(
    ("scales", "message"), [(None, "lack their scales"), (torch.ones(1), "a scale for each block")]
)
def test_weights_without_the_scales_that_their_config_states_leave_no_copy(scales, message, tmp_path, cache):
    tensors = sources.tensors_in(folder := sources.save_source(tmp_path / "source", deepseek(64)))
    tensors["model.layers.0.mlp.up_proj.weight_scale_inv"] = scales
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, f"{folder}/model.safetensors")
    with pytest.raises(InputError, match=message):
        dequantised(folder)
    assert not any(path.is_dir() for path in cache.iterdir())


def plan_for(folder, settings, *overrides):
    config = Path(save_model(folder / "model", "qwen3", hidden_size=128, head_dim=128), "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    project = write_project(folder, config.parent)
    return make_plan(load_config(project / "run.toml", ["device=cpu", *overrides]))


def test_the_plan_says_where_the_copy_is_and_lets_the_engine_serve_an_adapter(tmp_path, cache):
    plan = plan_for(tmp_path, {"quant_method": "fp8", "weight_block_size": [128, 128]}, "trainer.lora_rank=2")
    plan.close()
    assert "stored in block FP8" in plan.summary["weights"] and str(cache) in plan.summary["weights"]
    assert plan.adapter and not hasattr(plan.model.config, "quantization_config") and not cache.exists()


@pytest.mark.parametrize(("method", "named"), [("awq", "awq"), ("fp8", "fp8 without blocks")])
def test_another_format_is_refused_by_its_name(method, named, tmp_path):
    with pytest.raises(InputError, match=f"quantised with {named}, and only block FP8 and MXFP4"):
        plan_for(tmp_path, {"quant_method": method})
