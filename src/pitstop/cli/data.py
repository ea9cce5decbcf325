"""`pitstop data` prints tasks as they are understood."""

import asyncio
import functools
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from pitstop.config.load import NO_MODEL, data_config, load_config
from pitstop.tasks.data.dataset import read_tasks
from pitstop.tasks.data.json_rows import SpelledFloat
from pitstop.tasks.image_file import ImageFile
from pitstop.tasks.rewards.reward import load_rewards, parameters_of
from pitstop.tasks.task import Task, messages_of


def print_tasks(source: str, overrides: list[str]) -> None:
    has_config = source.endswith(".toml")
    config = load_config(Path(source), overrides) if has_config else data_config(source, overrides)
    parameters = functools.cache(lambda: asyncio.run(parameters_of(load_rewards(config))))
    if config.environment.verifiers:
        from pitstop.rollout.programs.verifiers import taskset_tasks

        [tasks] = taskset_tasks(config, config.data.train)
    else:
        tasks = read_tasks(config.data.train, config.data, parameters if has_config else tuple, not config.generates)
    described = None
    if not config.generates and config.model != NO_MODEL:
        from pitstop.models.huggingface import inspect_model
        from pitstop.rollout.demonstrations import Demonstrations

        described = Demonstrations(config, inspect_model(config.model, config.tokenizer)).described
    handler = signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # `| head` is no error
    try:
        sys.stdout.buffer.writelines(listing(tasks, config.data.system, described))
        sys.stdout.buffer.flush()
    finally:
        signal.signal(signal.SIGPIPE, handler)


def listing(
    tasks: Iterable[Task], system: str | None, described: Callable[[Task], dict[str, Any]] | None = None
) -> Iterator[bytes]:
    """Yields a line for each task, with any further fields that `described` gives."""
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
        if task.images:
            row["images"] = {file.mark: _facts(file) for file in task.images.values()}
        if described:
            row |= described(task)
        yield msgspec.json.format(encoder.encode(row), indent=0) + b"\n"


def _facts(file: ImageFile) -> dict[str, Any]:
    return {"format": file.format, "width": file.size[0], "height": file.size[1], "bytes": file.length}


def _encodable(value: Any) -> float | str:
    return float(value) if isinstance(value, float) else str(value)
