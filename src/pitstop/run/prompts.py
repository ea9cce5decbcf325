"""Measures the prompts of a run, and keeps out those that are too long. None is ever cut."""

import math
from collections.abc import Iterator, Sequence

from pitstop.config import Config
from pitstop.errors import InputError
from pitstop.models import ModelInfo
from pitstop.tasks.dataset import Task
from pitstop.tasks.episodes import Environment

SAMPLE = 10_000  # of more tasks than this, only so many are tokenised, and any others that could be too long
_BATCH = 256


def fitting_tasks(
    tasks: list[Task], config: Config, environment: Environment, model: ModelInfo, context: int | None
) -> tuple[list[Task], str]:
    """The tasks within data.max_prompt_tokens, and a line on them all for the user to read."""
    if not tasks:
        return [], "none"
    cap = config.data.max_prompt_tokens or math.inf
    fits, reason = _longest_that_fits(config, environment, context)
    sample = range(0, len(tasks), math.ceil(len(tasks) / SAMPLE))
    lengths = dict(_measured(tasks, sample, environment, model))
    mean = sum(lengths.values()) / len(lengths)
    lengths.update(_measured(tasks, _in_doubt(tasks, lengths, min(fits, cap)), environment, model))
    shortest, distinct = min(lengths.values()), len({hash(str(task.prompt)) for task in tasks})
    line = (
        f"{len(tasks):,}, with {distinct:,} distinct prompts of {shortest:,} to {max(lengths.values()):,} tokens "
        f"(mean {mean:,.0f}{f', in a sample of {len(sample):,}' * (len(sample) < len(tasks))})"
    )

    if long := [place for place, length in lengths.items() if fits < length <= cap]:
        remedy = f"set data.max_prompt_tokens = {fits} to skip them" if shortest <= fits else "leave them more room"
        raise InputError(
            f"{len(long):,} prompts are too long: they leave no room for {reason}; the first is "
            f"{tasks[min(long)].where}\n  tasks: {line}\n  Prompts are never cut; {remedy}."
        )
    kept = [task for place, task in enumerate(tasks) if lengths.get(place, 0) <= cap]
    if not kept:
        raise InputError(f"data.max_prompt_tokens = {cap} skips every task from {tasks[0].where} on\n  tasks: {line}")
    skipped = len(tasks) - len(kept)
    return kept, line + (f"; {skipped:,} too long, and skipped" if skipped else "; none too long")


def _measured(
    tasks: list[Task], places: Sequence[int], environment: Environment, model: ModelInfo
) -> Iterator[tuple[int, int]]:
    vocabulary = model.config.vocab_size
    for start in range(0, len(places), _BATCH):
        batch = places[start : start + _BATCH]
        for place, prompt in zip(batch, environment.chat.encode_all([tasks[place] for place in batch]), strict=True):
            if not prompt or max(prompt) >= vocabulary:
                where = tasks[place].where
                raise InputError(f"{where}: the tokenizer's tokens do not fit the model; is it the model's own?")
            yield place, len(prompt)


def _in_doubt(tasks: list[Task], lengths: dict[int, int], limit: float) -> list[int]:
    """A token is at least a byte, and the template adds no more than the whole of any prompt with the same roles."""
    added: dict[tuple[str, ...], float] = {}
    for place, length in lengths.items():
        roles = _roles(tasks[place])
        added[roles] = min(length, added.get(roles, math.inf))
    return [
        place
        for place, task in enumerate(tasks)
        if place not in lengths and len(str(task.prompt).encode()) + added.get(_roles(task), math.inf) > limit
    ]


def _roles(task: Task) -> tuple[str, ...]:
    return () if isinstance(task.prompt, str) else tuple(turn["role"] for turn in task.prompt)


def _longest_that_fits(config: Config, environment: Environment, context: int | None) -> tuple[int, str]:
    episode, reply = environment.context_tokens, config.rollout.max_tokens
    if context and context - reply < episode:
        return context - reply, f"rollout.max_tokens = {reply} in the model's {context} tokens"
    return episode - 1, f"a reply in a context of {episode} (environment.max_tokens, or else the model's)"
