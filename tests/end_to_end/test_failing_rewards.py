"""Runs whose judge, environment or rollout worker fails. tests/rollout/test_pool.py has the logic."""

import itertools
import json
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.runs import PITSTOP, rows, train, write_project
from tests.support.warm import WARM

pytestmark = pytest.mark.slow
MINE = """
import os, pathlib, urllib.request

def judge(completion):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(os.environ["JUDGE"]) as reply:
        return float(reply.read()) + len(completion)

def picky(prompt, completion):
    return 1 / (prompt != "Say x" or completion == "42")

async def play(task, session):
    await session.reply()
    if pathlib.Path("out/metrics.jsonl").exists() and not pathlib.Path("killed").exists():
        pathlib.Path("killed").touch()
        os.kill(os.getpid(), 9)
"""


@pytest.fixture
def project(tmp_path, model_folder):
    (write_project(tmp_path, model_folder()) / "mine.py").write_text(MINE)
    return tmp_path


@pytest.fixture
def judge(monkeypatch):
    """Serves a judge that fails every 50th call, and gives the count of its calls."""
    calls = itertools.count(1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200 if next(calls) % 50 else 500)
            self.end_headers()
            self.wfile.write(b"1")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setenv("JUDGE", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever).start()
        yield calls
        server.shutdown()


@pytest.mark.all
def test_a_judge_that_fails_2_percent_of_its_calls_and_a_killed_worker_cost_a_run_of_50_steps_nothing(project, judge):
    settings = ["steps=50", "rollout.prompts=2", "rollout.samples=4", "rollout.max_tokens=2", "rollout.workers=2"]
    result = train(
        project, "device=cpu", *settings, "reward.functions=mine.py:judge", "environment.function=mine.py:play"
    )
    assert result.returncode == 0, result.stderr
    assert [(row["samples"], row["episode/failed"]) for row in rows(project, "metrics")] == [(8, 0)] * 50
    assert all(row["reward"] == 1 + len(row["completion"]) for row in rows(project, "rollouts"))
    assert result.stdout.count("HTTP Error 500") == 1 and result.stdout.count("starting it again") == 1
    assert (project / "out/logs/failures.log").read_text().count("Traceback") == (next(judge) - 1) // 50 >= 8


def test_episodes_that_keep_failing_are_left_out_of_training_and_of_evaluation_and_counted(project):
    settings = ["device=cpu", "reward.functions=mine.py:picky", "reward.retries=0", "rollout.prompts=3"]
    result = train(project, *settings, "steps=1", "rollout.max_failed=0.5")
    assert result.returncode == 0 and "8 failed" in result.stdout, result.stderr
    assert [(row["samples"], row["episode/failed"], row["reward/mean"]) for row in rows(project, "metrics")] == [
        (16, 8, 1)
    ]
    assert [(row["tasks"], row["episode/failed"], row["reward/mean"]) for row in rows(project, "eval")] == [
        (2, 1, 1)
    ] * 2
    assert {row["task_id"] for row in rows(project, "rollouts")} == {0, 2}

    command = [*PITSTOP, "eval", "run.toml", "--json", *settings]
    result = subprocess.run(
        command,
        cwd=project,
        env=os.environ | WARM | {"TMPDIR": str(project)},
        capture_output=True,
        text=True,
        timeout=500,
    )
    found = json.loads(result.stdout)
    assert (found["tasks"], found["failed"], found["reward/mean"]["value"]) == (2, 8, 1)
    assert (
        result.returncode == 1 and "8 of 24 episodes failed" in result.stderr and "ZeroDivisionError" in result.stderr
    )
