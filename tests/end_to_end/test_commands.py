"""What comes before and after a run: `doctor`, `eval` and `export`; and a run from Python."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import pitstop
from pitstop.trajectory import Example, Sample, Trajectory
from tests.support.cluster import PYTHONS, SGLANG_PYTHON, Cluster, config_for
from tests.support.models import VOCABULARY, load
from tests.support.runs import PITSTOP, rows, train, write_project
from tests.support.warm import WARM

slow = pytest.mark.slow


def command(project, *arguments, code=0):
    result = subprocess.run([*PITSTOP, *arguments], cwd=project, env=os.environ | WARM, capture_output=True, text=True)
    assert result.returncode == code, result.stderr
    return result.stderr if code else result.stdout


@pytest.fixture(scope="module")
def from_python(tmp_path_factory, model_folder):
    """Trained as in a notebook: inside a running event loop, with colour forced and a closure as the reward."""
    project, per_letter = write_project(tmp_path_factory.mktemp("project"), model_folder()), 1 / 8

    def letters(completions, **_):
        return [per_letter * len(re.findall("[a-zA-Z]", text)) for text in completions]

    async def cell():
        overrides = ["device=cpu", "reward.functions=[]", "trackers=tensorboard", "checkpoint_every=1"]
        return pitstop.train(project / "run.toml", *overrides, rewards=[letters])

    with pytest.MonkeyPatch.context() as patch, (project / "cell").open("w") as out, contextlib.redirect_stdout(out):
        for name, value in (WARM | {"FORCE_COLOR": "1"}).items():
            patch.setenv(name, value)
        assert asyncio.run(cell()) == project / "out/model"
    return project


@slow
def test_a_run_from_python_learns_and_is_tracked(from_python):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    rewards = [row["rewards/letters"] for row in rows(from_python, "metrics")]
    tracked = EventAccumulator(str(from_python / "out/tensorboard")).Reload().Scalars("rewards/letters")
    assert rewards[-1] > rewards[0] + 0.3 and [event.value for event in tracked] == pytest.approx(rewards)


@slow
def test_a_notebook_gets_plain_lines(from_python):
    shown = (from_python / "cell").read_text()
    assert "\nstep 1/" in shown and "\x1b" not in shown


def test_bad_input_from_python_raises_our_error(tmp_path):
    with pytest.raises(pitstop.PitstopError, match="no such file"):
        pitstop.train({"model": "unused", "out": tmp_path / "out", "data.train": tmp_path / "absent.csv"})


@slow
def test_eval_agrees_with_the_run_and_with_its_own_samples(from_python):
    assert "names no reward" in command(from_python, "eval", "out", code=1)
    reward = "reward.functions=rewards.py:letters"
    greedy = json.loads(command(from_python, "eval", "out", reward, "--greedy", "--json"))
    assert greedy["reward/mean"]["value"] == pytest.approx(rows(from_python, "eval")[-1]["reward/mean"])

    said = command(from_python, "eval", "run.toml", "device=cpu", "--threshold", "0.25", "--save", "samples.jsonl")
    samples = list(map(json.loads, (from_python / "samples.jsonl").read_text().splitlines()))
    share = sum(sample["reward"] >= 0.25 for sample in samples) / 24
    assert len(samples) == 24 and 0 < share < 1 and "3 tasks x 8 samples" in said
    assert re.search(rf"pass@1 +{share:.3f}  \(95%", said) and "pass@8" in said


@slow
@pytest.mark.parametrize(
    "trainer", [{"ranks": 2}, {"backend": "megatron", "python": PYTHONS["megatron"], "tp": 2}], ids=["fsdp", "megatron"]
)
def test_an_export_gives_the_trainers_distribution_in_plain_transformers(trainer, tmp_path, model_folder):
    project, settings = write_project(tmp_path, model_folder()), [f"trainer.{k}={v}" for k, v in trainer.items()]
    result = train(project, "device=cpu", "steps=2", "checkpoint_every=1", "data.eval=", *settings)
    assert result.returncode == 0, result.stderr
    command(project, "export", "out", "exported", "--step", "1")

    tokenizer = transformers.AutoTokenizer.from_pretrained(project / "exported")
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)["input_ids"]
    assert tokenizer.decode(prompt) == "<start>u:Hi<end><start>a:"
    with Cluster(tmp_path) as cluster:
        ranks = cluster.run(cluster.trainer(config_for(model_folder(), trainer=trainer)))
        cluster.run(ranks.restore(project / "out/checkpoints/step-000001"))
        each_token = [Example([Trajectory.of(prompt, Sample.of([token], [0], [0]))]) for token in range(VOCABULARY)]
        trainers = torch.tensor(np.concatenate(cluster.run(ranks.forward(each_token))))

    def gap(folder):
        return (load(folder)(torch.tensor([prompt])).logits[0, -1].log_softmax(-1) - trainers).abs().max()

    assert gap(project / "exported") < 1e-4 and min(gap(model_folder()), gap(project / "out/model")) > 0.01


@slow
@pytest.mark.all
def test_doctor_finds_backends_measures_transports_and_says_what_to_install(tmp_path):
    lines = dict(
        line.split(None, 1)
        for line in command(tmp_path, "doctor", "--python", SGLANG_PYTHON).splitlines()
        if line[0] == " "
    )
    assert lines["sglang"].startswith("ready; sglang 1.0.1") and lines["sglang"].endswith(SGLANG_PYTHON)
    assert "pip install" in lines["vllm"] and "vllm==0.33.0" in lines["vllm"]
    assert all(re.fullmatch(r"[\d.]+ GB/s on \w+", lines[name]) for name in ("shm", "nixl", "collective", "disk"))


def test_help_imports_no_heavy_library():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", *PITSTOP[1:], "--help"], capture_output=True, text=True
    )
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "export" in result.stdout and "typer" in imported
    assert not imported & {"torch", "transformers", "datasets", "aiohttp", "pydantic", "numpy"}
