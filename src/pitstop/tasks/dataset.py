"""Reads tasks from a JSON Lines file."""

import itertools
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pitstop.config import DataConfig
from pitstop.errors import InputError

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages")
ANSWER_COLUMNS = ("answer", "label", "ground_truth", "solution")
MAX_LINE_CHARS = 1 << 24

Message = dict[str, Any]


@dataclass(frozen=True)
class Task:
    id: int  # its place among the file's tasks, from 0
    where: str  # file and line, for error messages
    prompt: str | list[Message]  # as the file has it
    answer: Any
    columns: dict[str, Any]


def read_tasks(path: Path, config: DataConfig) -> list[Task]:
    rows = list(_rows(path))
    if not rows:
        raise InputError(f"{path} has no tasks")
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    prompt_column = _column(path, names, config.prompt_column, PROMPT_COLUMNS, "data.prompt_column")
    answer_column = _column(path, names, config.answer_column, ANSWER_COLUMNS, "data.answer_column")
    if prompt_column is None:
        raise InputError(f"{path} has no prompt column; set data.prompt_column to one of {', '.join(names[:20])}")

    tasks = []
    for index, (where, row) in enumerate(rows):
        prompt: Any = row.get(prompt_column)
        if not ((isinstance(prompt, str) and prompt.strip()) or _is_chat(prompt)):
            found = f"is {prompt!r:.60}" if prompt_column in row else "is missing"
            raise InputError(f"{where}: {prompt_column!r} {found}; it must be text, or messages with role and content")
        if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
            raise InputError(f"{where}: the messages end with the assistant's reply; move that to an answer column")
        answer = row.get(answer_column) if answer_column else None
        if isinstance(answer, str) and ("\b" in answer or "\f" in answer):
            raise InputError(
                f"{where}: the answer {answer!r:.60} has a control character; in JSON, write \\frac as \\\\frac"
            )
        tasks.append(Task(index, where, prompt, answer, dict.fromkeys(names) | row))
    return tasks


def in_training_order(tasks: Sequence[Task], seed: int) -> Iterator[Task]:
    """Every task once in each epoch, shuffled anew, without end."""
    for epoch in itertools.count():
        yield from random.Random(f"{seed} {epoch}").sample(tasks, len(tasks))


def _rows(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARS + 1), ""), 1):
                if line.strip():
                    where = f"{path}, line {number}"
                    yield where, _row(where, line)
    except OSError as error:
        raise InputError(f"cannot read the tasks in {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as JSON Lines in UTF-8") from None


def _row(where: str, line: str) -> dict[str, Any]:
    if len(line) > MAX_LINE_CHARS:
        raise InputError(f"{where} is longer than the limit of {MAX_LINE_CHARS:,} characters")
    try:
        row = json.loads(line)
    except RecursionError:
        raise InputError(f"{where} is nested too deeply") from None
    except ValueError as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"{where} is not JSON ({reason}); the file needs one JSON object on each line") from None
    if not isinstance(row, dict):
        raise InputError(f"{where} is not a JSON object; the file needs one on each line")
    return row


def _column(path: Path, names: list[str], chosen: str | None, usual: Sequence[str], key: str) -> str | None:
    if chosen in names:
        return chosen
    found = [name for name in names if name.strip().lower() in ([chosen.lower()] if chosen else usual)]
    if chosen and not found:
        raise InputError(f"{path} has no column {chosen!r} ({key}); it has {', '.join(names[:20])}")
    if len(found) > 1:
        raise InputError(f"{path} has the columns {', '.join(map(repr, found))}; set {key} to the one to use")
    return found[0] if found else None


def _is_chat(prompt: Any) -> bool:
    if not (isinstance(prompt, list) and prompt):
        return False
    return all(isinstance(turn, dict) and isinstance(turn.get("role"), str) and _says(turn) for turn in prompt)


def _says(turn: Message) -> bool:
    return isinstance(turn.get("content"), str | list) or bool(turn.get("tool_calls"))
