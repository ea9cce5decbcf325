"""`pitstop eval` measures a model on validation tasks."""

import asyncio
import json
import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from pitstop.algorithms.estimates import Estimate
from pitstop.cli.export import trained_model
from pitstop.config.load import config_from_dict, load_config
from pitstop.config.schema import AlgorithmConfig, Config, RefitConfig, TeacherConfig, TrainerConfig
from pitstop.controller.checkpoint import is_checkpoint
from pitstop.controller.evaluation import estimates, judge_of, sample_all
from pitstop.controller.preflight.plan import make_plan
from pitstop.errors import InputError
from pitstop.rollout.episode import without_failed
from pitstop.rollout.failures import check_failures
from pitstop.run_folder import is_run


def evaluate(
    target: str,
    overrides: Sequence[str],
    step: int | None,
    greedy: bool,
    judge: str | None,
    threshold: float,
    save: Path | None,
    as_json: bool,
) -> None:
    if save and (save.exists() or not save.parent.is_dir()):
        raise InputError(f"--save {save} " + ("already exists" if save.exists() else "is in no folder"))
    with asyncio.Runner() as runner, closing(make_plan(evaluation_config(target, overrides, step), runner.run)) as plan:
        judge = judge_of(plan, judge)
        for label in ("model", "tasks", "rewards", "engine"):
            print(f"{label:<9} {plan.summary.get(label, 'none')}", file=sys.stderr, flush=True)
        played = runner.run(sample_all(plan, greedy))
    episodes = [episode for group in played for episode in group]
    if groups := without_failed(played):  # the results are shown even if too many have failed
        counts = {
            "tasks": len(groups),
            "left_out": len(plan.tasks) - len(played),
            "samples": len(played[0]),
            "failed": sum(episode.failed for episode in episodes),
        }
        found = estimates(groups, judge, threshold)
        if as_json:
            print(json.dumps({"model": plan.config.model} | counts | {n: each._asdict() for n, each in found.items()}))
        else:
            _print_table(counts, found, f"{judge} >= {threshold:g}")
        if save:
            rows = (episode.row(not plan.prompter.plain) for group in groups for episode in group)
            save.write_text("".join(json.dumps(row) + "\n" for row in rows))
    check_failures(episodes, plan.config.rollout.max_failed)


def _print_table(counts: dict[str, int], found: dict[str, Estimate], passing: str) -> None:
    print(f"{counts['tasks']:,} tasks x {counts['samples']} samples; a pass is {passing}")
    if counts["left_out"]:
        print(f"{counts['left_out']:,} more failed on the engine, and are left out of every figure")
    if counts["failed"]:
        print(f"{counts['failed']:,} samples failed in a reward or the environment, and are left out of every figure")
    if not found:
        print("no reward applies to any sample")
    for name, (value, low, high) in found.items():
        interval = "" if low is None else f"  (95%: {low:.3f} to {high:.3f})"
        print(f"{name:<{max(map(len, found))}} {value:7.3f}{interval}")


def evaluation_config(target: str, overrides: Sequence[str], step: int | None) -> Config:
    """Returns the config of a run that has no trainer, and whose `data.train` is the target's validation tasks."""
    if any(override.startswith("engine.urls") for override in overrides):
        raise InputError("eval starts its own servers, so that it knows which weights they have; remove engine.urls")
    path = Path(target)
    if is_run(path) or is_checkpoint(path) or step is not None:
        model, run = trained_model(path, step).resolve(), path.resolve().parents[1] if is_checkpoint(path) else path
        if is_run(run):
            config = load_config(run / "config.toml", [f"model={model}", *overrides])
        else:
            config = config_from_dict({"model": model, "data.train": "unused"}, overrides)
    elif path.suffix == ".toml":
        config = load_config(path, overrides)
    else:
        config = config_from_dict({"model": target, "data.train": "unused"}, overrides)
    if not config.data.eval:
        raise InputError(f"{target} names no validation tasks; add data.eval=FILE")
    if not (config.reward.functions or config.environment.function):
        raise InputError(f"{target} names no reward; add reward.functions=NAME")
    sections = {
        "data": config.data.model_copy(update={"train": config.data.eval, "eval": None}),
        "algorithm": AlgorithmConfig(),
        "trainer": TrainerConfig().model_copy(update={"ranks": 0}),
        "engine": config.engine.model_copy(update={"urls": []}),
        "teacher": TeacherConfig(),
        "refit": RefitConfig(),
        "cluster": config.cluster.model_copy(update={"colocate": False}),
    }
    return config.model_copy(update=sections)
