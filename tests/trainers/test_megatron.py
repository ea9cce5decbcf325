"""The Megatron trainer on real Megatron ranks, against plain transformers."""

import functools
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.support.cluster import MEGATRON_PYTHON
from tests.support.models import load, save_model
from tests.support.ranks import run_cases

pytestmark = pytest.mark.slow
FAMILIES = ("llama", "qwen2", "qwen3", "qwen3_moe")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "original_max_position_embeddings": 256}
MSCALE = {"mscale": 1.5, "mscale_all_dim": 0.7}
SMALL = {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32, "initializer_range": 0.1}
SMALL_LATENT = SMALL | {"q_lora_rank": 24, "kv_lora_rank": 16, "num_key_value_heads": 4, "rms_norm_eps": 1e-2}
SMALL_LATENT |= {"qk_rope_head_dim": 8, "head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "n_shared_experts": 2}
MODELS = {family: {"family": family} for family in FAMILIES} | {
    "scaled_rope": {"family": "llama", "rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 16384},
    "one_kv_head": {"family": "qwen3", "num_key_value_heads": 1, "head_dim": 32},
    "raw_router": {"family": "qwen3_moe", "norm_topk_prob": False, "mlp_only_layers": [1]},
    "yarn": {"family": "qwen3", "rope_parameters": YARN, "num_hidden_layers": 3},
    "deepseek_v3": {"family": "deepseek_v3"} | SMALL_LATENT | GROUPS | {"rope_parameters": YARN | MSCALE},
    "moonlight": {"family": "deepseek_v3"} | SMALL_LATENT | {"q_lora_rank": None, "rope_interleave": False},
    "glm4_moe": {"family": "glm4_moe"} | SMALL | {"num_hidden_layers": 3, "head_dim": 16},
    "glm4_moe_lite": {"family": "glm4_moe_lite"} | SMALL_LATENT | {"v_head_dim": 40, "norm_topk_prob": False},
    "deepseek_v2": {"family": "deepseek_v2", "topk_method": "group_limited_greedy", "first_k_dense_replace": 1}
    | SMALL_LATENT
    | GROUPS
    | {"num_experts_per_tok": 3, "moe_intermediate_size": 20},  # too narrow to group at TP 2
}
CHECKPOINTING, HALF = {"recompute": 1.0}, {"dtype": "bfloat16"}
PADDED, CRITIC = {"padded": True}, {"critic": True}
COMPILED = {"compile": True, "micro_batch_tokens": 8, "recompute": 0.5}
ADAPTER, MERGED = {"lora_rank": 3, "refit": "adapter"}, {"lora_rank": 8, "refit": "merged"}
ALIKE = [  # to other cases of two ranks, so that only `--all` runs them
    *((family, {"tp": 2}) for family in ("llama", "qwen2", "qwen3_moe")),
    *((family, {"pp": 2}) for family in ("llama", "qwen2", "qwen3")),
]
CASES = {  # by the number of ranks; those that a layout leaves over are data-parallel
    1: [
        *((model, extra) for model in (*FAMILIES, "deepseek_v3") for extra in ({}, CHECKPOINTING | HALF)),
        ("qwen3", COMPILED | HALF),
        ("glm4_moe_lite", {}),
        ("glm4_moe", MERGED | HALF | CHECKPOINTING),
        ("qwen2", ADAPTER | HALF | COMPILED),
    ],
    2: [
        *ALIKE,
        ("qwen3", {"tp": 2}),
        ("qwen3_moe", {"pp": 2}),
        ("qwen3_moe", {"ep": 2} | CRITIC),
        ("qwen3_moe", {"tp": 2, "freeze_router": True}),
        ("raw_router", CHECKPOINTING | PADDED),
        ("scaled_rope", {"share_prefix": False, "recompute": 0.5}),
        ("one_kv_head", {"tp": 2} | CHECKPOINTING | CRITIC),
        ("llama", {"pp": 2} | HALF),
        ("qwen2", {"pp": 2} | PADDED | CRITIC),
        ("deepseek_v3", {"tp": 2}),
        ("glm4_moe", {"pp": 2}),  # the stages have one layer and two
        ("moonlight", {"tp": 2} | ADAPTER),
        ("llama", {"pp": 2} | MERGED | {"lora_targets": ["v_proj", "up_proj"]}),
    ],
    4: [
        ("llama", {"pp": 2} | CHECKPOINTING | CRITIC),
        ("llama", {"tp": 4}),  # the last rank has only padding for a vocabulary
        ("qwen2", {"tp": 4} | COMPILED),
        ("qwen3_moe", {"tp": 2, "ep": 2} | CHECKPOINTING),
        ("deepseek_v3", {"pp": 2, "ep": 2}),  # the first stage has no experts
        ("glm4_moe", {"tp": 2, "pp": 2} | CRITIC),
        ("moonlight", {"tp": 2} | PADDED | CHECKPOINTING),
        ("deepseek_v2", {"tp": 2}),
        ("yarn", {"pp": 2}),
        ("glm4_moe", {"tp": 2, "ep": 2} | MERGED | CHECKPOINTING),
        ("qwen2", {"tp": 4} | ADAPTER | {"lora_targets": ["k_proj"]}),  # two of the ranks have no row of it
    ],
}
ON_GPUS = {  # two ranks share one if they must
    1: CASES[1],
    2: [
        ("qwen3", {"tp": 2}),
        ("deepseek_v3", {"tp": 2}),
        ("moonlight", {"tp": 2} | HALF | CHECKPOINTING),
        ("glm4_moe", {"ep": 2} | HALF),
        ("deepseek_v3", {"tp": 2} | ADAPTER | HALF),
        ("yarn", {"pp": 2}),
    ],
}


class Result(NamedTuple):
    problem: str | None
    model: str
    out: Path


def assert_passed(result):
    if result.problem:
        pytest.fail(result.problem, pytrace=False)
    if (adapter := result.out / "saved/adapter").exists():  # the ranks' interpreter need not have peft
        peft = pytest.importorskip("peft", "0.22")
        merged = peft.PeftModel.from_pretrained(load(result.model), adapter).merge_and_unload().state_dict()
        saved = load(adapter.parent).state_dict()
        torch.testing.assert_close(merged, saved, atol=5e-3 if "bfloat16" in result.out.name else 1e-6, rtol=0)


def name_of(model, settings):
    return "-".join([model, *(f"{key}={value}" for key, value in settings.items())])


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    @functools.cache
    def folder(model):
        return save_model(tmp_path_factory.mktemp(model), **MODELS[model])

    @functools.cache
    def run(python, ranks, device):
        listed = (CASES if device == "cpu" else ON_GPUS)[ranks]
        listed = [case for case in listed if device != "cpu" or case not in ALIKE or pytestconfig.getoption("--all")]
        cases = {name_of(model, settings): {"model": folder(model)} | settings for model, settings in listed}
        out = tmp_path_factory.mktemp("ranks")
        problems = run_cases(python, "tests.trainers.megatron_checks", ranks, device, cases, out)
        return {name: Result(problem, cases[name]["model"], out / name) for name, problem in problems.items()}

    return run


@pytest.mark.parametrize(
    ("ranks", "case"),
    [
        pytest.param(ranks, name_of(*case), marks=[pytest.mark.all] if ranks == 4 or case in ALIKE else [])
        for ranks in CASES
        for case in CASES[ranks]
    ],
)
def test_logprobs_gradients_and_offloaded_steps_match_transformers(results, ranks, case):
    assert_passed(results(MEGATRON_PYTHON, ranks, "cpu")[case])


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "case"), [(ranks, name_of(*case)) for ranks in ON_GPUS for case in ON_GPUS[ranks]])
def test_they_match_on_a_gpu(results, ranks, case):
    pytest.importorskip("megatron")
    assert_passed(results(sys.executable, ranks, "cuda")[case])
