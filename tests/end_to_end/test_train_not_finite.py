"""A whole run whose loss turns to NaN, on a model that has a tower."""

import json
from pathlib import Path

import pytest

from tests.support import sources
from tests.support.runs import train, write_project
from tests.support.tensors import assert_same_bits

LOSS = """
import itertools

calls = itertools.count()

def mine(logprobs, advantages):
    return -advantages * logprobs / (next(calls) < {sound})
"""


@pytest.mark.slow
def test_three_skipped_steps_save_and_stop_and_the_run_then_ends_with_a_model_like_its_source(tmp_path):
    source, out = Path(sources.save_source(tmp_path / "source", sources.qwen3_5)), tmp_path / "out"
    project, settings = write_project(tmp_path, source), ["algorithm.loss=mine.py:mine", "steps=5", "device=cpu"]
    (project / "mine.py").write_text(LOSS.format(sound=32))  # the samples of one step
    stopped = train(project, *settings, "checkpoint_every=1", "keep_checkpoints=9")
    assert stopped.returncode == 1 and "lower trainer.lr" in " ".join(stopped.stderr.split())
    assert stopped.stdout.count("not finite") == 3
    lines = (out / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line, parse_constant=pytest.fail)["updates/skipped"] for line in lines] == [0, 1, 1, 1]
    first, last = (out / f"checkpoints/step-00000{step}/model" for step in (1, 4))
    assert_same_bits(sources.tensors_in(last), sources.tensors_in(first))

    (project / "mine.py").write_text(LOSS.format(sound=1000))
    resumed = train(project, *settings, "trainer.lr=1e-3")
    assert resumed.returncode == 0 and "step 4" in resumed.stdout and "not finite" not in resumed.stdout, resumed.stderr
    for saved in (last, out / "model"):
        assert sources.tensors_in(saved).keys() == sources.tensors_in(source).keys()
        for file in set(source.rglob("*.*")) - {source / "config.json", source / "model.safetensors"}:
            assert (saved / file.relative_to(source)).read_bytes() == file.read_bytes(), file
