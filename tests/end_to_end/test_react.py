"""Trains and evaluates a ReAct environment with a stop string, through the commands."""

import json
import os
import subprocess

import pytest

from tests.support.models import byte_tokenizer
from tests.support.react import GIVEN, QUESTION, STOP, react_model
from tests.support.runs import PITSTOP, rows, train
from tests.support.warm import WARM

pytestmark = pytest.mark.slow

CONFIG = f"""
model = "model"
out = "out"
steps = 2
data = {{ train = "tasks.jsonl", eval = "tasks.jsonl" }}
rollout = {{ prompts = 2, samples = 4, max_tokens = 80, temperature = 0.7, stop = ["{STOP}"] }}
environment = {{ function = "tests.support.react:react", max_turns = 4 }}
"""
TURNS = [f"Look → 1\n{STOP}", f"Take → 1\n{STOP}", "Done"]


@pytest.fixture
def project(tmp_path):
    react_model().save_pretrained(tmp_path / "model")
    byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "run.toml").write_text(CONFIG)
    tasks = [json.dumps({"question": QUESTION, "apart": apart}) for apart in (False, True)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(tasks))
    return tmp_path


@pytest.fixture
def env(pytestconfig):
    return os.environ | {"PYTHONPATH": f"{os.environ['PYTHONPATH']}:{pytestconfig.rootpath}"}


def assert_both_forms(samples):
    said = {tuple(message["content"].replace("2", "1") for message in row["transcript"]) for row in samples}
    assert {(GIVEN.join(TURNS),), (TURNS[0], GIVEN, TURNS[1], GIVEN, TURNS[2])} <= said


def test_training_and_its_evaluations_stop_at_the_string(project, env):
    result = train(project, env=env)
    assert result.returncode == 0, result.stderr
    assert f'stop      "{STOP}"' in result.stdout
    assert_both_forms(rows(project, "rollouts"))
    assert all(row["logprob_gap/max"] < 1e-3 for row in rows(project, "metrics"))
    sampled = len("".join(TURNS).encode()) + 1
    for row in rows(project, "eval"):
        assert (row["episode/turns"], row["completion/stopped"], row["completion/tokens"]) == (3, 1, sampled)


@pytest.mark.all
def test_the_eval_command_stops_at_the_string(project, env):
    command = [*PITSTOP, "eval", "run.toml", "--save", "samples.jsonl"]
    result = subprocess.run(command, cwd=project, env=env | WARM, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert_both_forms(map(json.loads, (project / "samples.jsonl").read_text().splitlines()))
