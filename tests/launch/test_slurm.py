"""Runs examples/slurm.sh on a real Slurm cluster, and interrupts it in each way that Slurm has."""

import os
import time
from pathlib import Path

import pytest

from tests.support.runs import assert_each_step_and_task_once, rows, write_project
from tests.support.slurm import slurm_cluster

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]
TEMPLATE = Path(__file__).parents[2] / "examples/slurm.sh"


@pytest.fixture(scope="module")
def slurm():
    if not (packages := os.environ.get("PITSTOP_TEST_SLURM")):
        pytest.skip("needs root and iproute2, and runs with `make test-slurm`")
    with slurm_cluster(Path(packages).absolute()) as slurm:
        yield slurm
        for node in slurm.nodes:
            names, counts = map(str.split, Path(f"/proc/{node.pid}/net/snmp").read_text().splitlines()[:2])
            assert counts[names.index("OutNoRoutes")] == "0", "something has tried to reach an outside address"


class Job:
    """Submits a run of eight steps, which waits after the third while the file `gate` exists."""

    def __init__(self, slurm, project, nodes, partition, *overrides):
        self.slurm, self.project = slurm, project
        (project / "gate").write_text("3")
        options = [f"--nodes={nodes}", f"--partition={partition}", "--gpus-per-node=0", "--output=job.log"]
        run = ["run.toml", "device=cpu", "reward.functions=rewards.py:gated", "reward.timeout_s=300", *overrides]
        self.id = slurm("sbatch", "--parsable", *options, TEMPLATE, *run, cwd=project)

    @property
    def log(self):
        return (self.project / "job.log").read_text() if (self.project / "job.log").exists() else ""

    def __getitem__(self, field):
        return self.slurm("scontrol", "show", "job", self.id).partition(f" {field}=")[2].split()[0]

    def wait_until(self, condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline and self["JobState"] != "FAILED", self.log
            time.sleep(0.5)

    def reach_the_gate(self):
        self.wait_until(
            lambda: (self.project / "out/metrics.jsonl").exists() and len(rows(self.project, "metrics")) == 3
        )


@pytest.mark.parametrize(
    ("nodes", "partition", "cause"),
    [(2, "patient", "preemption"), (2, "abrupt", "preemption"), (1, "patient", "preemption"), (1, "abrupt", "time")],
)
def test_an_interrupted_job_saves_and_goes_on_once_it_is_requeued(
    slurm, tmp_path, model_folder, nodes, partition, cause
):
    job = Job(slurm, write_project(tmp_path, model_folder()), nodes, partition)
    job.reach_the_gate()
    if cause == "time":
        slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    else:
        slurm("sbatch", "--partition=urgent", "--nodes=2", "--exclusive", "--output=/dev/null", "--wrap=true")
    job.wait_until(lambda: job["Restarts"] == "1")
    job.wait_until(lambda: job["JobState"] != "COMPLETING")
    slurm("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert "step 3 is saved" in job.log, job.log

    (tmp_path / "gate").unlink()
    job.wait_until(lambda: job["JobState"] == "COMPLETED")
    assert "resuming from the checkpoint of step 3" in job.log and job["Restarts"] == "1"
    assert (" on 10.0.0.2" in job.log) == (nodes == 2)
    assert_each_step_and_task_once(tmp_path, tasks=3)


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, tmp_path, model_folder):
    job = Job(slurm, write_project(tmp_path, model_folder()), 1, "patient")
    job.reach_the_gate()
    slurm("scancel", job.id)
    job.wait_until(lambda: job["JobState"] not in ("RUNNING", "COMPLETING"))
    assert "step 3 is saved" in job.log and (job["JobState"], job["Restarts"]) == ("CANCELLED", "0")


def test_a_job_that_fails_is_not_requeued(slurm, tmp_path, model_folder):
    job = Job(slurm, write_project(tmp_path, model_folder()), 1, "patient", "no_such_key=1")
    job.wait_until(lambda: job["JobState"] == "FAILED")
    assert "unknown key no_such_key" in job.log and job["Restarts"] == "0"
