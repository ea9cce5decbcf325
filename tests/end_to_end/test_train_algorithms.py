"""`pitstop train` with staleness, a value model, a teacher, and the user's own functions."""

import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests.support.cluster import MEGATRON_PYTHON
from tests.support.models import load
from tests.support.runs import rows, train, write_project
from tests.support.tensors import assert_same_bits

pytestmark = pytest.mark.slow
MEGATRON = ["trainer.backend=megatron", f"trainer.python={MEGATRON_PYTHON}"]
OWN = """
import asyncio, itertools, pathlib

begun = itertools.count()

async def twice(task, session):
    late = next(begun) > 80  # of the third batch or a later one, so the first step does not need it
    await session.reply()
    while late and not pathlib.Path("out/metrics.jsonl").exists():  # the first refit falls between its turns
        await asyncio.sleep(0.02)
    await asyncio.sleep(0.1 * task.id)
    session.add("user", "Again.")
    await session.reply()

def rare(completion):
    return float("e" in completion or "t" in completion)

def ranks(rewards):
    return [sum((reward > other) - (reward < other) for other in rewards) for reward in rewards]

def reinforce(logprobs, advantages):
    return -advantages * logprobs
"""


@pytest.fixture
def project(tmp_path, model_folder):
    (tmp_path / "own.py").write_text(OWN)
    return write_project(tmp_path, model_folder())


def metrics_of(project, *overrides):
    shutil.rmtree(project / "out", ignore_errors=True)
    result = train(project, "device=cpu", *overrides)
    assert result.returncode == 0, result.stderr
    return rows(project, "metrics")


def gain(project):
    before, after = rows(project, "eval")
    return after["reward/mean"] - before["reward/mean"]


def test_episodes_run_ahead_across_refits_within_the_bound_and_the_model_learns(project):
    settings = ["algorithm.max_staleness=2", "environment.function=own.py:twice", "engine.replicas=2", "steps=12"]
    metrics = metrics_of(project, *settings, "trainer.lr=3e-3", "rollout.workers=1")
    assert max(row["staleness/max"] for row in metrics) == 2 and gain(project) > 0.3
    assert all(0 < row["logprob_gap/max"] < 1e-3 and row["episode/turns"] == 2 for row in metrics)
    assert metrics[-1]["drift/sampling"] > 0.01
    rollouts = rows(project, "rollouts")
    assert all(row["step"] - 3 <= version < row["step"] for row in rollouts for version in row["versions"])
    assert any(len(set(row["versions"])) > 1 for row in rollouts) and len(rollouts) == 12 * 32
    assert [message["role"] for message in rollouts[0]["transcript"]] == ["assistant", "user", "assistant"]


@pytest.mark.all
def test_resampling_and_the_users_own_functions_train_an_adapter_in_several_updates(project):
    own = ["algorithm.advantage=own.py:ranks", "algorithm.loss=own.py:reinforce", "reward.functions=own.py:rare"]
    updates = ["algorithm.mini_batches=2", "algorithm.epochs=2", "algorithm.kl=0.01", "trainer.lr=1e-3"]
    updates += ["trainer.lora_rank=8", "trainer.lora_alpha=12"]
    metrics = metrics_of(project, "algorithm.name=dapo", "algorithm.overlong_tokens=0", *own, *updates)
    assert 32 < metrics[0]["samples"] <= 5 * 32 and metrics[-1]["reward/mean"] > metrics[0]["reward/mean"] + 0.2
    assert abs(metrics[0]["kl/reference"]) < 1e-4 and max(row.get("kl/reference", 0) for row in metrics) > 0.05
    assert metrics[0]["drift/updates"] > 0 and all(row["advantage"] % 1 == 0 for row in rows(project, "rollouts"))


@pytest.mark.parametrize("trainer", [["trainer.ranks=2"], [*MEGATRON, "trainer.pp=2"]], ids=["fsdp", "megatron"])
def test_ppo_with_a_reference_learns_on_two_offloaded_ranks(project, trainer):
    ppo = ["algorithm.name=ppo", "algorithm.kl=0.001", "algorithm.value_lr=3e-3", "rollout.samples=1"]
    metrics = metrics_of(project, *ppo, "rollout.prompts=32", "steps=12", "trainer.offload=true", *trainer)
    assert gain(project) > 0.3 and abs(metrics[0]["kl/reference"]) < 1e-4 < 0.1 < metrics[-1]["kl/reference"]
    assert all(row["logprob_gap/max"] < 1e-3 for row in metrics)
    # Without a value model, nearly all of a return would be error.
    assert metrics[-1]["value/loss"] < 0.1 * metrics[-1]["reward/mean"] ** 2 / 2


def exact_kl(student, teacher):
    tokens = torch.tensor([[257, 84, 25, 50, 64, 88, 220, 258, 257, 64, 25]])  # the first task's prompt
    ours, theirs = (load(folder)(tokens).logits[0, -1].log_softmax(-1) for folder in (student, teacher))
    return (ours.exp() * (ours - theirs)).sum().item()


def test_distillation_lowers_the_kl_to_its_teacher(project, model_folder):
    teacher = model_folder("qwen3", 1)
    distill = ["algorithm.name=distill", f"teacher.model={teacher}", "rollout.temperature=1", "reward.functions=[]"]
    metrics = metrics_of(project, *distill, "steps=12", "rollout.samples=32", "trainer.micro_batch_tokens=2000")
    assert metrics[-1]["kl/teacher"] < 0.8 * metrics[0]["kl/teacher"]
    assert exact_kl(project / "out/model", teacher) < 0.8 * exact_kl(model_folder(), teacher)


@pytest.mark.parametrize("name", [pytest.param("ppo", marks=pytest.mark.all), "distill"])
def test_deltas_over_nixl_train_to_the_same_bits_as_a_dense_control(project, model_folder, name):
    settings = [f"algorithm.name={name}", "dtype=bfloat16", "steps=4", "data.eval=", "trainer.lr=5e-6"]
    if name == "distill":
        settings.append(f"teacher.model={model_folder('qwen3', 1)}")
    # One sequence at a time, so that rounding does not depend on when requests arrive.
    settings += ["rollout.temperature=1", "rollout.samples=2", "engine.args.max_running=1"]

    def outcome(*refit):
        sent = max(row["refit/bytes"] for row in metrics_of(project, *settings, *refit))
        return sent, rows(project, "rollouts"), load_file(project / "out/model/model.safetensors")

    dense, delta = outcome("refit.transport=shm", "refit.delta=off"), outcome("refit.transport=nixl", "refit.delta=on")
    assert 0 < delta[0] < dense[0] / 4 and delta[1] == dense[1]
    assert_same_bits(delta[2], dense[2])
