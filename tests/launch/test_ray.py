"""On one real Ray cluster of two nodes. The last test destroys the second."""

import json
import secrets
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.refits.network import hosts
from tests.support.cluster import SGLANG_PYTHON
from tests.support.ray_cluster import ray_node
from tests.support.runs import PITSTOP, assert_learned, rows, train, write_project

pytestmark = pytest.mark.slow
ON_RAY = ("cluster.launcher=ray", "device=cpu")
GATE = """
import asyncio, pathlib

async def letters(completion):
    metrics = pathlib.Path("out/metrics.jsonl")  # which is not there at the trial call
    while metrics.exists() and metrics.read_text().count("\\n") >= 3 and not pathlib.Path("go").exists():
        pathlib.Path("waiting").touch()
        await asyncio.sleep(0.2)
    return sum(character.isascii() and character.isalpha() for character in completion) / 8
"""


@pytest.fixture(scope="module")
def unshared(tmp_path_factory):
    return tmp_path_factory.mktemp("only-on-the-head")


@pytest.fixture(scope="module")
def nodes(unshared, pytestconfig):
    if not pytestconfig.getoption("--ray"):
        pytest.skip("needs root and iproute2, and runs with `make test-ray`")
    with (
        hosts(2) as (first, second),
        ray_node(first, cpus=2) as head,
        ray_node(second, cpus=1, gpus=2, head=head, unshared=unshared) as worker,
    ):
        yield head, worker


def train_on(head, project, *overrides):
    return train(project, *ON_RAY, *overrides, command=[*head.enter(project), *PITSTOP], env=head.env)


def wait_until(condition, timeout_s):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@contextmanager
def another_job(head, logs, *claims):
    """Gives what its commands announced. On leaving, its controller gets SIGKILL, and a fork of that lives on."""
    script = [sys.executable, "-P", Path(__file__).with_name("ray_controller.py"), logs, json.dumps(claims)]
    with subprocess.Popen([*head.enter(logs), *script], env=head.env, stdout=subprocess.PIPE) as entered:
        try:
            yield json.loads(entered.stdout.readline())
        finally:
            entered.kill()


def commands_on(*nodes):
    found = []
    for process in (process for node in nodes for process in node.processes()):
        with suppress(psutil.NoSuchProcess):
            found.append(" ".join(process.cmdline()))
    return found


def workers_on(*nodes):
    marks = ("ray::NodeAgent", "keeper.py", "SharedMemory", "resource_tracker", "-m pitstop")
    return [command for command in commands_on(*nodes) if any(mark in command for mark in marks)]


def test_sigkill_of_the_controller_leaves_nothing_on_any_node(nodes, tmp_path):
    head, worker = nodes
    with another_job(head, tmp_path, (head.host.address, 2, 0), (worker.host.address, 1, 2)) as announced:
        assert [seen[:2] for seen in announced] == [["", "eth0"], ["0,1", "eth0"]]
        for node, seen in zip(nodes, announced, strict=True):
            assert seen[2] == f"{Path(sys.executable).parent}:{node.env['PATH']}"
            assert seen[3:5] == ["WARN", "own"]
        files = [node.path(file) for node, seen in zip(nodes, announced, strict=True) for file in seen[5:]]
        assert all(file.exists() for file in files) and workers_on(head) and workers_on(worker)
    wait_until(lambda: not workers_on(*nodes), 10)
    assert not any(file.exists() for file in files)


def test_what_the_cluster_lacks_is_an_error_and_not_a_wait(nodes, unshared, model_folder):
    head, worker = nodes
    project = write_project(unshared, model_folder())
    result = train_on(head, project, "device=auto", "engine.replicas=4")
    assert result.returncode == 1 and "needs 5 GPUs" in result.stderr and "2 free: 3 missing" in result.stderr

    result = train_on(head, project, "trainer.ranks=3", "cluster.colocate=true", "out=refused")
    assert result.returncode == 1, result.stdout
    assert f"needs {project}/refused, which its node, {worker.host.address}, does not share" in result.stderr


