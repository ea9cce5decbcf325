"""A saved model is its source with other values in the tensors that were trained."""

import functools
import sys

import pytest

from tests.support import sources
from tests.support.cluster import MEGATRON_PYTHON
from tests.support.ranks import run_cases

pytestmark = pytest.mark.slow
CASES = {
    "fsdp": {
        "qwen3_5": (sources.qwen3_5, "float32", {}),
        "qwen3_5-lora": (sources.qwen3_5, "bfloat16", {"lora_rank": 2}),
        "qwen3_5_moe": (sources.qwen3_5_moe, "float32", {}),
        "unstacked": (sources.unstacked_qwen3_5_moe, "float32", {}),
        "gemma3": (sources.gemma3, "bfloat16", {}),
        "gpt2": (sources.gpt2, "float32", {}),
        "tied_with_head": (sources.tied_with_head, "float32", {}),
        "experts_with_mtp": (sources.experts_with_mtp, "float32", {}),
        "pickled": (sources.pickled, "float32", {}),
    },
    "megatron": {
        "tied_with_head": (sources.tied_with_head, "bfloat16", {"pp": 2}),
        "experts_with_mtp": (sources.experts_with_mtp, "float32", {"ep": 2}),
    },
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    @functools.cache
    def source(build):
        return sources.save_source(tmp_path_factory.mktemp(build.__name__), build, clutter=True)

    @functools.cache
    def run(backend):
        cases = {
            name: {"source": source(build), "dtype": dtype, "backend": backend} | settings
            for name, (build, dtype, settings) in CASES[backend].items()
        }
        python, ranks = (MEGATRON_PYTHON, 2) if backend == "megatron" else (sys.executable, 1)
        return run_cases(python, "tests.trainers.saving_checks", ranks, "cpu", cases, tmp_path_factory.mktemp("ranks"))

    return run


@pytest.mark.parametrize(("backend", "case"), [(backend, case) for backend in CASES for case in CASES[backend]])
def test_a_saved_model_has_the_names_untrained_tensors_config_and_files_of_its_source(results, backend, case):
    if problem := results(backend)[case]:
        pytest.fail(problem, pytrace=False)
