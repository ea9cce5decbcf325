"""The algorithms that `algorithm.name` chooses between, each as a set of parts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from pitstop.algorithms import advantages, losses
from pitstop.config.schema import Average, Config
from pitstop.errors import InputError
from pitstop.protocols import Role

Advantage = Callable[[Sequence[float]], list[float]]
Loss = Callable[[losses.Tokens, float, float], Tensor]


@dataclass(frozen=True)
class Algorithm:
    advantage: Advantage | None  # of a group's rewards; without one, each token gets its own from GAE
    loss: Loss
    average: Average
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_in_reward: bool = False  # and otherwise in the loss
    critic: bool = False
    teacher: bool = False
    resamples: int = 0
    overlong_share: float = 0.0  # of `rollout.max_tokens`


ALGORITHMS = {
    "grpo": Algorithm(advantages.standardised, losses.clipped, "sequences"),
    "dr_grpo": Algorithm(advantages.centred, losses.clipped, "constant"),
    "dapo": Algorithm(
        advantages.standardised, losses.clipped, "tokens", clip_high=0.28, resamples=4, overlong_share=0.2
    ),
    "gspo": Algorithm(advantages.standardised, losses.gspo, "sequences", clip_low=3e-4, clip_high=4e-4),
    "cispo": Algorithm(advantages.standardised, losses.cispo, "tokens", clip_low=1, clip_high=4),
    "rloo": Algorithm(advantages.leave_one_out, losses.rloo, "sum", kl_in_reward=True),
    "reinforce++": Algorithm(None, losses.clipped, "sequences", kl_in_reward=True),
    "ppo": Algorithm(None, losses.clipped, "tokens", kl_in_reward=True, critic=True),
    "distill": Algorithm(advantages.no_advantage, losses.distill, "tokens", teacher=True),
}


def algorithm_of(config: Config) -> Algorithm:
    """With the config's settings, but not yet the user's own functions."""
    settings = config.algorithm
    changes = settings.model_dump(include={"average", "clip_low", "clip_high", "resamples"}, exclude_none=True)
    if settings.overlong_tokens is not None:
        changes["overlong_share"] = settings.overlong_tokens / config.rollout.max_tokens
    return replace(ALGORITHMS[settings.name], **changes)


def roles_of(config: Config) -> list[Role]:
    """The models that the trainer holds."""
    needed: dict[Role, bool] = {
        "policy": True,
        "reference": config.algorithm.kl > 0,
        "value": algorithm_of(config).critic,
    }
    return [role for role in needed if needed[role]]


def check_algorithm(config: Config, has_own_rewards: bool = False) -> None:
    """Refuses settings that contradict each other, or that the algorithm would ignore."""
    algorithm, settings, rollout = algorithm_of(config), config.algorithm, config.rollout
    name, in_groups = settings.name, algorithm.advantage not in (None, advantages.no_advantage)
    changed = settings.model_dump(exclude_defaults=True)
    ignored = [] if algorithm.critic else ["gae_lambda", "value_lr"]
    ignored += ["gamma"] if algorithm.advantage else ["advantage"]
    ignored += ["kl"] * algorithm.teacher + ["clip_low", "clip_high"] * bool(settings.loss)
    if key := next((key for key in ignored if key in changed), None):
        beside = "algorithm.loss" if key.startswith("clip") else name
        raise InputError(f"algorithm.{key} has no effect with {beside}; remove it")
    for wrong, message in [
        (
            rollout.samples < 2 and (in_groups or algorithm.resamples),
            f"rollout.samples = 1, but {name} compares the samples of a prompt; use 2 or more",
        ),
        (
            settings.mini_batches > rollout.prompts,
            f"algorithm.mini_batches = {settings.mini_batches} is more than the {rollout.prompts} rollout.prompts",
        ),
        (
            algorithm.overlong_share > 1,
            f"algorithm.overlong_tokens is more than rollout.max_tokens = {rollout.max_tokens}",
        ),
        (
            not (config.reward.functions or has_own_rewards or config.environment.function or algorithm.teacher),
            f"reward.functions is empty, and {name} learns from rewards",
        ),
        (algorithm.teacher and not config.teacher.model, "distill needs teacher.model"),
        (
            not algorithm.teacher and config.teacher.model_dump(exclude_defaults=True),
            f"{name} has no teacher; remove that section, or set algorithm.name = distill",
        ),
        (
            algorithm.teacher and rollout.temperature != 1,
            "engines score a teacher's tokens at temperature 1, so distill needs rollout.temperature = 1",
        ),
        (
            settings.max_staleness and config.cluster.colocate,
            "colocated engines wait while the trainer runs, so they cannot generate ahead of it; "
            "remove cluster.colocate, or algorithm.max_staleness",
        ),
    ]:
        if wrong:
            raise InputError(message)
