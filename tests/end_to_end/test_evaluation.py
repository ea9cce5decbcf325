"""Evaluation during runs that are killed, lose workers and share their memory, end to end."""

import json
import os
import subprocess

import pytest

from tests.support.live import Live
from tests.support.models import load
from tests.support.runs import PITSTOP, rows, train, write_project
from tests.support.tensors import assert_same_bits
from tests.support.warm import WARM

pytestmark = pytest.mark.slow
SCRIPTED = """
import asyncio, json, pathlib

async def scripted(completions, trainer_state, split=None, **_):
    '''Gives the set b what scores.json has for the version, and holds the evaluation of the version in `gate`.'''
    version, gate = trainer_state.global_step, pathlib.Path("gate")
    while split and gate.exists() and gate.read_text() == str(version):
        pathlib.Path(f"held-{version}").touch()
        await asyncio.sleep(0.02)
    if split and split[0] == "b":
        return [json.loads(pathlib.Path("scores.json").read_text())[version]] * len(completions)
    return [sum(each.isascii() and each.isalpha() for each in text) / 8 for text in completions]
"""
SETTINGS = [
    "device=cpu",
    "steps=7",
    "checkpoint_every=3",
    "rollout.samples=4",
    "reward.functions=scripted.py:scripted",
    "data.eval.a=a.jsonl",
    "data.eval.b=b.jsonl",
    "eval.every=1",
    "eval.samples=2",
    "eval.temperature=1",
    "eval.top_p=0.9",
    "eval.keep_best=sets/b/reward/mean",
]
COLOCATED = ["cluster.colocate=true", "trainer.offload=true"]
ON_A_GPU = ["device=cuda", "cluster.gpu_memory_gib=8", "trainer.compile=false"]


@pytest.fixture
def project(tmp_path, model_folder):
    (tmp_path / "scripted.py").write_text(SCRIPTED)
    for name, count in {"a": 3, "b": 2}.items():
        tasks = ({"question": f"Say {name * n}", "split": name} for n in range(count))
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
    return write_project(tmp_path, model_folder())


def score(project, *by_version):
    (project / "scores.json").write_text(json.dumps(by_version))


def best_step(project):
    return json.loads((project / "out/best/best.json").read_text())["step"]


def assert_best_is(project, step):
    """Compares it with the checkpoint of that step, whose weights are not the last."""
    best, last = (load(project / "out" / name).state_dict() for name in ("best", "model"))
    assert_same_bits(best, load(project / f"out/checkpoints/step-{step:06}/model").state_dict())
    assert best_step(project) == step and not all(best[name].equal(last[name]) for name in best)


@pytest.mark.parametrize(
    "mode", [[], ["algorithm.max_staleness=2", "refit.in_flight=keep"]], ids=["synchronous", "asynchronous"]
)
def test_each_evaluation_has_one_row_and_the_best_model_survives_rewinds(project, mode):
    score(project, 0.1, 0.2, 0.1, 0.5, 0.9, 0.1, 0.1, 0.1)
    with Live(project, *SETTINGS, *mode, gate=5) as run:
        run.until((project / "held-5").exists, "the evaluation of step 5")
        assert best_step(project) == 4
        score(project, *(scores := [0.1, 0.2, 0.1, 0.5, 0.3, 0.1, 0.5, 0.4]))  # step 4 goes worse the second time
        run.worker("trainer-0").kill()
        run.until_said("resuming from the checkpoint of step 3")
        assert best_step(project) == 3
        (project / "gate").write_text("6")
        run.until((project / "held-6").exists, "the evaluation of step 6")
        run.until_checkpoint(6)
    assert rows(project, "eval")[-1]["step"] == 5

    (project / "gate").unlink()
    result = train(project, *SETTINGS, *mode)
    assert result.returncode == 0 and "checkpoint of step 6" in result.stdout, result.stdout + result.stderr
    found = [(row["step"], row["sets/b/reward/mean"], row["sets/a/tasks"]) for row in rows(project, "eval")]
    assert found == [(step, value, 3) for step, value in enumerate(scores)]
    samples = [(row["step"], row["set"]) for row in rows(project, "eval_samples")]
    assert samples == [(step, name) for step in range(8) for name in "aaaaaabbbb"]
    assert_best_is(project, 3)


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param([*COLOCATED, "refit.mode=streamed"], id="offloaded", marks=pytest.mark.all),
        pytest.param([*COLOCATED, "trainer.lora_rank=4"], id="lora", marks=pytest.mark.all),
        pytest.param(
            ["algorithm.max_staleness=1", "refit.mode=streamed", "trainer.ranks=2"],
            id="streamed",
            marks=pytest.mark.all,
        ),
        pytest.param([*COLOCATED, *ON_A_GPU, "refit.mode=streamed"], id="builtin-gpu", marks=pytest.mark.gpu),
        pytest.param([*COLOCATED, *ON_A_GPU, "engine.backend=vllm"], id="vllm-gpu", marks=pytest.mark.gpu),
    ],
)
def test_the_best_model_is_saved_where_the_trainer_and_the_engines_take_turns(project, settings):
    score(project, 0.1, 0.2, 0.1, 0.5, 0.3, 0.1)
    result = train(project, *SETTINGS, "steps=5", *settings)
    assert result.returncode == 0 and "lost" not in result.stdout, result.stdout + result.stderr
    assert [row["step"] for row in rows(project, "eval")] == list(range(6))
    assert_best_is(project, 3)


@pytest.mark.all
def test_an_evaluation_outlives_its_replica_and_the_command_repeats_it_from_best(project):
    score(project, 0.1, 0.2, 0.1, 0.5, 0.3)
    with Live(project, *SETTINGS, "steps=4", "engine.max_sequences=2", "reward.concurrency=1", gate=3) as run:
        run.until_said("step 3/")
        run.worker("engine-0").kill()
        run.finish()
    assert "engine-0 is in service" in run.said
    assert_best_is(project, 3)

    command = [*PITSTOP, "eval", "out/best", "--json", "--save", "again.jsonl"]
    result = subprocess.run(command, cwd=project, env=os.environ | WARM, capture_output=True, text=True, check=True)
    assert json.loads(result.stdout)["sets/a/avg@2"]["value"] == rows(project, "eval")[3]["sets/a/avg@2"]
    again = [json.loads(line)["completion"] for line in (project / "again.jsonl").read_text().splitlines()]
    assert again == [row["completion"] for row in rows(project, "eval_samples") if row["step"] == 3]
