"""Checks and measures the rows of supervised fine-tuning, and keeps out those that cannot be learned. None is cut.

Rendering a large data set would hold up the start, so only a sample of it is rendered, with the longest rows and one of
each shape. The pool checks every row again when its turn comes.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.rollout.demonstrations import Demonstrations, length_of
from pitstop.tasks.task import Message, Task, messages_of

SAMPLE_ROWS, SAMPLE_BYTES = 1_000, 1 << 20
LONGEST_ROWS, LONGEST_BYTES = 16, 16 << 20  # at least so many of the longest, and more while they could be too long
_SHAPES = 256
OPENS, CLOSES = "⟦", "⟧"  # around learned text


@dataclass(frozen=True)
class Fitting:
    """Holds the rows that a run takes, and what is known of their lengths."""

    tasks: list[Task]
    line: str = "none"  # for the user to read
    longest: int = 0  # in tokens


def fitting_rows(tasks: list[Task], config: Config, demonstrations: Demonstrations) -> Fitting:
    """Leaves out the rows that have nothing to learn, and those that are found to be over a limit of the config."""
    if not tasks:
        return Fitting([])
    empty, rows = [task for task in tasks if not task.answer], [task for task in tasks if task.answer]
    if not rows:
        raise InputError(f"no row from {tasks[0].where} on has a reply of the assistant's to learn")
    images = demonstrations.renderer.images
    sizes = [_size(row) + images.most_tokens(row) for row in rows]
    sample = range(0, len(rows), math.ceil(max(len(rows) / SAMPLE_ROWS, sum(sizes) / SAMPLE_BYTES)))
    shapes = list({_shape(task): place for place, task in enumerate(rows)}.values())[:_SHAPES]
    least_limit = min(filter(None, (demonstrations.limit, config.data.max_prompt_tokens)), default=math.inf)
    measured = {*sample, *shapes, *_longest(sizes, least_limit)}

    lengths, too_long, learned = {}, {}, 0
    for place in sorted(measured):
        episode = demonstrations.episode(images.unread(rows[place]))
        lengths[place] = length_of(episode)
        learned += episode.sampled_count if place in sample else 0
        if why := demonstrations.why_too_long(episode):
            too_long[place] = f"{rows[place].where}, with {why}"
    line = (
        f"{len(tasks):,} rows of {min(lengths.values()):,} to {max(lengths.values()):,} tokens (mean "
        f"{sum(lengths[place] for place in sample) / len(sample):,.0f}, and {learned / len(sample):,.0f} to learn"
        f"{f', in a sample of {len(sample):,}' if len(sample) < len(rows) else ''})"
    )
    limit = demonstrations.limit or math.inf
    if not config.data.max_tokens and (over := [place for place in too_long if lengths[place] > limit]):
        raise InputError(
            f"rows are too long for the model, such as {too_long[over[0]]}\n  tasks: {line}\n"
            f"  Rows are never cut; set data.max_tokens = {limit} to skip them."
        )
    if len(too_long) == len(rows):
        raise InputError(f"every row is too long, and would be skipped; the first is {too_long[0]}\n  tasks: {line}")

    if empty:
        line += f"; {len(empty):,} skipped for having no reply to learn, the first being {empty[0].where}"
    if too_long:
        line += f"; {len(too_long):,} skipped as too long, the first being {too_long[min(too_long)]}"
    longest = max((length for place, length in lengths.items() if place not in too_long), default=0)
    if any(size > least_limit for place, size in enumerate(sizes) if place not in measured):
        line += "; any further row that is too long is skipped when its turn comes"
        longest = (demonstrations.limit or longest) if too_long else longest
    return Fitting([task for place, task in enumerate(rows) if place not in too_long], line, longest)


def marked_text(task: Task, demonstrations: Demonstrations) -> str:
    """Returns a row as the model reads it, with brackets around the text that is learned."""
    segments = demonstrations.episode(task).segments
    pieces = map(demonstrations.renderer.marked, segments)
    texts = ["".join(OPENS + text + CLOSES if learned else text for text, learned in each) for each in pieces]
    text = "\n[the template rewrites earlier turns here, so a new segment starts]\n".join(texts)
    return f"the text in {OPENS}{CLOSES} is learned:\n{text}"


def _longest(sizes: Sequence[int], limit: float) -> Iterator[int]:
    """Yields the places of the largest rows. A token is at least a byte, so a row of few bytes is not in doubt."""
    spent = 0
    for count, place in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True)):
        if count >= LONGEST_ROWS and (sizes[place] <= limit or spent > LONGEST_BYTES):
            return
        spent += sizes[place]
        yield place


def _turns(task: Task) -> list[Message]:
    return [*messages_of(task, None), *task.answer]


def _size(task: Task) -> int:
    """Returns about how many bytes a row has."""
    size = len(str(task.tools))
    for turn in _turns(task):
        for value in turn.values():
            text = value if isinstance(value, str) else str(value)
            size += len(text) if text.isascii() else len(text.encode(errors="replace"))
    return size


def _shape(task: Task) -> Hashable:
    """Tells rows apart by the kinds of message that they have, which is what a template may refuse."""
    kinds = frozenset((turn["role"], *turn) for turn in _turns(task))
    return kinds, len(task.answer) > 1, bool(task.tools), str(task.template_args)
