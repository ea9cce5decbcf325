"""`pitstop train` in float16, on each trainer and engine."""

import pytest
from safetensors.torch import load_file, save_file

from tests.support.cluster import PYTHONS
from tests.support.models import save_model
from tests.support.runs import assert_learned, rows, train, write_project

pytestmark = pytest.mark.slow
RUNS = [
    ("fsdp", "builtin", "algorithm.name=ppo algorithm.kl=0.001 algorithm.value_lr=1e-3"),
    ("fsdp", "vllm", "trainer.lora_rank=8 trainer.lr=1e-2"),
    ("fsdp", "sglang", ""),
    ("megatron", "megatron", ""),
]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("trainer", "engine", "settings"), RUNS, ids=[f"{run[0]}-{run[1]}" for run in RUNS])
def test_a_run_learns_with_a_small_gap(trainer, engine, settings, device, tmp_path, model_folder, pytestconfig):
    if device == "cpu" and engine != "builtin" and not pytestconfig.getoption("--all"):
        pytest.skip("runs with `make test-all`")
    overrides = ["dtype=float16", f"device={device}", *settings.split()]
    for section, backend in (("trainer", trainer), ("engine", engine)):
        overrides.append(f"{section}.backend={backend}")
        if device == "cpu" and backend in PYTHONS:
            overrides.append(f"{section}.python={PYTHONS[backend]}")
    project = write_project(tmp_path, model_folder())
    assert_learned(project, train(project, *overrides), "shm" if device == "cpu" else "cuda_ipc", gap=0.1)
    repeats = 0
    for row in rows(project, "metrics"):
        repeats += row["updates/repeated"]
        assert row["loss_scale"] * row.get("value/loss_scale", 2**16) == 2**32 / 4**repeats
        assert ("value/loss_scale" in row) == ("ppo" in settings) and not row["updates/skipped"]


@pytest.mark.parametrize(
    ("value", "message"),
    [(1e5, "does not fit float16"), pytest.param(6e4, "too large for float16", marks=pytest.mark.all)],
    ids=["weight", "activation"],
)
def test_a_model_that_is_too_large_for_float16_stops_the_run(value, message, tmp_path):
    weights = load_file(file := f"{save_model(tmp_path / 'model')}/model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"].clone().fill_(value)}, f"{file}.new")
    (tmp_path / "model/model.safetensors.new").replace(file)
    result = train(write_project(tmp_path, tmp_path / "model"), "device=cpu", "dtype=float16")
    assert result.returncode == 1 and message in result.stderr, result.stderr
