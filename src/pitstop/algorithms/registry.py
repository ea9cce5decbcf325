"""Lists the algorithms that `algorithm.name` chooses between, and checks a config against the chosen one."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeGuard

from pitstop.algorithms import advantages, losses
from pitstop.algorithms.supervised import check_supervised
from pitstop.config.schema import Average, Config
from pitstop.errors import InputError
from pitstop.messages import LossSpec, Role

Advantage = Callable[[Sequence[float]], list[float]]

_OFF_POLICY_CAP = 2.0  # the default importance cap of a run whose engines sample from older or quantised weights
_DUAL_CLIPPED = (*losses.SURROGATES, *losses.DIVERGENCES)


@dataclass(frozen=True)
class Algorithm:
    """Describes an algorithm as a set of parts: an advantage, a loss, a way to average it, and their defaults."""

    advantage: Advantage | None  # computed from a group's rewards; if None, each token gets its own from GAE
    loss: str  # its name in `losses.LOSSES`
    average: Average
    clip_low: float | None = None  # if None, that of the loss in `CLIPS`
    clip_high: float | None = None
    kl_in_reward: bool = False  # whether the KL penalty is taken from the reward, or added to the loss
    whitens: bool = False  # whether advantages are normalised over all tokens of the batch
    critic: bool = False
    teacher: bool = False
    resamples: int = 0  # the default of `algorithm.resamples`
    overlong_share: float = 0.0  # the last share of `rollout.max_tokens`, in which length is penalised


ALGORITHMS = {
    "grpo": Algorithm(advantages.standardised, "clipped", "sequences"),
    "dr_grpo": Algorithm(advantages.centred, "clipped", "constant"),
    "dapo": Algorithm(advantages.standardised, "clipped", "tokens", clip_high=0.28, resamples=4, overlong_share=0.2),
    "gspo": Algorithm(advantages.standardised, "gspo", "sequences"),
    "cispo": Algorithm(advantages.standardised, "cispo", "tokens"),
    "rloo": Algorithm(advantages.leave_one_out, "rloo", "sum", kl_in_reward=True),
    "reinforce++": Algorithm(None, "clipped", "sequences", kl_in_reward=True, whitens=True),
    "ppo": Algorithm(None, "clipped", "tokens", kl_in_reward=True, whitens=True, critic=True),
    "distill": Algorithm(advantages.no_advantage, "distill", "tokens", teacher=True),
    "sft": Algorithm(advantages.ones, "cross_entropy", "tokens"),
}

# What `algorithm.advantage` and `algorithm.loss` may name. Each loss has its own `clip_low` and `clip_high`.
STANDARDISED = (advantages.standardised, advantages.leave_one_out_standardised)
ADVANTAGES = {each.__name__: each for each in (advantages.centred, advantages.leave_one_out, *STANDARDISED)}
CLIPS = {
    "clipped": (0.2, 0.2),
    "gspo": (3e-4, 4e-4),
    "rloo": (0.2, 0.2),
    "cispo": (1.0, 4.0),
    "dppo_tv": (0.15, 0.15),
    "dppo_kl": (0.05, 0.05),
    "sapo": (1 / 1.05, 1.0),
}


def is_own(name: str | None) -> TypeGuard[str]:
    """Says whether an advantage or a loss is the user's own function, and not a built-in one."""
    return name is not None and ":" in name


def algorithm_of(config: Config) -> Algorithm:
    """Returns the named algorithm with the config's settings applied, but not the user's own functions."""
    settings = config.algorithm
    changes = settings.model_dump(include={"average", "clip_low", "clip_high", "resamples"}, exclude_none=True)
    if settings.overlong_tokens is not None:
        changes["overlong_share"] = settings.overlong_tokens / config.rollout.max_tokens
    if settings.kl_in:
        changes["kl_in_reward"] = settings.kl_in == "reward"
    if settings.advantage in ADVANTAGES:
        changes["advantage"] = ADVANTAGES[settings.advantage]
    if settings.loss in CLIPS:
        changes["loss"] = settings.loss
    return replace(ALGORITHMS[settings.name], **changes)


def loss_of(config: Config) -> LossSpec:
    """Returns the loss that the config asks for, which may be the user's own."""
    settings, algorithm = config.algorithm, algorithm_of(config)
    name, off_policy = settings.loss or algorithm.loss, settings.max_staleness or config.engine.quantization
    weighted = off_policy or settings.importance or settings.importance_floor is not None
    cap = settings.importance_cap or (_OFF_POLICY_CAP if weighted else None)
    low, high = CLIPS.get(algorithm.loss, CLIPS["clipped"])
    return LossSpec(
        name=name,
        clip_low=low if algorithm.clip_low is None else algorithm.clip_low,
        clip_high=high if algorithm.clip_high is None else algorithm.clip_high,
        kl=0.0 if algorithm.kl_in_reward else settings.kl,
        importance_cap=None if settings.importance == "off" else cap,
        temperature=config.rollout.temperature,
        dual_clip=settings.dual_clip if name in _DUAL_CLIPPED else None,
        kl_estimator=settings.kl_estimator or "k3",
        importance=settings.importance or "token",
        importance_floor=settings.importance_floor,
        kl_clamp=settings.kl_clamp,
        kl_correction=settings.kl_correction,
        value_clip=settings.value_clip,
        entropy=settings.entropy,
    )


