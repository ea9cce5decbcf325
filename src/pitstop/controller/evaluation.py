"""Samples a model on validation tasks, with a run's engines and rewards and no trainer, and sums up the results."""

import functools
import math
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from pitstop.algorithms.estimates import Estimate, mean_of, pass_at
from pitstop.concurrency import first, together
from pitstop.controller.deployment import deploy
from pitstop.controller.preflight.plan import Plan
from pitstop.errors import InputError
from pitstop.fleet.monitor import HealthMonitor
from pitstop.fleet.pool import Fleet
from pitstop.rollout.episode import Group
from pitstop.rollout.failures import FAILURE_LOG
from pitstop.tasks.episode import ENVIRONMENT, Episode
from pitstop.tasks.task import Task


async def sample_all(plan: Plan, greedy: bool) -> list[Group]:
    """Returns a group for each task that is not left out, with its failed episodes. Logs are kept after a failure."""
    logs = Path(tempfile.mkdtemp(prefix="pitstop-eval-"))
    say = functools.partial(print, file=sys.stderr)
    async with deploy(plan, logs) as deployment:
        replicas = await deployment.start_replicas("engine")
        fleet = Fleet([managed.replica for managed in replicas], has_weights=True)

        async def sample(task: Task) -> Group | None:
            return await (pool.greedy(task) if greedy else pool.play(task, task.id))

        async with (
            HealthMonitor(fleet, plan.config.cluster, say) as monitor,
            plan.rollout_pool(fleet, None, logs, say) as pool,
        ):
            for managed in replicas:
                monitor.add(managed)
            groups = await first([together(map(sample, plan.tasks)), monitor.failure()])
    if pool.left_out or (logs / FAILURE_LOG).exists():
        say(f"the logs are in {logs}")
    else:
        shutil.rmtree(logs)
    return [group for group in groups if group]


def estimates(groups: Sequence[Group], judge: str, threshold: float) -> dict[str, Estimate]:
    """Returns the mean rewards, and pass@k as k doubles. A sample passes if `judge` gives it `threshold` or more.

    No episode may have failed. A figure leaves out the samples that its reward does not apply to, and pass@k also the
    tasks that then have fewer than k.
    """
    values = {"reward/mean": [[episode.reward for episode in group if not episode.unscored] for group in groups]}
    for name in dict.fromkeys(name for group in groups for episode in group for name in episode.rewards):
        values[f"rewards/{name}"] = [[each.rewards[name] for each in group if name in each.rewards] for group in groups]
    found = {name: mean_of(list(filter(None, by_task))) for name, by_task in values.items() if any(by_task)}
    passed = [
        [episode.rewards.get(judge, -math.inf) >= threshold for episode in group if _judges(judge, episode)]
        for group in groups
    ]
    samples = max(map(len, passed))
    ks = sorted({*(2**power for power in range(samples.bit_length())), samples} - {0})
    return found | {f"pass@{k}": pass_at(k, [each for each in passed if len(each) >= k]) for k in ks}


def _judges(judge: str, episode: Episode) -> bool:
    """Says whether the judge applies. An environment always does: one that gave no reward was cut off, and fails."""
    reward = judge.partition("/")[0]
    return reward == ENVIRONMENT or reward in episode.rewards


def judge_of(plan: Plan, asked: str | None) -> str:
    """Returns the name of the reward that decides a pass, which by default is the first."""
    names = [reward.name for reward in plan.rewards]
    if plan.config.environment.function:
        names.append(ENVIRONMENT)
    if asked and asked.partition("/")[0] not in names:
        raise InputError(f"--judge {asked} is not a reward; choose from {', '.join(names)}")
    return asked or names[0]
