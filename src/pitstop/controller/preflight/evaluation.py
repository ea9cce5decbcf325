"""Checks the settings of evaluation against a run's tasks and rewards, and describes them."""

import difflib
from collections.abc import Sequence

from pitstop.config.schema import Config, EvalConfig
from pitstop.controller.evaluation.best import is_loss
from pitstop.controller.evaluation.evaluator import ks_up_to
from pitstop.controller.evaluation.sets import sets_of
from pitstop.errors import InputError
from pitstop.tasks.episode import ENVIRONMENT
from pitstop.tasks.task import Task

_SETS_SHOWN = 8


def eval_settings(config: Config, rewards: Sequence[str]) -> EvalConfig:
    """Returns `[eval]` with `max_tokens` and `pass_reward` filled in."""
    names, asked = _reward_names(config, rewards), config.eval.pass_reward
    if asked and not _is_among(asked, names):
        raise InputError(f"eval.pass_reward = {asked!r} is not a reward; choose from {', '.join(names) or 'none'}")
    filled = {
        "max_tokens": config.eval.max_tokens or config.rollout.max_tokens,
        "pass_reward": asked or next(iter(names), None),
    }
    return config.eval.model_copy(update=filled)


def check_evaluation(config: Config, tasks: Sequence[Task], rewards: Sequence[str]) -> None:
    """Refuses settings that could have no effect. `tasks` are the validation tasks that are not too long."""
    settings, named = config.eval, config.data.eval
    if named is None and (settings.every or settings.keep_best):  # an empty data.eval turns evaluation off
        key = "every" if settings.every else "keep_best"
        raise InputError(f"eval.{key} is set, but there are no validation tasks; add data.eval=FILE")
    sets = sets_of(tasks)
    if isinstance(named, dict) and (empty := [name for name in named if name not in sets]):
        raise InputError(f"every task of data.eval.{empty[0]} is too long, and is skipped")
    if not (tasks and (metric := settings.keep_best)):
        return
    names = _metrics(config, _reward_names(config, rewards))
    known = [scope + name for scope in ("", *(f"sets/{name}/" for name in sets)) for name in names]
    if metric not in known and not _is_among(metric, [name for name in known if "rewards/" in name]):
        [nearest] = difflib.get_close_matches(metric, known, n=1, cutoff=0)
        scopes = f", each also as sets/NAME/... for {_some(list(sets))}" if sets else ""
        raise InputError(
            f"eval.keep_best = {metric!r} is no metric that can rank this run's models; did you mean {nearest}?\n"
            f"  Choose from {', '.join(names)}{scopes}"
        )


def evaluation_lines(config: Config, settings: EvalConfig, tasks: Sequence[Task]) -> dict[str, str]:
    """Returns the printed plan's lines on evaluation, by their labels."""
    if not tasks:
        return {}
    when = {0: "", 1: "every step, and "}.get(settings.every, f"every {settings.every} steps, and ")
    how = sampling_line(settings) if config.generates else "the loss"
    lines = {"sets": sets_line(tasks), "validate": f"{when}before and after training: {how}"}
    if config.algorithm.max_staleness and settings.every:
        lines["validate"] += "; the trainer waits for it"
    if metric := settings.keep_best:
        lines["best"] = f"the model with the {'lowest' if is_loss(metric) else 'highest'} {metric} is kept in best/"
    return lines


def sets_line(tasks: Sequence[Task]) -> str:
    return _some([f"{name} ({len(places):,})" for name, places in sets_of(tasks).items()])


def sampling_line(settings: EvalConfig) -> str:
    """Says how an evaluation samples."""
    count = "1 sample" if settings.samples == 1 else f"{settings.samples} samples"
    line = f"{count} of each task x up to {settings.max_tokens} tokens"
    cuts = {"top_p": settings.top_p if settings.top_p < 1 else None, "top_k": settings.top_k}
    if settings.temperature:
        parts = [f"{key} {value:g}" for key, value in cuts.items() if value]
        return ", ".join([line, f"at temperature {settings.temperature:g}", *parts])
    idle = [f"eval.{key}" for key, value in {"samples": settings.samples > 1, **cuts}.items() if value]
    return f"{line}, greedy" + (f" (set eval.temperature, or {' and '.join(idle)} will do nothing)" if idle else "")


def _metrics(config: Config, rewards: Sequence[str]) -> list[str]:
    """Lists the metrics of a row by which one model can be better than another."""
    if not config.generates:
        return ["loss"]
    names = ["completion/stopped"]
    if rewards:
        samples = config.eval.samples
        scores = [f"avg@{samples}", *(f"pass@{k}" for k in ks_up_to(samples))]
        names = ["reward/mean", *(f"rewards/{name}" for name in rewards), *scores, *names]
    return names


def _reward_names(config: Config, rewards: Sequence[str]) -> list[str]:
    return [*rewards, ENVIRONMENT] if config.environment.own_code or config.environment.tools else list(rewards)


def _is_among(name: str, rewards: Sequence[str]) -> bool:
    """Says whether that is one of the rewards, or could be a detail that one of them returns."""
    return any(f"{name}/".startswith(f"{reward}/") for reward in rewards)


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _SETS_SHOWN:,} more" if len(names) > _SETS_SHOWN else ""
    return ", ".join(names[:_SETS_SHOWN]) + more
