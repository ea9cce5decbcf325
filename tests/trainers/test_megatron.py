"""The Megatron trainer on real Megatron ranks, against plain transformers."""

import functools
import sys

import pytest

from tests.support.cluster import MEGATRON_PYTHON
from tests.support.models import save_model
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
MODELS = {family: {"family": family} for family in FAMILIES} | {
    "scaled_rope": {"family": "llama", "rope_parameters": LLAMA3_ROPE, "max_position_embeddings": 16384},
    "one_kv_head": {"family": "qwen3", "num_key_value_heads": 1, "head_dim": 32},
    "raw_router": {"family": "qwen3_moe", "norm_topk_prob": False},
}
CHECKPOINTING, HALF = {"recompute": 1.0}, {"dtype": "bfloat16"}
PADDED, CRITIC = {"padded": True}, {"critic": True}
COMPILED = {"compile": True, "micro_batch_tokens": 8, "recompute": 0.5}
CASES = {  # by the number of ranks; those that a layout leaves over are data-parallel
    1: [(family, extra) for family in FAMILIES for extra in ({}, CHECKPOINTING | HALF)] + [("qwen3", COMPILED | HALF)],
    2: [
        *((family, layout) for family in FAMILIES for layout in ({"tp": 2}, {"pp": 2})),
        ("qwen3_moe", {"ep": 2} | CRITIC),
        ("qwen3_moe", {"tp": 2, "freeze_router": True}),
        ("raw_router", CHECKPOINTING | PADDED),
        ("scaled_rope", {"share_prefix": False, "recompute": 0.5}),
        ("one_kv_head", {"tp": 2} | CHECKPOINTING | CRITIC),
        ("llama", {"pp": 2} | HALF),
        ("qwen2", {"pp": 2} | PADDED | CRITIC),
    ],
    4: [
        ("llama", {"pp": 2} | CHECKPOINTING | CRITIC),
        ("llama", {"tp": 4}),  # the last rank has only padding for a vocabulary
        ("qwen2", {"tp": 4} | COMPILED),
        ("qwen3_moe", {"tp": 2, "ep": 2} | CHECKPOINTING),
        ("qwen3_moe", {"pp": 2, "ep": 2}),
    ],
}


def name_of(model, settings):
    return "-".join([model, *(f"{key}={value}" for key, value in settings.items())])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def folder(model):
        return save_model(tmp_path_factory.mktemp(model), **MODELS[model])

    @functools.cache
    def run(python, ranks, device):
        cases = {name_of(model, settings): {"model": folder(model)} | settings for model, settings in CASES[ranks]}
        out = tmp_path_factory.mktemp("ranks")
        return run_cases(python, "tests.trainers.megatron_checks", ranks, device, cases, out)

    return run


@pytest.mark.parametrize(
    ("ranks", "case"),
    [
        pytest.param(ranks, name_of(*case), marks=[pytest.mark.all] if ranks == 4 else [])
        for ranks in CASES
        for case in CASES[ranks]
    ],
)
def test_logprobs_gradients_and_offloaded_steps_match_transformers(results, ranks, case):
    if problem := results(MEGATRON_PYTHON, ranks, "cpu")[case]:
        pytest.fail(problem, pytrace=False)


@pytest.mark.gpu
@pytest.mark.parametrize("case", [name_of(*case) for case in CASES[1]])
def test_they_match_on_a_gpu(results, case):
    pytest.importorskip("megatron")
    if problem := results(sys.executable, 1, "cuda")[case]:
        pytest.fail(problem, pytrace=False)
