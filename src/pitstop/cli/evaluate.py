"""`pitstop eval` measures a model on validation tasks, with a run's engines and rewards and no trainer."""

import asyncio
import functools
import json
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from pitstop.algorithms.estimates import Estimate
from pitstop.cli.export import trained_model
from pitstop.concurrency import first
from pitstop.config.load import config_from_dict, load_config
from pitstop.config.schema import (
    AlgorithmConfig,
    Config,
    EvalConfig,
    JudgeConfig,
    RefitConfig,
    TeacherConfig,
    TrainerConfig,
)
from pitstop.controller.checkpoint import is_checkpoint
from pitstop.controller.deployment import deploy
from pitstop.controller.evaluation import evaluator
from pitstop.controller.evaluation.evaluator import Evaluation
from pitstop.controller.preflight.evaluation import sampling_line, sets_line
from pitstop.controller.preflight.plan import Plan, make_plan
from pitstop.controller.preflight.summary import labelled
from pitstop.errors import InputError
from pitstop.fleet.monitor import HealthMonitor
from pitstop.fleet.pool import Fleet
from pitstop.rollout.failures import FAILURE_LOG, check_failures
from pitstop.run_folder import is_best, is_run

_SAMPLING = ("samples", "temperature", "top_p", "top_k", "max_tokens")  # `[eval]` and `[rollout]` both have these


def evaluate(target: str, overrides: Sequence[str], step: int | None, save: Path | None, as_json: bool) -> None:
    if save and (save.exists() or not save.parent.is_dir()):
        raise InputError(f"--save {save} " + ("already exists" if save.exists() else "is in no folder"))
    with asyncio.Runner() as runner, closing(make_plan(evaluation_config(target, overrides, step), runner.run)) as plan:
        lines = plan.summary | {"sets": sets_line(plan.tasks), "sampling": sampling_line(plan.eval)}
        for label in filter(lines.get, ("model", "tasks", "sets", "sampling", "rewards", "engine")):
            print(labelled(label, lines[label]), file=sys.stderr, flush=True)
        evaluation = runner.run(_on_new_engines(plan))
    figures = evaluation.figures()
    if figures["tasks"]:  # the results are shown even if too many have failed
        if as_json:
            results = {name: each._asdict() if isinstance(each, Estimate) else each for name, each in figures.items()}
            counts = {"samples": plan.eval.samples, "failed": results.pop("episode/failed")}
            print(json.dumps({"model": plan.config.model} | counts | results))
        else:
            _print_table(figures, plan.eval)
        if save:
            save.write_text("".join(json.dumps(row) + "\n" for row in evaluation.samples()))
    check_failures(evaluation.episodes, plan.config.rollout.max_failed)


async def _on_new_engines(plan: Plan) -> Evaluation:
    """Starts the plan's engines, and evaluates their model on its tasks. Logs are kept after a failure."""
    logs = Path(tempfile.mkdtemp(prefix="pitstop-eval-"))
    say = functools.partial(print, file=sys.stderr)
    async with deploy(plan, logs) as deployment:
        replicas = await deployment.start_replicas("engine")
        fleet = Fleet([managed.replica for managed in replicas], has_weights=True)
        async with (
            HealthMonitor(fleet, plan.config.cluster, say) as monitor,
            plan.rollout_pool(fleet, None, logs, say) as pool,
        ):
            for managed in replicas:
                monitor.add(managed)
            evaluation = await first([evaluator.evaluate(pool, plan.tasks, plan.eval), monitor.failure()])
    if pool.left_out or (logs / FAILURE_LOG).exists():
        say(f"the logs are in {logs}")
    else:
        shutil.rmtree(logs)
    return evaluation


def _print_table(figures: dict[str, Estimate | float], settings: EvalConfig) -> None:
    passing = f"{settings.pass_reward} >= {settings.pass_threshold:g}"
    print(f"{figures['tasks']:,} tasks x {settings.samples} samples; a pass is {passing}")
    if left_out := figures["left_out"]:
        print(f"{left_out:,} more failed on the engine, and are left out of every figure")
    if failed := figures["episode/failed"]:
        print(f"{failed:,} samples failed in a reward or the environment, and are left out of every figure")
    found = {name: each for name, each in figures.items() if isinstance(each, Estimate)}
    if not found:
        print("no reward applies to any sample")
    for name, (value, low, high) in found.items():
        interval = "" if low is None else f"  (95%: {low:.3f} to {high:.3f})"
        print(f"{name:<{max(map(len, found))}} {value:7.3f}{interval}")


def evaluation_config(target: str, overrides: Sequence[str], step: int | None) -> Config:
    """Returns the config of a run that has no trainer, and whose `data.train` is the target's validation tasks."""
    given = {override.partition("=")[0].strip(): override for override in overrides}
    if any(key.startswith("engine.urls") for key in given):
        raise InputError("eval starts its own servers, so that it knows which weights they have; remove engine.urls")
    file, implied = _source_of(target, step)

    def loaded(chosen: Sequence[str]) -> Config:
        if file:
            return load_config(file, [*implied, *chosen])
        return config_from_dict({"data.train": "unused"}, [*implied, *chosen])

    config = loaded(overrides)
    if not config.data.eval:
        raise InputError(f"{target} names no validation tasks; add data.eval=FILE")
    if not (config.reward.functions or config.environment.own_code or config.environment.tools):
        raise InputError(f"{target} names no reward; add reward.functions=NAME")

    has_section = loaded([each for key, each in given.items() if not key.startswith("eval.")]).eval != EvalConfig()
    from_rollout = {
        key: getattr(config.rollout, key)
        for key in _SAMPLING
        if f"eval.{key}" not in given and (f"rollout.{key}" in given or not has_section)
    }
    settings = config.eval.model_copy(update=from_rollout | {"every": 0, "keep_best": None})
    sizes = {"samples": settings.samples, "max_tokens": settings.max_tokens or config.rollout.max_tokens}
    sections = {
        "data": config.data.model_copy(update={"train": config.data.eval, "eval": None}),
        "eval": settings,
        "rollout": config.rollout.model_copy(update=sizes | {"top_p": 1.0, "top_k": None}),  # for the plan
        "algorithm": AlgorithmConfig(),
        "trainer": TrainerConfig().model_copy(update={"ranks": 0}),
        "engine": config.engine.model_copy(update={"urls": []}),
        "teacher": TeacherConfig(),
        "refit": RefitConfig(),
        "cluster": config.cluster.model_copy(update={"colocate": False}),
    }
    if "judge" not in config.reward.functions and "judge.url" not in given:  # other rewards have replaced the judge
        sections["judge"] = JudgeConfig()
    return config.model_copy(update=sections)


def _source_of(target: str, step: int | None) -> tuple[Path | None, list[str]]:
    """Returns the config file that belongs to the target, if it has one, and the override that names its model."""
    path = Path(target)
    if is_run(path) or is_checkpoint(path) or step is not None:
        model, run = trained_model(path, step).resolve(), path.resolve().parents[1] if is_checkpoint(path) else path
    elif is_best(path):
        model, run = path.resolve(), path.resolve().parent
    elif path.suffix == ".toml":
        return path, []
    else:
        return None, [f"model={json.dumps(target, ensure_ascii=False)}"]
    return run / "config.toml" if is_run(run) else None, [f"model={model}"]
