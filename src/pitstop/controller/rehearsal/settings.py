"""Turns a run's config into its rehearsal's, and says what that changes."""

import math
import random
import re
from pathlib import Path
from typing import Any, TypeVar

from pitstop.algorithms.registry import algorithm_of
from pitstop.config.schema import Config, EngineConfig, EvalConfig, Section, TrainerConfig
from pitstop.controller.evaluation.sets import sets_of
from pitstop.controller.preflight.length import batch_line
from pitstop.tasks.task import Task

S = TypeVar("S", bound=Section)
E = TypeVar("E", bound=EngineConfig)
STEPS = 3
_PROMPTS, _SAMPLES, _REPLY_TOKENS, _TURNS = 4, 8, 32, 4
_LR = 1e-3  # so that one update changes weights in bfloat16 too
_MICRO_BATCH_TOKENS = 512  # so that there are several, full enough to run compiled if the real ones do
_TIMEOUT_S = 600.0


async def tie_breaker(completion: str) -> float:
    """Is one more reward. A random model's replies all score the same, and a tied group never reaches the trainer."""
    return random.SystemRandom().random()


def ways_of(config: Config) -> int:
    """Returns a number that every kind of parallelism of the policy divides."""
    return math.lcm(config.trainer.tp, config.trainer.pp, config.trainer.ep, config.engine.layout.ranks)


def rehearsal_config(real: Config, folder: Path, published: Path | None) -> Config:
    """Returns a config that writes only into those folders, and takes its models from `folder`.

    `real` is the config of the real run's plan, so that what was chosen for the real size is what gets rehearsed.
    """
    samples, tokens = min(real.rollout.samples, _SAMPLES), min(real.rollout.max_tokens, _REPLY_TOKENS)
    mini_batches = min(real.algorithm.mini_batches, 2)
    # Every replica gets a prompt, and every rank a sequence in each update.
    busy = max(real.engine.replicas, real.teacher.replicas, mini_batches * math.ceil(real.trainer.ranks / samples))
    overlong = real.algorithm.overlong_tokens
    reward = real.reward
    if not algorithm_of(real).teacher:
        functions = [*reward.functions, f"{__name__}:{tie_breaker.__name__}"]
        reward = _changed(reward, functions=functions, weights=[*reward.weights, 1.0] if reward.weights else [])
    turns = real.environment.max_turns
    if not real.environment.has_agent:  # an agent may not expect the error that a limit gives it
        turns = min(turns, _TURNS)
    teacher = real.teacher
    if teacher.model:
        teacher = _changed(_own_servers(teacher), model=str(folder / "teacher"))
    config = _changed(
        real,
        model=str(folder / "model"),
        out=str(folder / "run"),
        steps=STEPS,
        epochs=None,
        checkpoint_every=STEPS - 1,  # so that one is written while training goes on
        keep_checkpoints=2,
        trackers=[],
        reward=reward,
        rollout=_changed(
            real.rollout, prompts=min(real.rollout.prompts, max(_PROMPTS, busy)), samples=samples, max_tokens=tokens
        ),
        eval=_shorter_evaluation(real.eval),
        environment=_changed(real.environment, max_turns=turns),
        algorithm=_changed(
            real.algorithm,
            mini_batches=mini_batches,
            epochs=min(real.algorithm.epochs, 2),
            overlong_tokens=overlong and math.ceil(overlong * tokens / real.rollout.max_tokens),
            reward_range=None,  # these two would make the rewards of a random model equal again
            truncated_reward=None,
            mask_truncated=False,  # a random model's replies never end
            value_warmup_steps=0,
        ),
        trainer=_changed(
            real.trainer,
            lr=_LR,
            warmup_steps=0,
            warmup_from=None,
            schedule="constant",
            min_lr_ratio=0.0,
            micro_batch_tokens=min(real.trainer.micro_batch_tokens or _MICRO_BATCH_TOKENS, _MICRO_BATCH_TOKENS),
            timeout_s=_timeout_s(real.trainer),
        ),
        engine=_own_servers(real.engine),
        teacher=teacher,
        refit=_changed(real.refit, folder=published and str(published)),
        cluster=_changed(real.cluster, restarts=0),  # so that the first failure is the one reported
    )
    if real.generates:
        return config
    unused = {name: getattr(real, name) for name in ("reward", "environment", "engine", "refit")}
    return _changed(config, rollout=_changed(real.rollout, prompts=config.rollout.prompts), **unused)


def differences(real: Config, config: Config) -> list[str]:
    """Returns a line for each way in which the rehearsal is not the real run, apart from its models."""
    lines = [f"{STEPS} steps, each {batch_line(config)}"]
    if config.reward.functions != real.reward.functions:
        lines.append(f"a random reward, {tie_breaker.__name__}, is added, so that there is a gradient")
    if real.environment.tools or real.environment.mcp:
        lines.append("the tools are imported and put in the prompts, but a random model does not call them")
    for section in ("engine", "teacher"):
        if getattr(real, section).urls:
            lines.append(f"the servers of {section}.urls are left alone; a replica is started in their place")
    if real.trackers:
        lines.append(f"nothing is sent to {' or '.join(real.trackers)}")
    return lines


def few_of_each_set(tasks: list[Task], count: int) -> list[Task]:
    """Returns the first validation tasks, and as many of each set, so that a row has all the metrics of a real one."""
    places = {place for places in (range(len(tasks)), *sets_of(tasks).values()) for place in places[:count]}
    return [tasks[place] for place in sorted(places)]


def _shorter_evaluation(real: EvalConfig) -> EvalConfig:
    samples = min(real.samples, _SAMPLES)
    return _changed(
        real,
        every=real.every and STEPS - 1,
        samples=samples,
        max_tokens=real.max_tokens and min(real.max_tokens, _REPLY_TOKENS),
        keep_best=real.keep_best and re.sub(r"(?<=@)\d+$", str(samples), real.keep_best),
    )


def _own_servers(settings: E) -> E:
    replicas = 1 if settings.urls else settings.replicas
    return _changed(settings, urls=[], replicas=replicas, timeout_s=_timeout_s(settings))


def _timeout_s(settings: EngineConfig | TrainerConfig) -> float:
    """Shortens the default, which allows for loading a large model, so that a hang is reported sooner."""
    return settings.timeout_s if "timeout_s" in settings.model_fields_set else _TIMEOUT_S


def _changed(section: S, **changes: Any) -> S:
    return section.model_copy(update=changes)