def test_a_trainer_and_an_sglang_replica_span_both_nodes(nodes, tmp_path, model_folder):
    head, worker = nodes
    project = write_project(tmp_path, model_folder())
    engine = ["engine.backend=sglang", f"engine.python={SGLANG_PYTHON}", "engine.tp=2"]
    with another_job(head, tmp_path, (head.host.address, 1, 0)):
        result = train_on(head, project, "trainer.ranks=2", "cluster.colocate=true", *engine)
    assert_learned(project, result, "nixl")
    for name, node in {"trainer-0": head, "trainer-1": worker, "engine-0": head, "engine-0.1": worker}.items():
        assert f"listening at http://{node.host.address}:" in (project / f"out/logs/{name}.log").read_text()
    wait_until(lambda: not workers_on(*nodes), 10)


def test_a_rehearsal_times_the_link_and_its_failure_describes_each_node(nodes, tmp_path, model_folder):
    head, worker = nodes
    project = write_project(tmp_path, model_folder())
    command = [*head.enter(project), *PITSTOP, "rehearse", "run.toml", *ON_RAY]
    result = subprocess.run(command, env=head.env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0 and "failure.md" not in result.stderr, result.stdout + result.stderr
    assert f"from {head.host.address} to {worker.host.address}" in result.stdout
    assert "shm         cannot reach another host" in result.stdout and result.stdout.count(" GB/s") == 3

    command.append("algorithm.max_logprob_gap=1e-12")
    result = subprocess.run(command, env=head.env, capture_output=True, text=True, timeout=300)
    assert result.returncode == 1, result.stdout
    text = Path(result.stderr.split()[-1]).read_text()
    assert all(f"## Node {node.host.address}\n\n````\nsystem: " in text for node in nodes), text
    assert head.env["RAY_AUTH_TOKEN"] not in text
    wait_until(lambda: not workers_on(*nodes), 10)


def test_weights_cross_the_link_and_the_run_outlives_its_engines_node(nodes, unshared, model_folder):
    head, worker = nodes
    project, token = write_project(unshared, model_folder()), secrets.token_hex(16)
    (project / "gate.py").write_text(GATE)
    settings = ["reward.functions=['gate.py:letters']", "refit.delta=off", "reward.timeout_s=300"]
    (project / "run.toml").write_text((project / "run.toml").read_text() + f"engine.env.KEY = '{token}'\n")
    command = [*head.enter(project), *PITSTOP, "train", "run.toml", *ON_RAY, *settings]
    options = {"env": head.env | {"PITSTOP_TOKEN": token}, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    before = head.host.sent()
    with subprocess.Popen(command, text=True, **options) as run:
        try:
            wait_until(lambda: (project / "waiting").exists() or run.poll() is not None, 300)
            assert run.poll() is None, run.stdout.read()
            crossed, refits = head.host.sent() - before, [row["refit/bytes"] for row in rows(project, "metrics")]
            assert any("pitstop.engines" in each for each in workers_on(worker))
            assert not any("pitstop.trainers" in each for each in workers_on(worker))
            assert not any(token in each for each in commands_on(*nodes))
            worker.lose_power()
        finally:
            (project / "go").touch()
        output = run.communicate(timeout=300)[0]

    assert_learned(project, subprocess.CompletedProcess(command, run.returncode, output, output), "nixl")
    assert len(refits) >= 3 and crossed > sum(refits)
    assert f"engine-0 was lost with its node, {worker.host.address}" in output
    log = (project / "out/logs/engine-0.log").read_text()
    assert all(f"listening at http://{node.host.address}:" in log for node in nodes)
    written = [path for folder in (project, *(node.env["HOME"] for node in nodes)) for path in Path(folder).rglob("*")]
    written.remove(project / "run.toml")
    assert token not in output and not [p for p in written if p.is_file() and token.encode() in p.read_bytes()]
