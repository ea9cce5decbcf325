"""Runs the `pitstop` command on a tiny model and a task that it can learn in a few steps."""

import json
import os
import subprocess
import sys

from tests.support.warm import WARM

PITSTOP = [sys.executable, "-m", "pitstop"]
REWARDS = """
import os

def letters(completion):
    return sum(character.isascii() and character.isalpha() for character in completion) / 8

calls = 0

def hangs(completion):
    global calls
    calls += 1
    if calls > 40:
        import concurrent.futures, time
        hangs.pool = concurrent.futures.ProcessPoolExecutor(1)  # forks, and so holds the keepers' pipes open
        print("hanging", hangs.pool.submit(os.getpid).result(), flush=True)
        time.sleep(1000)
    return 0.0

async def gated(completion):
    import asyncio, pathlib
    metrics, gate = pathlib.Path("out/metrics.jsonl"), pathlib.Path("gate")
    if completion == "42":  # the trial before training
        return 0
    while gate.exists() and metrics.exists() and metrics.read_text().count("\\n") >= int(gate.read_text() or 0):
        await asyncio.sleep(0.02)
    return letters(completion)

def sours(completion):
    global calls
    calls += 1
    return float("nan") if calls > 40 else 0.0
"""
CONFIG = """
model = "{model}"
out = "out"
steps = 8
data = {{ train = "tasks.jsonl", eval = "tasks.jsonl" }}
reward = {{ functions = ["rewards.py:letters"] }}
rollout = {{ prompts = 4, samples = 8, max_tokens = 8, temperature = 0.7 }}
trainer = {{ lr = 5e-3, micro_batch_tokens = 200 }}
"""


def write_project(folder, model, tasks=3):
    (folder / "run.toml").write_text(CONFIG.format(model=model))
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "tasks.jsonl").write_text(
        "".join(json.dumps({"question": "Say " + "x" * n}) + "\n" for n in range(tasks))
    )
    return folder


def train(project, *overrides, command=PITSTOP, warm=True, env=os.environ, **options):
    """With `warm=False` every process is a new interpreter, as it is for a user."""
    arguments = [*command, "train", "run.toml", *overrides]
    env = env | WARM if warm else env
    return subprocess.run(arguments, cwd=project, env=env, capture_output=True, text=True, timeout=500, **options)


def rows(project, name):
    return [json.loads(line) for line in (project / "out" / f"{name}.jsonl").read_text().splitlines()]


def assert_learned(project, result, transport, gap=1e-3):
    assert result.returncode == 0, result.stderr
    metrics = rows(project, "metrics")
    assert [row["step"] for row in metrics] == list(range(1, 9))
    assert metrics[-1]["reward/mean"] > metrics[0]["reward/mean"] + 0.3
    for row in metrics:
        assert row["logprob_gap/max"] < gap and row["staleness/max"] == 0 and row["refit/transport"] == transport
        assert row["time/step"] > row["refit/stall_s"] > 0 and row["refit/bytes"] > 0
        assert row["tokens/generated_per_s"] > 0 and ("tokens/trained_per_s" in row or row["groups/tied"] == 1)


def assert_each_step_and_task_once(project, tasks):
    assert [row["step"] for row in rows(project, "metrics")] == list(range(1, 9))
    assert [row["step"] for row in rows(project, "eval")] == [0, 8]
    rollouts = rows(project, "rollouts")
    assert [row["step"] for row in rollouts] == [step for step in range(1, 9) for _ in range(32)]
    prompts = [row["task_id"] for row in rollouts[::8]]
    for start in range(0, len(prompts) - tasks + 1, tasks):
        assert sorted(prompts[start : start + tasks]) == list(range(tasks))
