"""`pitstop data` prints tasks as they are understood."""

import asyncio
import functools
import signal
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from pitstop.config.load import data_config, load_config
from pitstop.tasks.data.dataset import read_tasks
from pitstop.tasks.data.json_rows import SpelledFloat
from pitstop.tasks.rewards.reward import load_rewards, parameters_of
from pitstop.tasks.task import Task, messages_of


def print_tasks(source: str, overrides: list[str]) -> None:
    if source.endswith(".toml"):
        run = load_config(Path(source), overrides)
        config = run.data
        parameters = functools.cache(lambda: asyncio.run(parameters_of(load_rewards(run))))
        tasks = read_tasks(config.train, config, parameters)
    else:
        config = data_config(source, overrides)
        tasks = read_tasks(config.train, config)
    handler = signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is no error
    try:
        sys.stdout.buffer.writelines(listing(tasks, config.system))
        sys.stdout.buffer.flush()
    finally:
        signal.signal(signal.SIGPIPE, handler)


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
