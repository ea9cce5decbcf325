"""Lists the algorithms that `algorithm.name` chooses between, and checks a config against the chosen one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from pitstop.algorithms import advantages, losses
from pitstop.algorithms.supervised import check_supervised
from pitstop.config.schema import Average, Config
from pitstop.errors import InputError
from pitstop.messages import LossSpec, Role

Advantage = Callable[[Sequence[float]], list[float]]

_OFF_POLICY_CAP = 2.0  # the default importance cap of a run whose engines sample from older or quantised weights


@dataclass(frozen=True)
class Algorithm:
    """Describes an algorithm as a set of parts: an advantage, a loss, a way to average it, and their defaults."""

    advantage: Advantage | None  # computed from a group's rewards; if None, each token gets its own from GAE
    loss: str  # its name in `losses.LOSSES`
    average: Average
    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_in_reward: bool = False  # whether the KL penalty is taken from the reward, or added to the loss
    critic: bool = False
    teacher: bool = False
    resamples: int = 0  # the default of `algorithm.resamples`
    overlong_share: float = 0.0  # the last share of `rollout.max_tokens`, in which length is penalised


ALGORITHMS = {
    "grpo": Algorithm(advantages.standardised, "clipped", "sequences"),
    "dr_grpo": Algorithm(advantages.centred, "clipped", "constant"),
    "dapo": Algorithm(advantages.standardised, "clipped", "tokens", clip_high=0.28, resamples=4, overlong_share=0.2),
    "gspo": Algorithm(advantages.standardised, "gspo", "sequences", clip_low=3e-4, clip_high=4e-4),
    "cispo": Algorithm(advantages.standardised, "cispo", "tokens", clip_low=1, clip_high=4),
    "rloo": Algorithm(advantages.leave_one_out, "rloo", "sum", kl_in_reward=True),
    "reinforce++": Algorithm(None, "clipped", "sequences", kl_in_reward=True),
    "ppo": Algorithm(None, "clipped", "tokens", kl_in_reward=True, critic=True),
    "distill": Algorithm(advantages.no_advantage, "distill", "tokens", teacher=True),
    "sft": Algorithm(advantages.ones, "cross_entropy", "tokens"),
}


def algorithm_of(config: Config) -> Algorithm:
    """Returns the named algorithm with the config's settings applied, but not the user's own functions."""
    settings = config.algorithm
    changes = settings.model_dump(include={"average", "clip_low", "clip_high", "resamples"}, exclude_none=True)
    if settings.overlong_tokens is not None:
        changes["overlong_share"] = settings.overlong_tokens / config.rollout.max_tokens
    return replace(ALGORITHMS[settings.name], **changes)


def loss_of(config: Config) -> LossSpec:
    """Returns the loss that the config asks for, which may be the user's own."""
    settings, algorithm = config.algorithm, algorithm_of(config)
    name, off_policy = settings.loss or algorithm.loss, settings.max_staleness or config.engine.quantization
    weighted = off_policy or settings.importance or settings.importance_floor is not None
    return LossSpec(
        name=name,
        clip_low=algorithm.clip_low,
        clip_high=algorithm.clip_high,
        kl=0.0 if algorithm.kl_in_reward else settings.kl,
        importance_cap=settings.importance_cap or (_OFF_POLICY_CAP if weighted else None),
        temperature=config.rollout.temperature,
        dual_clip=settings.dual_clip if name in losses.SURROGATES else None,
        kl_estimator=settings.kl_estimator or "k3",
        importance=settings.importance or "token",
        importance_floor=settings.importance_floor,
    )


def with_loss_of(config: Config, name: str) -> Config:
    """Returns the config with another algorithm's loss, and its clipping and average unless the config sets those."""
    if name not in ALGORITHMS or (ALGORITHMS[name].teacher and not algorithm_of(config).teacher):
        names = [each for each, algorithm in ALGORITHMS.items() if not algorithm.teacher]
        raise InputError(f"there is no loss {name!r} in this run; give one of {', '.join(names)}, or a function")
    return config.model_copy(update={"algorithm": config.algorithm.model_copy(update={"name": name, "loss": None})})


def roles_of(config: Config) -> list[Role]:
    """Returns the roles of the models that the trainer holds."""
    roles: list[Role] = ["policy"]
    if config.algorithm.kl > 0:
        roles.append("reference")
    if algorithm_of(config).critic:
        roles.append("value")
    return roles


def check_algorithm(config: Config, has_own_rewards: bool = False) -> None:
    """Refuses settings that contradict each other, or that the algorithm would ignore."""
    if not config.generates:
        check_supervised(config, has_own_rewards)
        return
    if config.data.max_tokens:
        raise InputError("data.max_tokens is only for sft; see data.max_prompt_tokens and rollout.max_tokens")
    algorithm, settings, rollout = algorithm_of(config), config.algorithm, config.rollout
    name, in_groups = settings.name, algorithm.advantage not in (None, advantages.no_advantage)
    changed = settings.model_dump(exclude_defaults=True)
    ignored = [] if algorithm.critic else ["gae_lambda", "value_lr"]
    ignored += ["gamma"] if algorithm.advantage else ["advantage"]
    if algorithm.teacher:
        ignored.append("kl")
    if settings.loss:
        ignored += ["clip_low", "clip_high", "dual_clip"]
    elif algorithm.loss not in losses.SURROGATES:
        ignored.append("dual_clip")
    if key := next((key for key in ignored if key in changed), None):
        beside = "algorithm.loss" if settings.loss and "clip" in key else name
        raise InputError(f"algorithm.{key} has no effect with {beside}; remove it")
    if settings.kl_estimator and not settings.kl:
        raise InputError("algorithm.kl_estimator has no effect without algorithm.kl; set that too, or remove it")
    if rollout.samples < 2 and (in_groups or algorithm.resamples):
        raise InputError(f"rollout.samples = 1, but {name} compares the samples of a prompt; use 2 or more")
    if settings.mini_batches > rollout.prompts:
        raise InputError(
            f"algorithm.mini_batches = {settings.mini_batches} is more than the {rollout.prompts} rollout.prompts"
        )
    if algorithm.overlong_share > 1:
        raise InputError(f"algorithm.overlong_tokens is more than rollout.max_tokens = {rollout.max_tokens}")
    if not (config.reward.functions or has_own_rewards or config.environment.function or algorithm.teacher):
        raise InputError(f"reward.functions is empty, and {name} learns from rewards")
    if algorithm.teacher and not config.teacher.model:
        raise InputError("distill needs teacher.model")
    if not algorithm.teacher and config.teacher.model_dump(exclude_defaults=True):
        raise InputError(f"{name} has no teacher; remove that section, or set algorithm.name = distill")
    if algorithm.teacher and rollout.temperature != 1:
        raise InputError("engines score a teacher's tokens at temperature 1, so distill needs rollout.temperature = 1")
    if settings.max_staleness and config.cluster.colocate:
        raise InputError(
            "colocated engines wait while the trainer runs, so they cannot generate ahead of it; "
            "remove cluster.colocate, or algorithm.max_staleness"
        )
