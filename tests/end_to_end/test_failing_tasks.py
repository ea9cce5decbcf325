"""Runs in which one task crashes a real engine. tests/fleet/test_faults.py has the logic."""

import json
import os
import subprocess

import pytest

from tests.support.cluster import ROOT
from tests.support.crashing import POISON
from tests.support.runs import PITSTOP, rows, train, write_project
from tests.support.warm import WARM

pytestmark = pytest.mark.slow
SETTINGS = ["device=cpu", "engine.backend=tests.support.crashing:Crashing", "cluster.restarts=1"]


@pytest.fixture
def project(tmp_path, model_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{ROOT}")
    write_project(tmp_path, model_folder())
    prompts = [POISON, "Say a", "Say b", "Say c", "Say d"]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps({"question": prompt}) + "\n" for prompt in prompts))
    return tmp_path


def test_a_run_names_the_task_goes_on_and_resumes_at_the_right_prompt(project):
    settings = [*SETTINGS, "algorithm.max_staleness=1"]  # so that probes are sent too
    for steps in (2, 4):
        result = train(project, *settings, f"steps={steps}")
        said = result.stdout + result.stderr
        assert result.returncode == 0, said
        assert said.count("leaving out") == 1 and "tasks.jsonl, line 1 (1 so far)" in said, said
        assert "IndexError: poisoned" in said and (project / "out/logs/engine-0.log").exists()

    trained = [row["task_id"] for row in rows(project, "rollouts")[::8]]
    assert [sorted(trained[start : start + 4]) for start in range(0, len(trained), 4)] == [[1, 2, 3, 4]] * 4
    assert {row["tasks/left_out"] for row in rows(project, "metrics")} == {1}
    assert {(row["tasks"], row["left_out"]) for row in rows(project, "eval")} == {(4, 1)}


def test_eval_counts_the_task_and_does_not_score_it(project):
    command = [*PITSTOP, "eval", "run.toml", "--json", *SETTINGS]
    result = subprocess.run(command, cwd=project, env=os.environ | WARM, capture_output=True, text=True, timeout=500)
    assert result.returncode == 0 and "tasks.jsonl, line 1 (1 so far)" in result.stderr, result.stderr
    assert [json.loads(result.stdout)[key] for key in ("tasks", "left_out")] == [4, 1]
