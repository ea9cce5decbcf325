"""Checks and measures the prompts of a run, and keeps out those that are too long. None is ever cut."""

import math
import sys
from collections.abc import Iterator, Sequence

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.models.huggingface import ModelInfo
from pitstop.rollout.prompter import Prompter
from pitstop.tasks.task import Task

SAMPLE = 10_000  # of more tasks, so many are rendered, with the longest of each kind and any that could be too long
_BATCH = 256


def fitting_tasks(
    tasks: list[Task], config: Config, prompter: Prompter, model: ModelInfo, context: int | None, key: str = "rollout"
) -> tuple[list[Task], str, int]:
    """Returns the tasks within data.max_prompt_tokens, a line on them all for the user to read, and the most tokens
    that one of those tasks' prompts can have. The section `key` of the config limits their replies."""
    if not tasks:
        return [], "none", 0
    cap = config.data.max_prompt_tokens or math.inf
    fits, reason = _longest_that_fits(config, prompter, context, key)
    sample = range(0, len(tasks), math.ceil(len(tasks) / SAMPLE))
    kinds, sizes = list(map(prompter.renderer.kind, tasks)), [_size(task, prompter) for task in tasks]
    longest = {kinds[place]: place for place in sorted(range(len(tasks)), key=lambda place: (sizes[place], -place))}
    lengths = dict(_measured(tasks, sorted({*sample, *longest.values()}), prompter, model))
    mean = sum(lengths[place] for place in sample) / len(sample)
    bounds = _bounds(kinds, sizes, lengths)
    in_doubt = [place for place, most in bounds.items() if most > min(fits, cap)]
    lengths.update(_measured(tasks, in_doubt, prompter, model))
    shortest = min(lengths.values())
    distinct = len({hash((kind, task.system, str(task.prompt))) for kind, task in zip(kinds, tasks, strict=True)})
    sampled = f", in a sample of {len(sample):,}" if len(sample) < len(tasks) else ""
    line = (
        f"{len(tasks):,}, with {distinct:,} distinct prompts of {shortest:,} to {max(lengths.values()):,} tokens "
        f"(mean {mean:,.0f}{sampled})"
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
    line += f"; {skipped:,} too long, and skipped" if skipped else "; none too long"
    return kept, line, max(length for length in (bounds | lengths).values() if length <= cap)


def _measured(
    tasks: list[Task], places: Sequence[int], prompter: Prompter, model: ModelInfo
) -> Iterator[tuple[int, int]]:
    vocabulary = model.config.vocab_size
    for start in range(0, len(places), _BATCH):
        batch = places[start : start + _BATCH]
        prompts = prompter.renderer.render_all([prompter.renderer.images.unread(tasks[place]) for place in batch])
        for place, tokens in zip(batch, (prompt.tokens for prompt in prompts), strict=True):
            if not tokens.size or tokens.max() >= vocabulary:
                where = tasks[place].where
                raise InputError(f"{where}: the tokenizer's tokens do not fit the model; is it the model's own?")
            yield place, len(tokens)


def _size(task: Task, prompter: Prompter) -> int:
    """Returns the bytes of a task's text, and the tokens of its images."""
    try:
        text = sum(len((message.get("content") or "").encode()) for message in prompter.renderer.messages(task))
        return text + prompter.renderer.images.most_tokens(task)
    except UnicodeEncodeError as error:
        raise InputError(f"{task.where}: cannot tokenise the prompt: {error}") from None


def _bounds(kinds: list[int], sizes: list[int], lengths: dict[int, int]) -> dict[int, int]:
    """Returns the most tokens that each prompt which is not measured can have.

    A token is at least a byte, and the template adds no more than the whole of any prompt of the same kind.
    """
    added: dict[int, int] = {}
    for place, length in lengths.items():
        added[kinds[place]] = min(length, added.get(kinds[place], length))
    return {place: size + added[kinds[place]] for place, size in enumerate(sizes) if place not in lengths}


def _longest_that_fits(config: Config, prompter: Prompter, context: int | None, key: str) -> tuple[int, str]:
    if config.environment.has_agent:  # it may give the model only a part of a task
        return sys.maxsize, ""
    episode, reply = prompter.context_tokens, getattr(config, key).max_tokens
    shares_a_limit = (config.environment.max_tokens or math.inf) <= (context or 0)  # a long prompt leaves less room
    if context and context - reply < episode and not shares_a_limit:
        return context - reply, f"{key}.max_tokens = {reply} in the model's {context} tokens"
    return episode - 1, f"a reply in a context of {episode} (environment.max_tokens, or else the model's)"
