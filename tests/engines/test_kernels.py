"""On every GPU, the kernels that vLLM and SGLang take with Pitstop's defaults are ones that a refit can write."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from pitstop.engines.sglang.kernels import kernel_flags
from pitstop.engines.vllm.kernels import choose_kernels
from tests.support.cluster import PYTHONS, ROOT


@pytest.fixture
def choices():
    """Gives, for each compute capability, what an engine takes by itself and what with Pitstop's defaults."""

    def of(backend):
        command = [PYTHONS[backend], "-m", "tests.support.kernel_choice", backend]
        return json.loads(subprocess.check_output(command, cwd=ROOT, text=True).splitlines()[-1])

    return of


@pytest.mark.slow
@pytest.mark.all
def test_vllm_takes_plain_kernels_where_by_itself_it_would_not(choices):
    found = choices("vllm")
    assert found["10.0"][0]["experts"] == found["10.0"][0]["fp8 experts"] == "FLASHINFER_TRTLLM"
    for own, ours in found.values():
        assert ours["experts"] == ours["fp8 experts"] == "TRITON"
        assert own["refused"] and not ours["refused"]


@pytest.mark.slow
@pytest.mark.all
def test_sglang_takes_plain_kernels_where_by_itself_it_would_not(choices):
    found = choices("sglang")
    own, ours = found["10.0"]
    assert own["experts"] == own["fp8 experts"] == "flashinfer_trtllm"
    assert own["fp8 linear"].startswith("deepgemm") and ours["fp8 linear"].startswith("flashinfer_gemm")
    assert all(ours["experts"] == ours["fp8 experts"] == "triton" for _, ours in found.values())


@pytest.mark.parametrize("in_kernel_config", [False, True])
def test_a_kernel_that_the_user_chose_for_vllm_stays(in_kernel_config):
    kernels = SimpleNamespace(moe_backend="auto", linear_backend="auto", linear_backend_per_quant=None)
    arguments = SimpleNamespace(moe_backend="auto", linear_backend="auto", kernel_config=kernels)
    vars(kernels if in_kernel_config else arguments).update(moe_backend="aiter", linear_backend="triton")
    before = dict(vars(kernels))
    choose_kernels(arguments, (10, 0))
    assert vars(kernels) == before


def test_sglang_keeps_its_own_experts_for_an_exchange_that_needs_them():
    assert kernel_flags({}, (9, 0)) == {"moe_runner_backend": "triton"}
    assert kernel_flags({"moe_a2a_backend": "deepep"}, (9, 0)) == {}
