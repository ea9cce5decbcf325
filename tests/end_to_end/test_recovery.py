"""Runs that are killed, stopped and damaged, end to end."""

import os
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from benchmarks.soak import many_requests
from tests.support.cluster import Cluster
from tests.support.live import Live
from tests.support.models import load
from tests.support.runs import assert_each_step_and_task_once, rows, train, write_project
from tests.support.tensors import assert_same_bits

pytestmark = pytest.mark.slow
TASKS = 7  # with 4 prompts a step, most epochs end inside a step
SETTINGS = ["device=cpu", "checkpoint_every=2", "keep_checkpoints=2"]


@pytest.fixture
def project(tmp_path, model_folder):
    return write_project(tmp_path, model_folder(), TASKS)


def test_a_synchronous_run_ends_with_the_same_weights_whatever_befalls_it(project, tmp_path_factory, model_folder):
    calm = write_project(tmp_path_factory.mktemp("calm"), model_folder(), TASKS)
    evaluating = ["eval.every=1", "eval.samples=2", "eval.temperature=1", "eval.keep_best=reward/mean"]
    assert train(calm, *SETTINGS, *evaluating).returncode == 0  # which must change nothing either
    settings = [*SETTINGS, "refit.transport=disk", "refit.folder=versions"]

    with Live(project, *settings, gate=3) as run:
        run.reach(3)
        run.until_checkpoint(2)
    with Live(project, *settings, gate=5) as run:
        run.reach(5)
        assert "resuming from the checkpoint of step 2" in run.said
        run.process.terminate()
        run.finish(143)
        assert "step 5 is saved" in run.said
    with next((project / "out/checkpoints/step-000005/trainer").rglob("*.distcp")).open("r+b") as file:
        file.seek(1000)
        file.write(bytes([file.read(1)[0] ^ 1]))
    with Live(project, *settings, gate=5) as run:
        run.reach(5)
        assert "step-000005 is damaged" in run.said and "Falling back to step-000004" in run.said
        run.worker("trainer-0").kill()
        run.until_said("step 5/", times=2)
        run.worker("engine-0").kill()
        run.finish()
    assert "trainer-0 was killed by SIGKILL" in run.said and "engine-0 is in service" in run.said

    assert_each_step_and_task_once(project, TASKS)
    assert rows(project, "rollouts") == [row | {"rewards": {"gated": row["reward"]}} for row in rows(calm, "rollouts")]
    assert_same_bits(load(project / "out/model").state_dict(), load(calm / "out/model").state_dict())
    kept = sorted(path.name for path in (project / "out/checkpoints").iterdir())
    assert kept == ["step-000005.damaged-1", "step-000006", "step-000008"]


@pytest.mark.all
def test_an_asynchronous_run_goes_on_with_other_ranks_and_trains_each_task_once(project):
    settings = [*SETTINGS, "algorithm.max_staleness=2"]
    with Live(project, *settings, gate=2) as run:
        run.until_checkpoint(2)
    with Live(project, *settings, "trainer.ranks=2", "cluster.patience_s=5", gate=5) as run:
        run.until_said("step 3/")
        run.worker("trainer-1").suspend()
        run.finish()
    assert "has not answered for 5 s" in run.said and "restarting it (1 of 3)" in run.said
    assert_each_step_and_task_once(project, TASKS)
    assert 0 < max(row["staleness/max"] for row in rows(project, "metrics")) <= 2


def test_replicas_join_leave_and_are_replaced_and_the_token_shows_nowhere(project, model_folder, monkeypatch):
    for variable in ("http_proxy", "HTTP_PROXY", "all_proxy"):
        monkeypatch.setenv(variable, "http://127.0.0.1:1")
    for variable in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(variable, raising=False)
    with Cluster(project) as cluster, Live(project, *SETTINGS, "cluster.patience_s=5", gate=2) as run:
        external = cluster.run(cluster.replica("builtin", model_folder(seed=1)))
        kept = Path(os.environ["XDG_STATE_HOME"] + "-external", "pitstop/token")
        kept.parent.mkdir(parents=True)
        kept.touch(0o600)
        kept.write_text(cluster.token)
        monkeypatch.setenv("XDG_STATE_HOME", str(kept.parents[1]))
        run.reach(2)

        assert "another run is using" in train(project).stderr
        token = Path(run.address()["token_file"]).read_text()
        assert not any(token in " ".join(each.info["cmdline"] or ()) for each in psutil.process_iter(["cmdline"]))
        request = urllib.request.Request(run.address()["url"] + "/leave", b'{"name": "engine-0"}')
        with pytest.raises(urllib.error.HTTPError, match="401"):
            urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request)
        assert "the last replica" in run.fleet("--leave", "engine-0").stderr

        assert f"engine-1  {external.url}  serving" in run.fleet("--join", external.url).stdout
        assert "already part of this run" in run.fleet("--join", external.url).stderr
        run.worker("engine-0").suspend()
        run.reach(4)
        run.until_said("engine-0 is in service")
        assert external.url not in run.fleet("--leave", external.url).stdout
        run.finish()
        assert cluster.run(external.engine.info()) == external.info

    assert_each_step_and_task_once(project, TASKS)
    assert [rows(project, "metrics")[step - 1]["replicas"] for step in (2, 8)] == [1, 1]
    assert all(row["logprob_gap/max"] < 1e-3 for row in rows(project, "metrics"))
    files = [path.read_bytes() for path in (project / "out").rglob("*") if path.is_file()]
    assert not any(
        secret.encode() in content for content in (*files, run.said.encode()) for secret in (token, cluster.token)
    )
    assert "no run is going" in run.fleet().stderr


@pytest.mark.all
def test_eight_replicas_start_at_once_and_complete_every_request_across_refits(tmp_path, model_folder):
    with Cluster(tmp_path) as cluster:
        samples = cluster.run(many_requests(cluster, model_folder(), "builtin", 8, count=2000, refits=2, tokens=64))
    assert len(samples) >= 2000 and {len(sample.tokens) for sample in samples} == {64}
    assert all(list(sample.versions) == sorted(sample.versions) for sample in samples)
    assert any(len(set(sample.versions)) > 1 for sample in samples)
