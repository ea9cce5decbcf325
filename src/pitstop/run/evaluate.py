"""`pitstop eval`: samples a model on held-out tasks, with a run's engines and rewards, and no trainer."""

import functools
import math
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pitstop.algorithms.estimates import Estimate, mean_of, pass_at
from pitstop.config import AlgorithmConfig, Config, RefitConfig, TeacherConfig, TrainerConfig
from pitstop.config_file import config_from_dict, load_config
from pitstop.errors import InputError
from pitstop.loop.fleet import Fleet
from pitstop.loop.left_out import LeftOut
from pitstop.loop.manifest import is_checkpoint
from pitstop.loop.rollouts import Group
from pitstop.loop.sampler import Sampler
from pitstop.loop.warden import Warden
from pitstop.report.folder import is_run
from pitstop.rpc import first, together
from pitstop.run.export import trained_model
from pitstop.run.plan import Plan
from pitstop.run.workers import hired
from pitstop.tasks.dataset import Task
from pitstop.tasks.rewards import ENVIRONMENT


def evaluation_config(target: str, overrides: Sequence[str], step: int | None) -> Config:
    """Its `data.train` is the held-out tasks."""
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
        raise InputError(f"{target} names no held-out tasks; add data.eval=FILE")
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


async def sample_all(plan: Plan, greedy: bool) -> list[Group]:
    """Returns a group for each task that is not left out. The engines' logs are kept only after a failure."""
    logs = Path(tempfile.mkdtemp(prefix="pitstop-eval-"))
    say = functools.partial(print, file=sys.stderr)
    async with hired(plan, logs) as workers:
        members = await workers.replicas("engine")
        fleet = Fleet([member.replica for member in members], has_weights=True)
        sampler = Sampler(plan.config, fleet, None, plan.environment, plan.rewards, LeftOut(plan.tasks, say))

        async def sample(task: Task) -> Group | None:
            return await (sampler.greedy_all([task]) if greedy else sampler.group(task, task.id))

        async with Warden(fleet, plan.config.cluster, say) as warden:
            for member in members:
                warden.keep(member)
            groups = await first([together(map(sample, plan.tasks)), warden.failure()])
    if sampler.left_out:
        say(f"the engines' logs are in {logs}")
    else:
        shutil.rmtree(logs)
    return [group for group in groups if group]


def estimates(groups: Sequence[Group], judge: str, threshold: float) -> dict[str, Estimate]:
    """A sample passes if the reward named `judge` gives it `threshold` or more. k doubles up to the samples."""
    found = {"reward/mean": mean_of([[rollout.reward for rollout in group] for group in groups])}
    for name in dict.fromkeys(name for group in groups for rollout in group for name in rollout.rewards):
        given = ([rollout.rewards[name] for rollout in group if name in rollout.rewards] for group in groups)
        found[f"rewards/{name}"] = mean_of(list(filter(None, given)))
    passed = [[rollout.rewards.get(judge, -math.inf) >= threshold for rollout in group] for group in groups]
    samples = len(groups[0])
    ks = sorted({*(2**power for power in range(samples.bit_length())), samples})
    return found | {f"pass@{k}": pass_at(k, passed) for k in ks}


def judge_of(plan: Plan, asked: str | None) -> str:
    """By default, the first reward."""
    names = [reward.name for reward in plan.rewards] + [ENVIRONMENT] * bool(plan.config.environment.function)
    if asked and asked.partition("/")[0] not in names:
        raise InputError(f"--judge {asked} is not a reward; choose from {', '.join(names)}")
    return asked or names[0]
