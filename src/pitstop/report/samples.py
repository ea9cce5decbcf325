"""Chooses as many of a run's samples as fit in a page: the first groups of steps spread over the whole run."""

import itertools
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pitstop.run_folder import Row, RowFile, is_finite

MAX_CHARACTERS = 16_000  # of a completion, a prompt or a transcript
MAX_MESSAGES = 100
_MIN_STEPS, _MAX_STEPS = 50, 2000
_STEP = re.compile(rb'"step": ?(\d{1,18})')  # so that the rows which are left out are never parsed


@dataclass
class Samples:
    """Holds the groups that the page shows, and counts all samples and steps of the run."""

    total: int = 0
    steps: int = 0
    groups: list[Row] = field(default_factory=list)


@dataclass
class _Step:
    """Says where one step's rows are in the file."""

    number: int
    offset: int
    bytes: int = 0
    lines: int = 0


def embedded(value: Any) -> str:
    """Returns JSON in ASCII with no `<`, so that nothing in it can end its element. A dataclass becomes an object."""
    return json.dumps(value, separators=(",", ":"), default=vars).replace("<", "\\u003c")


def read_samples(file: RowFile, group_size: int | None, room: int) -> Samples:
    """Chooses the samples that fit in `room` bytes of the page."""
    samples = Samples()
    steps = _spread(file, samples)
    fitting = max(_MIN_STEPS, room * len(steps) // (sum(step.bytes for step in steps) or 1))
    if fitting < len(steps):
        steps = [steps[index * (len(steps) - 1) // (fitting - 1)] for index in range(fitting)]
    unread = sum(step.bytes for step in steps)
    for step in reversed(steps):
        share, unread = room * step.bytes / unread, unread - step.bytes
        if room > 0:
            groups = _groups(file, step, group_size, share)
            samples.groups[:0] = groups
            room -= len(embedded(groups))
    return samples


def _spread(file: RowFile, counts: Samples) -> list[_Step]:
    """Finds evenly spaced steps in the file, with the first and the last, and counts all of them on the way."""
    steps: list[_Step] = []
    offset, stride = 0, 1
    for line in file.lines():
        if not (found := _STEP.search(line)):
            if line.strip():
                file.damaged += 1
        else:
            if not steps or steps[-1].number != int(found[1]):
                if (counts.steps - 1) % stride:
                    steps.pop()  # it was kept only in case it was the last
                if len(steps) > _MAX_STEPS:
                    steps, stride = steps[::2], stride * 2
                steps.append(_Step(int(found[1]), offset))
                counts.steps += 1
            steps[-1].lines += 1
            steps[-1].bytes += len(line)
            counts.total += 1
        offset += len(line)
    return steps


def _groups(file: RowFile, step: _Step, size: int | None, room: float) -> list[Row]:
    """Returns whole groups, unless even the first does not fit. A small dataset may have a task twice in a row."""
    groups: list[Row] = []
    for row in _rows(file, step):
        sample, task = _sample(row), _text(row.get("task_id"), 200)
        if not groups or groups[-1]["task"] != task or len(groups[-1]["samples"]) == size:
            prompt = _messages(row.get("prompt", ""))
            groups.append({"step": row["step"], "task": task, "prompt": prompt, "samples": []})
            room -= len(embedded(groups[-1]))
        groups[-1]["samples"].append(sample)
        if (room := room - len(embedded(sample))) < 0:
            return groups[:-1] or groups
    return groups


def _rows(file: RowFile, step: _Step) -> Iterator[Row]:
    lines = itertools.islice(filter(_STEP.search, file.lines(step.offset)), step.lines)
    return filter(None, map(file.parsed, lines))


def _sample(row: Row) -> Row:
    versions = list(filter(is_finite, row["versions"])) if isinstance(row.get("versions"), list) else []
    rewards = row["rewards"] if isinstance(row.get("rewards"), dict) else {}
    return {
        **{key: row[key] for key in ("reward", "advantage") if is_finite(row.get(key))},
        "rewards": [(name, value) for name, value in rewards.items() if is_finite(value)],
        "cut": row.get("stopped") is False,
        "tokens": len(versions),
        "versions": sorted({min(versions), max(versions)}) if versions else [],
        "messages": _messages(row.get("transcript") or row.get("completion", "")),
    }


def _messages(given: Any) -> list[tuple[str, str]]:
    """Returns pairs of a role and a text. Plain text has no role."""
    if not (isinstance(given, list) and all(isinstance(message, dict) for message in given)):
        return [("", _text(given, MAX_CHARACTERS))]
    if (extra := len(given) - MAX_MESSAGES) > 0:
        half = MAX_MESSAGES // 2
        given = [*given[:half], {"content": f"[… {extra:,} messages left out …]"}, *given[-half:]]
    pairs = [(_text(message.get("role", ""), 40), _said(message)) for message in given]
    limit = MAX_CHARACTERS if sum(len(text) for _, text in pairs) <= MAX_CHARACTERS else MAX_CHARACTERS // len(pairs)
    return [(role, _text(text, limit)) for role, text in pairs]


def _said(message: Row) -> str:
    parts = [_text(message.get("content") or "")]
    for call in message["tool_calls"] if isinstance(message.get("tool_calls"), list) else []:
        match call:
            case {"function": {"name": name, "arguments": arguments}}:
                parts.append(f"→ {name}({_text(arguments)})")
    return "\n".join(filter(None, parts))


def _text(value: Any, limit: int | None = None) -> str:
    """Too long a text loses its middle, since the answer is at its end."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if limit is None or len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