def with_loss_of(config: Config, name: str) -> Config:
    """Returns the config with another algorithm's loss, and its clipping and average unless the config sets those."""
    if name not in ALGORITHMS or (ALGORITHMS[name].teacher and not algorithm_of(config).teacher):
        names = [each for each, algorithm in ALGORITHMS.items() if not algorithm.teacher]
        raise InputError(f"there is no loss {name!r} in this run; give one of {', '.join(names)}, or a function")
    return config.model_copy(update={"algorithm": config.algorithm.model_copy(update={"name": name, "loss": None})})


def has_kl_in_reward(config: Config) -> bool:
    """Says whether advantages depend on the policy's logprobs, which the trainer then computes before any update."""
    return config.algorithm.kl > 0 and algorithm_of(config).kl_in_reward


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
    _check_parts(config)
    if not config.generates:
        check_supervised(config, has_own_rewards)
        return
    if config.data.max_tokens:
        raise InputError("data.max_tokens is only for sft; see data.max_prompt_tokens and rollout.max_tokens")
    algorithm, settings, rollout = algorithm_of(config), config.algorithm, config.rollout
    name, in_groups = settings.name, algorithm.advantage not in (None, advantages.no_advantage)
    changed = settings.model_dump(exclude_defaults=True)
    for keys, why in _ignored(config):
        if key := next((key for key in keys if key in changed), None):
            raise InputError(f"algorithm.{key} has no effect {why}")
    if algorithm.loss == "sapo" and 0 in (settings.clip_low, settings.clip_high):
        raise InputError("sapo's temperatures are 1 / algorithm.clip_low and 1 / clip_high, so neither can be 0")
    if settings.reward_range and settings.reward_range[0] >= settings.reward_range[1]:
        raise InputError(f"algorithm.reward_range = {settings.reward_range} must have its lower end first")
    if rollout.samples < 2 and (in_groups or algorithm.resamples):
        raise InputError(f"rollout.samples = 1, but {name} compares the samples of a prompt; use 2 or more")
    if settings.mini_batches > rollout.prompts:
        raise InputError(
            f"algorithm.mini_batches = {settings.mini_batches} is more than the {rollout.prompts} rollout.prompts"
        )
    if algorithm.overlong_share > 1:
        raise InputError(f"algorithm.overlong_tokens is more than rollout.max_tokens = {rollout.max_tokens}")
    if not (config.reward.functions or has_own_rewards or config.environment.own_code or algorithm.teacher):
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


def _check_parts(config: Config) -> None:
    """Refuses an advantage, a loss or a schedule that does not exist, or does not fit the rest."""
    settings, trainer = config.algorithm, config.trainer
    for key, name, choices in (("advantage", settings.advantage, ADVANTAGES), ("loss", settings.loss, CLIPS)):
        if name and not is_own(name) and name not in choices:
            raise InputError(f"algorithm.{key} = {name!r} is none of {', '.join(choices)}, nor file.py:function")
    if settings.loss in CLIPS and ALGORITHMS[settings.name].loss not in CLIPS:
        raise InputError(f"algorithm.loss = {settings.loss} learns from rewards, and {settings.name} does not")
    if trainer.warmup_from is not None and not trainer.warmup_steps:
        raise InputError("trainer.warmup_from has no effect without trainer.warmup_steps; set that too, or remove it")
    if trainer.min_lr_ratio and trainer.schedule == "constant":
        raise InputError("trainer.min_lr_ratio has no effect with a constant trainer.schedule; remove it")


def _ignored(config: Config) -> Iterator[tuple[list[str], str]]:
    """Yields the keys of `[algorithm]` that this run would ignore, with the reason."""
    algorithm, settings = algorithm_of(config), config.algorithm
    with_name = f"with {settings.name}; remove it"
    if algorithm.critic:
        yield ["advantage"], with_name
    else:
        yield ["gae_lambda", "value_lr", "value_clip", "value_warmup_steps"], with_name
    if algorithm.advantage or settings.advantage:
        yield ["gamma"], "with algorithm.advantage; remove it" if settings.advantage else with_name
    if algorithm.advantage not in STANDARDISED or is_own(settings.advantage):
        yield ["advantage_eps"], "with an advantage that is not standardised; remove it"
    if is_own(settings.loss):
        yield ["clip_low", "clip_high", "dual_clip"], "with algorithm.loss; remove it"
    elif algorithm.loss not in _DUAL_CLIPPED:
        yield ["dual_clip"], f"with {algorithm.loss}; remove it"
    if algorithm.teacher:
        yield ["kl"], with_name
    if not settings.kl:
        clamp = [] if loss_of(config).name == "distill" else ["kl_clamp"]
        yield ["kl_estimator", "kl_in", "kl_correction", *clamp], "without algorithm.kl; set that too, or remove it"
    if algorithm.kl_in_reward:
        yield ["kl_correction"], "on a KL in the reward; remove it, or set algorithm.kl_in = loss"
    if settings.importance == "off":
        yield ["importance_cap", "importance_floor"], "with algorithm.importance = off; remove it"
    if not algorithm.overlong_share:
        yield ["overlong_penalty"], "without algorithm.overlong_tokens; set that too, or remove it"
