"""Writes the folders of made-up runs, which can be as long or as damaged as a test needs."""

import json

import tomli_w

from pitstop.run_folder import FORMAT

EPOCH = 1_800_000_000.0


def metrics_row(step, **changes):
    """A step of 10 s: 4 waiting for its samples, 5 training and 1 in the refit."""
    began = EPOCH + 10 * step
    return {
        "step": step,
        "reward/mean": step / (step + 3),
        "completion/tokens": 20 - step % 5,
        "entropy": 1 / step,
        "grad_norm": 0.5,
        "logprob_gap/mean": 1e-6 * (1 + step % 3),
        "logprob_gap/max": 1e-5 * (1 + step % 3),
        "tokens/trained_per_s": 12_000.0 + step,
        "mfu": step / 10,
        "refit/stall_s": 0.02,
        "refit/transport": "shm",
        "time/step": 10.0,
        "time/rollout": 4.0,
        "time/train": 5.0,
        "time/refit": 1.0,
        "time/began": began,
        "time/generation_began": began,
        "time/generation_ended": began + 4,
    } | changes


def sample_rows(step, **changes):
    """Two groups of four. In the first the rewards are 0 to 3, and in the second they tie."""
    return [
        {
            "step": step,
            "task_id": task,
            "prompt": f"question {task}",
            "completion": f"answer {step}.{task}.{index}",
            "reward": 0.5 if task else float(index),
            "rewards": {"math": 0.5 if task else float(index)},
            "advantage": 0.0 if task else index - 1.5,
            "stopped": index != 2,
            "versions": [step - 1] * (index + 1),
        }
        | changes
        for task in range(2)
        for index in range(4)
    ]


def append(folder, name, rows):
    with (folder / f"{name}.jsonl").open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def write_run(folder, done=3, finished=True, **settings):
    folder.mkdir(parents=True)
    (folder / "run.json").write_text(json.dumps({"format": FORMAT, "finished": done if finished else 0}))
    config = {"model": "tiny", "steps": done if finished else 100, "rollout": {"samples": 4}} | settings
    (folder / "config.toml").write_text(tomli_w.dumps(config))
    for step in range(1, done + 1):
        append(folder, "metrics", [metrics_row(step)])
        append(folder, "rollouts", sample_rows(step))
    if finished:
        append(folder, "eval", [{"step": step, "tasks": 4, "reward/mean": 0.8 if step else 0.1} for step in (0, done)])
    return folder
