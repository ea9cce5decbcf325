"""A run starts from a model that was published quantised, on every engine, and saves a plain one."""

import functools
import json
import os
import sys

import pytest
import transformers

from pitstop.models.dequantise import stored_quantization
from tests.support import sources
from tests.support.cluster import PYTHONS
from tests.support.models import byte_tokenizer, random_model
from tests.support.rig import SMALL_ON_GPU
from tests.support.runs import rows, train, write_project

pytestmark = pytest.mark.slow
SHARED = "trainer.ep=2 trainer.cp=2 trainer.lora_rank=4 trainer.routing_replay=true algorithm.kl=0.01"
CASES = {
    "builtin": ("gpt_oss", f"{SHARED} cluster.oversubscribe=true"),
    "vllm": ("gpt_oss", "trainer.lora_rank=4"),
    "sglang": ("qwen3_moe", ""),
    "vllm-fp8": ("qwen3_moe", "engine.quantization=fp8 dtype=bfloat16"),
    "megatron": ("qwen3_moe", "trainer.backend=megatron"),
}


def qwen3_moe(folder):
    random_model("qwen3_moe", hidden_size=128, head_dim=64, moe_intermediate_size=128).bfloat16().save_pretrained(
        folder
    )


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.all), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("case", CASES)
def test_a_run_trains_a_quantised_model_and_saves_it_plain(case, device, tmp_path):
    (family, settings), backend, source = CASES[case], case.removesuffix("-fp8"), tmp_path / "model"
    fp8 = functools.partial(sources.fp8, build=qwen3_moe, layers=r"_proj\.weight", block=128)
    (sources.mxfp4 if family == "gpt_oss" else fp8)(source)
    byte_tokenizer().save_pretrained(source)
    overrides = [f"device={device}", f"engine.backend={backend}", "steps=3", "trainer.compile=false", *settings.split()]
    if device == "cuda":
        overrides += [f"engine.args.{key}={json.dumps(value)}" for key, value in small(backend).items()]
    else:
        python = PYTHONS.get(backend, sys.executable)
        overrides += [f"engine.python={python}", *([f"trainer.python={python}"] if backend == "megatron" else [])]

    project = write_project(tmp_path, source)
    result = train(project, *overrides, env={"HF_ASSETS_CACHE": str(tmp_path / "cache")} | os.environ)
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    tolerance = 0.2 if device == "cuda" or "fp8" in case else 1e-3
    metrics = rows(project, "metrics")
    assert len(metrics) == 3 and all(row["logprob_gap/mean"] < tolerance and row["refit/bytes"] for row in metrics)
    saved, loading = transformers.AutoModelForCausalLM.from_pretrained(project / "out/model", output_loading_info=True)
    assert not any(loading.values()) and not stored_quantization(saved.config)


def small(backend):
    args = {key: value for key, value in SMALL_ON_GPU.get(backend, {}).items() if key != "compilation_config"}
    return args | ({"enforce_eager": True} if backend == "vllm" else {})
