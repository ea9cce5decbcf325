"""Works out how many steps a run takes, from `steps` and `epochs`."""

import math

from pitstop.algorithms.registry import algorithm_of
from pitstop.config.schema import Config


def with_steps(asked: Config, tasks: int) -> Config:
    """Returns the config whose `steps` is the run's length: what `epochs` needs, or fewer if `steps` was given."""
    if not asked.epochs:
        return asked
    steps = max(1, math.ceil(round(asked.epochs * tasks / asked.rollout.prompts, 6)))  # 1.1 * 100 is above 110
    if "steps" in asked.model_fields_set:
        steps = min(steps, asked.steps)
    return asked.model_copy(update={"steps": steps})


def epochs_line(config: Config, tasks: int) -> str:
    """Says, for the printed plan, what has set the length of a run that has `epochs`."""
    if not config.epochs:
        return ""
    passes = config.steps * config.rollout.prompts / tasks
    line = f"{config.epochs:g}, which {config.steps:,} steps cover"
    if round(passes, 6) < config.epochs:
        line = f"only {passes:.3g} of {config.epochs:g}, because steps = {config.steps} ends the run first"
    if algorithm_of(config).resamples:
        line += "; the prompts that replace tied groups come on top"
    return line


def how_to_go_on(config: Config) -> str:
    """Says what makes a run longer."""
    return "raise epochs=..., and steps=... if it is set," if config.epochs else "raise steps=..."


def batch_line(config: Config) -> str:
    """Says, for the printed plan, what one step learns from."""
    rollout = config.rollout
    if not config.generates:
        return f"{rollout.prompts} rows"
    return f"{rollout.prompts} prompts x {rollout.samples} samples x up to {rollout.max_tokens} tokens"
