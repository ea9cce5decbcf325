"""Runs whose tasks only an image can answer, on a tiny vision-language model."""

import datasets
import numpy as np
import PIL.Image
import pytest

from pitstop.report.record import read_record
from tests.support.pictures import encoded
from tests.support.runs import rows, train

pytestmark = pytest.mark.slow

CODE = """
import openai

def seen(completion, answer):
    return completion[:1].isascii() == (answer == "red")

def agent(task, base_url, api_key, model):
    create = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions.create
    messages = list(task.prompt)
    messages.append({"role": "assistant", "content": create(model=model, messages=messages).choices[0].message.content})
    again = {"type": "image_url", "image_url": {"url": task.columns["images"][0].data_url()}}
    create(model=model, messages=[*messages, {"role": "user", "content": [again]}])
"""
CONFIG = """
model = "{model}"
out = "out"
steps = 24
data = {{ train = "train.parquet", eval = {{ new = "new.parquet", swapped = "swapped.parquet" }} }}
trainer = {{ lr = 2e-3 }}
"""
RL = ["reward.functions=['seeing.py:seen']", "rollout.prompts=4", "rollout.samples=48", "rollout.max_tokens=2"]


def write_tasks(path, seed, count=8, swapped=False):
    """Writes verl's layout. Every task has the same tokens."""
    draws, tasks = np.random.default_rng(seed), []
    for number in range(count):
        pixels = draws.integers(0, 80, (64, 64, 3), np.uint8)
        pixels[..., 2 * ((number + swapped) % 2)] += 170
        tasks.append(
            {
                "prompt": [{"role": "user", "content": "<image>?"}],
                "images": [{"bytes": encoded(PIL.Image.fromarray(pixels)), "path": None}],
                "reward_model": {"ground_truth": ("red", "blue")[number % 2]},
            }
        )
    datasets.Dataset.from_list(tasks).to_parquet(path)


@pytest.fixture
def project(tmp_path, model_folder):
    (tmp_path / "run.toml").write_text(CONFIG.format(model=model_folder("qwen3_vl")))
    (tmp_path / "seeing.py").write_text(CODE)
    write_tasks(tmp_path / "train.parquet", 0, count=32)
    write_tasks(tmp_path / "new.parquet", 1)
    write_tasks(tmp_path / "swapped.parquet", 1, swapped=True)
    return tmp_path


def test_a_model_learns_what_only_the_image_tells(project):
    result = train(project, *RL, "eval.samples=16", "eval.temperature=1")
    assert result.returncode == 0, result.stderr
    before, after = rows(project, "eval")
    assert before["sets/new/reward/mean"] < 0.65 < 0.8 < after["sets/new/reward/mean"]
    assert after["sets/swapped/reward/mean"] < 0.2
    assert max(row["logprob_gap/max"] for row in rows(project, "metrics")) < 1e-3
    assert len(read_record(project / "out", "out", 10**7).thumbnails) == 32 + 16


@pytest.mark.all
def test_an_agent_shows_images_and_its_run_does_not_resume_with_others(project):
    settings = [*RL, "environment.agent=seeing.py:agent", "rollout.samples=4", "data.eval=''"]
    result = train(project, *settings, "steps=2")
    assert result.returncode == 0, result.stderr
    for row in rows(project, "metrics"):
        assert (row["episode/turns"], row["episode/failed"]) == (2, 0) and row["logprob_gap/max"] < 1e-3
    write_tasks(project / "train.parquet", 2, count=32)
    assert "other prompts" in train(project, *settings, "steps=3").stderr


@pytest.mark.all
def test_sft_learns_what_only_the_image_tells(project):
    result = train(project, "algorithm.name=sft", "data.answer_column=reward_model.ground_truth")
    assert result.returncode == 0, result.stderr
    after = rows(project, "eval")[-1]
    assert 3 * after["sets/new/loss"] < after["sets/swapped/loss"]
