"""Writes the folders of made-up runs, which can be as long or as damaged as a test needs."""

import functools
import itertools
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


def write_evaluations(folder, steps, sets=("gsm8k", "openai/aime"), best=None):
    """Evaluations of 3 s, with two tasks of each set and two samples of each task. The last set peaks at `best`."""
    (folder / "eval.jsonl").unlink(missing_ok=True)
    for step in steps:
        row = {"step": step, "time/began": EPOCH + 10 * step + 10, "time/eval": 3.0}
        for name, mean in {
            None: 0.5,
            **dict.fromkeys(sets, step / 1000),
            sets[-1]: 0.75 if step == best else 0.25,
        }.items():
            scores = {
                "tasks": 2,
                "reward/mean": mean,
                "completion/tokens": 9.0,
                "avg@2": mean,
                "pass@1": mean,
                "pass@2": mean + 0.125,
            }
            row |= {f"sets/{name}/{key}" if name else key: value for key, value in scores.items()}
        append(folder, "eval", [row])
        answers = [
            {
                "step": step,
                "task_id": task,
                "prompt": f"{name} question {task}",
                "completion": f"try {step}.{task}.{index}",
                "reward": float(index),
                "stopped": True,
                "set": name,
            }
            for name in sets
            for task in range(2)
            for index in range(2)
        ]
        append(folder, "eval_samples", answers)
        if step == best:
            (folder / "best").mkdir()
            (folder / "best/best.json").write_text(json.dumps(row | {"keep_best": f"sets/{sets[-1]}/reward/mean"}))


def write_sft_run(folder, done=20):
    write_run(folder, 0, finished=False, algorithm={"name": "sft"})
    for step in range(1, done + 1):
        times = {"time/began": EPOCH + 5 * step, "time/step": 5.0, "time/train": 5.0}
        append(
            folder, "metrics", [{"step": step, "tokens": 900, "loss": 4 / step, "grad_norm": 1.5, "lr": 1e-5} | times]
        )
    for step in range(0, done + 1, 5):
        append(folder, "eval", [{"step": step, "tasks": 8, "tokens": 70, "loss": 6 / (step + 1)}])
    return folder


STEPS, GROUPS, GROUP_SIZE = 230, 64, 8
WORST_STEP, RARE_TASK = 57, 40


def write_large_run(folder, usual=300, long=6000):
    """A run of 230 steps of 512 episodes. Three groups of each step are `long` characters, and the others `usual`.

    The rewards are 0 or 1, but for -1 and 2 in two of the long groups, and -5 once. In the third, one episode has
    "The Rare words" half-way through a tool's result.
    """
    write_run(folder, 0, finished=False, steps=STEPS, rollout={"samples": GROUP_SIZE})

    @functools.cache
    def ending(step, characters, words):
        filler = "Let me <check> the sum again, é.\n" * (characters // 100)
        turns = [("assistant", filler), ("tool", filler + words + filler), ("assistant", "It is 4.")]
        transcript = [{"role": role, "content": text} for role, text in turns]
        return json.dumps({"stopped": True, "transcript": transcript, "versions": [step - 1] * (characters // 4)})[1:]

    with (folder / "rollouts.jsonl").open("w") as file:
        for step in range(1, STEPS + 1):
            outliers = {(50, 3): -5.0 if step == WORST_STEP else -1.0, (60, 5): 2.0}
            for task, index in itertools.product(range(GROUPS), range(GROUP_SIZE)):
                words = "The Rare words" if (task, index) == (RARE_TASK, 2) else ""
                file.write(
                    f'{{"step": {step}, "task_id": {task}, "prompt": "question {step}.{task}", "completion": "4", '
                    f'"reward": {outliers.get((task, index), index % 2)}, "advantage": {index % 2 - 0.5}, '
                    f"{ending(step, long if task in (RARE_TASK, 50, 60) else usual, words)}\n"
                )
            ending.cache_clear()
    for step in range(1, STEPS + 1):
        saving = {} if step % 50 else {"time/checkpoint": 3.0, "time/train": 2.0}
        append(
            folder,
            "metrics",
            [metrics_row(step, lr=1e-6, mfu=0.3, **saving) | {"reward/mean": step / 500 + step % 2 / 4}],
        )
    write_evaluations(folder, range(0, STEPS + 1, 10), best=120)
    return folder
