"""Tasks as `pitstop data` prints them."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from pitstop.tasks.dataset import Task, messages_of
from pitstop.tasks.reading.json_rows import SpelledFloat


def listing(tasks: Iterable[Task], system: str | None) -> Iterator[bytes]:
    encoder = msgspec.json.Encoder(enc_hook=_encodable)
    for task in tasks:
        # As text, or whatever reads the listing would spell it anew.
        answer = str(task.answer) if isinstance(task.answer, SpelledFloat) else task.answer
        others = {name: value for name, value in sorted(task.columns.items()) if name not in task.taken_from}
        turns = [{"role": turn["role"]} | dict(sorted(turn.items())) for turn in messages_of(task, system)]
        row = {"id": task.id, "messages": turns, "answer": answer, "columns": others}
        if task.tools:
            row["tools"] = task.tools
        if task.template_args:
            row["template_args"] = task.template_args
        yield msgspec.json.format(encoder.encode(row), indent=0) + b"\n"


def _encodable(value: Any) -> float | str:
    return float(value) if isinstance(value, float) else str(value)
