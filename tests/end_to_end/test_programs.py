"""Trains on a Node script and on a verifiers taskset."""

import pytest

from tests.support.programs import TASKSET, node_agent
from tests.support.runs import rows, train, write_project

pytestmark = [pytest.mark.slow, pytest.mark.all]
SMALL = ["device=cpu", "reward.functions=[]", "data.eval=", "steps=2", "rollout.prompts=1", "rollout.samples=4"]


def assert_trained(project, result):
    assert result.returncode == 0, result.stderr
    metrics = rows(project, "metrics")
    assert [row["step"] for row in metrics] == [1, 2] and any(row["grad_norm"] > 0 for row in metrics)
    assert all(row["logprob_gap/max"] < 1e-3 for row in metrics if "logprob_gap/max" in row)
    rollouts = rows(project, "rollouts")
    assert len(rollouts) == 8 and any(row["reward"] > 0 for row in rollouts)


def test_a_node_script_trains(tmp_path, model_folder):
    project = write_project(tmp_path, model_folder())
    node_agent(project)
    assert_trained(project, train(project, *SMALL, "environment.command=node agent.mjs"))


def test_a_verifiers_taskset_trains(tmp_path, model_folder):
    project = write_project(tmp_path, model_folder())
    settings = [f"environment.{key}={value}" for key, value in TASKSET.items()]
    assert_trained(project, train(project, *SMALL, "data.train=taskset[:4]", *settings))
