"""Whatever a trainer's layout, it publishes the same FP8 bits: those of quantising the model that it saves."""

import sys

import pytest

from tests.support.cluster import MEGATRON_PYTHON
from tests.support.fp8 import ALIGNED, ALIGNED_EXPERTS
from tests.support.models import save_model
from tests.support.ranks import run_cases

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    sizes = {"qwen2": ALIGNED, "qwen3_moe": ALIGNED_EXPERTS}
    return [save_model(tmp_path_factory.mktemp(family), family, **settings) for family, settings in sizes.items()]


def assert_passed(python, ranks, cases, out):
    for name, problem in run_cases(python, "tests.trainers.fp8_checks", ranks, "cpu", cases, out).items():
        if problem:
            pytest.fail(f"{name} {problem}", pytrace=False)


def test_from_fsdp_and_from_random_layouts(models, tmp_path):
    cases = {f"fsdp-{index}": {"model": model, "backend": "fsdp"} for index, model in enumerate(models)}
    assert_passed(sys.executable, 3, cases | {"random": {"seeds": 25}}, tmp_path)


def test_from_megatron(models, tmp_path):
    dense, moe = models
    layouts = [(dense, {"tp": 4}), (dense, {"pp": 2}), (moe, {"tp": 2, "ep": 2})]
    cases = {str(n): {"model": model, "backend": "megatron"} | layout for n, (model, layout) in enumerate(layouts)}
    assert_passed(MEGATRON_PYTHON, 4, cases, tmp_path)
