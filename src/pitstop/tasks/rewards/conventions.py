"""Builds a reward function's arguments and reads its result, in Pitstop's convention, TRL's and verl's."""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Self

from pitstop.config.schema import Config
from pitstop.tasks.data.table import plain
from pitstop.tasks.episode import Episode
from pitstop.tasks.task import Task, messages_of, with_observation
from pitstop.trajectory import joined
from pitstop.user_code import as_number


@dataclass(frozen=True)
class RewardValue:
    """Holds what one reward function gave one completion."""

    value: float
    details: dict[str, float] = field(default_factory=dict)  # logged, and not learned from


@dataclass(frozen=True)
class Signature:
    """Describes a reward function's parameters, which tell its convention and the arguments that it gets."""

    takes: frozenset[str]  # the names of its parameters
    needs: frozenset[str]  # those without a default
    takes_all: bool  # it has **kwargs
    is_async: bool
    takes_episode: bool = False  # as `episode`, without its tokens; only a built-in reward does

    @classmethod
    def of(cls, function: Callable[..., Any]) -> Self:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        return cls(
            takes=frozenset(parameter.name for parameter in named),
            needs=frozenset(parameter.name for parameter in named if parameter.default is parameter.empty),
            takes_all=any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters),
            is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
        )

    @property
    def is_verl(self) -> bool:
        return bool(self.takes & {"solution_str", "solution_strs"})

    @property
    def is_trl(self) -> bool:
        lists = {"completions", "completion_ids", "prompts", "environments"}
        return bool(self.takes & lists) and not (self.is_verl or "completion" in self.takes)

    @property
    def takes_lists(self) -> bool:
        """Says whether one call scores several episodes, as in TRL and with verl's `batch` manager."""
        return self.is_trl or "solution_strs" in self.takes

    def chosen(self, offered: dict[str, Any]) -> dict[str, Any]:
        """Returns those of the offered arguments that the function takes."""
        return {name: value for name, value in offered.items() if self.takes_all or name in self.takes}


def arguments_for_one(signature: Signature, episode: Episode) -> dict[str, Any]:
    """Returns the arguments on offer to a function that scores one completion."""
    task, columns = episode.task, _columns(episode.task)
    ours = {"completion": episode.completion, "prompt": task.prompt, "answer": task.answer, "stopped": episode.stopped}
    # A column wins over these two: datasets of meetings and of speech have a transcript.
    unless_a_column = {"transcript": episode.messages, "completion_tokens": episode.sampled_count}
    offered = ours | unless_a_column | columns | ours  # ours come first in error messages, and win over columns
    if signature.is_verl:  # verl passes no column, so none may displace a default such as `score=1.0`
        return {name: value for name, value in offered.items() if name in signature.needs} | _as_verl_gives(episode)
    if signature.takes_episode:
        return offered | {"episode": replace(episode, segments=[], teacher=None)}
    if signature.takes_all and "completion" not in signature.takes:  # it may be verl's, and look in its **kwargs
        return _as_verl_gives(episode) | offered
    return offered


def arguments_for_verl_list(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Returns the arguments that verl's `batch` manager passes: a list for each, under its name in the plural."""
    rows = list(map(_as_verl_gives, episodes))
    return {f"{name}s": [row[name] for row in rows] for name in rows[0]}


def _as_verl_gives(episode: Episode) -> dict[str, Any]:
    columns = _columns(episode.task)
    return {
        "data_source": columns.get("data_source"),
        "solution_str": episode.completion,
        "ground_truth": episode.task.answer,
        "extra_info": columns.get("extra_info") or {},
    }


def arguments_for_list(episodes: Sequence[Episode], config: Config, as_messages: bool) -> dict[str, Any]:
    """Returns what TRL's GRPOTrainer passes, without a `TrlLog`. The ids are still arrays, and instances saved."""
    rows, prompts, completions = [], [], []
    for episode in episodes:
        task = with_observation(episode.task, episode.observation)
        is_chat = as_messages or not isinstance(task.prompt, str)
        rows.append({"answer": task.answer} | _columns(task))
        prompts.append(messages_of(task, config.data.system) if is_chat else task.prompt)
        completions.append(episode.messages if is_chat else episode.completion)
    names = dict.fromkeys(name for row in rows for name in row if name not in ("prompt", "completion"))
    version = episodes[-1].segments[-1].spans[-1].version
    return {
        **{name: [row.get(name) for row in rows] for name in names},
        **({"environments": [episode.instance for episode in episodes]} if episodes[0].instance else {}),
        "prompts": prompts,
        "completions": completions,
        "completion_ids": [joined([part.sampled_tokens for part in episode.segments]) for episode in episodes],
        "trainer_state": SimpleNamespace(global_step=version, max_steps=config.steps),
    }


def _columns(task: Task) -> dict[str, Any]:
    """Returns a task's columns, each also under its plain name (`max_words` for `Max Words`) unless two share it."""
    uses = Counter(map(plain, task.columns))
    return task.columns | {plain(name): value for name, value in task.columns.items() if uses[plain(name)] == 1}


class TrlLog:
    """Collects what a TRL function logs about a group, through `log_extra` and `log_metric`."""

    def __init__(self, size: int) -> None:
        self.rows: list[dict[str, Any]] = [{} for _ in range(size)]
        self.arguments = {"log_extra": self._log_extra, "log_metric": self._log_metric}

    def _log_extra(self, column: str, values: Sequence[Any]) -> None:
        for row, value in zip(self.rows, values, strict=False):
            row[column] = value

    def _log_metric(self, name: str, value: float) -> None:
        self._log_extra(name, [value] * len(self.rows))


def reward_value_of(result: Any, logged: Mapping[str, Any]) -> RewardValue:
    """Reads a result that is a number, or verl's dict. Raises ValueError that says what is wrong with it."""
    if isinstance(result, Mapping):
        if "score" not in result:
            raise ValueError('has no "score"')
        result, logged = result["score"], {key: value for key, value in result.items() if key != "score"}
    value = as_number(result)
    if not math.isfinite(value):
        raise ValueError("is not a finite number")
    details = {key: as_number(each) for key, each in logged.items()}
    return RewardValue(value, {key: number for key, number in details.items() if math.isfinite(number)})


def reward_values_of(results: Any, log: TrlLog) -> list[RewardValue | None]:
    """Reads a list of results, in which None means that the reward does not apply. Raises ValueError likewise."""
    results = results.tolist() if hasattr(results, "tolist") else results
    if not isinstance(results, list | tuple) or len(results) != len(log.rows):
        raise ValueError(f"is not a list of {len(log.rows)}, one for each completion")
    try:
        return [r if r is None else reward_value_of(r, row) for r, row in zip(results, log.rows, strict=True)]
    except ValueError as error:
        raise ValueError(f"holds a value that {error}") from None
