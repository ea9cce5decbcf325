"""Runs whose tasks only an image can answer, on a tiny vision-language model."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import datasets
import numpy as np
import PIL.Image
import pytest

from pitstop.report.record import read_record
from tests.support.cluster import PYTHONS
from tests.support.pictures import encoded
from tests.support.rig import SMALL_ON_GPU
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


@pytest.mark.all
def test_a_student_learns_from_a_teacher_that_sees_the_images_while_it_samples_ahead(project, model_folder):
    ahead = [
        "algorithm.max_staleness=1",
        "refit.in_flight=keep",
        "checkpoint_every=2",
        "data.eval=''",
        *RL[1:],
        "rollout.samples=4",
    ]
    settings = ["algorithm.name=distill", f"teacher.model={model_folder('qwen3_vl')}", "reward.functions=[]", *ahead]
    for steps in (2, 3):  # the second run resumes, with a tower that has trained
        result = train(project, *settings, f"steps={steps}")
        assert result.returncode == 0, result.stderr
    first, *_ = metrics = rows(project, "metrics")
    assert abs(first["kl/teacher"]) < 1e-4  # it is the same model, so any image that it missed would show
    assert len(metrics) == 3 and max(row.get("logprob_gap/max", 0) for row in metrics) < 1e-3


@pytest.mark.all
def test_lora_trains_on_images_with_its_base_as_the_reference(project):
    engine = ["engine.backend=vllm", f"engine.python={PYTHONS['vllm']}", "trainer.lora_rank=4", "trainer.lr=1e-2"]
    result = train(project, *RL, *engine, "rollout.samples=8", "algorithm.kl=0.01", "steps=3", "data.eval=''")
    assert result.returncode == 0, result.stderr
    metrics = rows(project, "metrics")
    assert max(row["logprob_gap/max"] for row in metrics) < 1e-3 < abs(metrics[-1]["kl/reference"])


@pytest.mark.gpu
def test_images_train_on_vllm_with_a_gap_like_that_of_text(project):
    """The run on text has the same model, settings and answers, and cannot learn them.

    Only the first steps are compared, since a policy that has become sure of its answers has a smaller gap.
    """
    (of_text := project / "text").mkdir()
    (of_text / "tasks.jsonl").write_text(
        "".join(json.dumps({"prompt": f"Task {n:02}?", "answer": ("red", "blue")[n % 2]}) + "\n" for n in range(32))
    )
    for name in ("run.toml", "seeing.py"):
        shutil.copy(project / name, of_text)
    settings = [*RL, "rollout.max_tokens=4", "eval.samples=16", "eval.temperature=1", "trainer.compile=false"]
    settings += ["engine.backend=vllm", "cluster.colocate=false", "steps=16"]
    args = SMALL_ON_GPU["vllm"] | {"max_num_seqs": 64}
    settings += [f"engine.args.{key}={value}" for key, value in args.items() if key != "compilation_config"]
    settings.append("engine.args.compilation_config={mode = 0, cudagraph_mode = 'FULL_DECODE_ONLY'}")
    with ThreadPoolExecutor() as threads:
        text_run = threads.submit(train, of_text, *settings, "data.train=tasks.jsonl", "data.eval=tasks.jsonl")
        for result in (train(project, *settings), text_run.result()):
            assert result.returncode == 0, result.stderr
    gaps = [np.mean([row["logprob_gap/mean"] for row in rows(each, "metrics")[:8]]) for each in (project, of_text)]
    before, after = (row["sets/new/reward/mean"] for row in rows(project, "eval"))
    print(f"mean logprob gap: {gaps[0]:.2g} with images, {gaps[1]:.2g} with text; reward {before:.2f} to {after:.2f}")
    assert gaps[0] < 2 * gaps[1] and before < 0.65 < 0.8 < after
