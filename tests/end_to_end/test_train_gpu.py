"""`pitstop train` on one GPU. Every backend must be installed in the interpreter that runs the tests."""

import os

import pytest

from tests.support.live import Live
from tests.support.runs import assert_each_step_and_task_once, assert_learned, rows, train, write_project

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
COLOCATED = "cluster.colocate=true trainer.offload=true"
RUNS = [
    ("fsdp", "builtin", "cuda_ipc", "trainer.gradient_checkpointing=true"),
    ("fsdp", "builtin", "cuda_ipc", f"{COLOCATED} refit.mode=streamed"),
    ("fsdp", "builtin", "nixl", "trainer.offload=true"),
    ("fsdp", "builtin", "collective", "cluster.oversubscribe=true"),
    ("fsdp", "sglang", "cuda_ipc", ""),
    ("fsdp", "vllm", "cuda_ipc", ""),
    ("fsdp", "vllm", "cuda_ipc", COLOCATED),
    ("fsdp", "megatron", "cuda_ipc", ""),
    ("megatron", "sglang", "cuda_ipc", COLOCATED),
]


@pytest.mark.parametrize(("trainer", "engine", "transport", "settings"), RUNS)
def test_a_run_learns(trainer, engine, transport, settings, tmp_path, model_folder):
    project = write_project(tmp_path, model_folder())
    overrides = [f"trainer.backend={trainer}", f"engine.backend={engine}", *settings.split()]
    if transport != "cuda_ipc":  # which `auto` must choose
        overrides.append(f"refit.transport={transport}")
    assert_learned(project, train(project, *overrides), transport, gap=1)
    assert {row["refit/mode"] for row in rows(project, "metrics")} == {
        "streamed" if "streamed" in settings else "staged"
    }


@pytest.mark.parametrize(
    "settings",
    [
        "algorithm.max_staleness=2 engine.replicas=2 trainer.lr=3e-3",
        "algorithm.name=ppo algorithm.kl=0.01 algorithm.value_lr=1e-3",
        "trainer.lora_rank=8 trainer.lr=1e-2 algorithm.kl=0.001",
    ],
    ids=["asynchronous", "ppo", "lora"],
)
def test_validation_reward_rises(settings, tmp_path, model_folder):
    result = train(project := write_project(tmp_path, model_folder()), "steps=16", *settings.split())
    assert result.returncode == 0, result.stderr
    before, after = rows(project, "eval")
    assert after["reward/mean"] > before["reward/mean"] + 0.2


@pytest.mark.parametrize(("family", "settings"), [("deepseek_v3", "trainer.lora_rank=8"), ("glm4_moe", COLOCATED)])
def test_megatron_trains_and_serves_an_moe(family, settings, tmp_path, model_folder):
    both = ["trainer.backend=megatron", "engine.backend=megatron", "engine.args.cache_mb=256", "trainer.compile=false"]
    result = train(project := write_project(tmp_path, model_folder(family)), *both, *settings.split())
    assert result.returncode == 0, result.stderr
    before, after = rows(project, "eval")
    assert after["reward/mean"] > before["reward/mean"] + 0.2
    assert max(row["logprob_gap/mean"] for row in rows(project, "metrics")) < 0.1


def test_a_run_outlives_its_controller_its_trainer_and_its_engine(tmp_path, model_folder):
    project = write_project(tmp_path, model_folder(), tasks=7)
    with Live(project, "checkpoint_every=2", gate=3) as run:
        run.reach(3)
        run.until_checkpoint(2)
    with Live(project, "checkpoint_every=2", gate=5) as run:
        run.reach(5)
        assert "resuming from the checkpoint of step 2" in run.said
        run.worker("trainer-0").kill()
        run.until_said("step 5/", times=2)
        run.worker("engine-0").kill()
        run.finish()
    assert "trainer-0 was killed by SIGKILL" in run.said and "engine-0 is in service" in run.said
    assert_each_step_and_task_once(project, tasks=7)
    first, *_, last = rows(project, "metrics")
    assert last["reward/mean"] > first["reward/mean"] + 0.3 and last["refit/transport"] == "cuda_ipc"


def test_a_run_learns_with_two_ranks_on_one_gpu(tmp_path, model_folder, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0])
    project = write_project(tmp_path, model_folder())
    result = train(project, "trainer.ranks=2", "cluster.oversubscribe=true")
    assert_learned(project, result, "cuda_ipc", gap=1)
    assert "2 ranks on a GPU" in result.stdout
