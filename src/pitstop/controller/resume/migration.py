"""Brings the marker of a run folder of format 2 up to date.

Format 2 knew a model by its name, and the tasks by one digest of their prompts and answers as the file has them. Tasks
are now read differently: parts of a prompt are joined, and further columns are used. So that digest is worked out again
from the rows, by the rules of that time.
"""

import json
import math
import re
import tomllib
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from pitstop.controller.preflight.plan import Plan
from pitstop.controller.resume.identity import Identity, without_folder
from pitstop.models.digest import model_digest
from pitstop.run_folder import FORMAT, Marker
from pitstop.tasks.data.dataset import read_tasks
from pitstop.tasks.data.json_rows import decoded
from pitstop.tasks.data.table import plain
from pitstop.tasks.task import Task

_DIGEST = "the digest of data.train"
_WITHOUT_A_KEY = {"data.shuffle": True, "tokenizer": None, "trainer.freeze_router": False}  # every such run was so
_PROMPTS = ("prompt", "question", "problem", "messages")
_ANSWERS = ("answer", "label", "ground_truth", "solution", "reward_model.ground_truth")
_WRITTEN_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""", re.IGNORECASE)


def from_format_2(old: Marker, plan: Plan, now: Identity, say: Callable[[str], None]) -> Marker:
    """Returns the marker that the run would have today. What format 2 did not record is taken to be as it is `now`."""
    recorded, config = dict(old.identity), _stored_config(Path(plan.config.out))
    settings = _WITHOUT_A_KEY | {key: recorded.pop(key) for key in now.settings if key in recorded}
    models = {}
    for key, path in (("model", config.get("model")), ("teacher.model", config.get("teacher", {}).get("model"))):
        name = recorded.pop(key, None)
        if key not in now.models:
            continue
        if path and Path(path).is_absolute() and (Path(path) / "config.json").is_file():
            if path != now.models[key].name:
                models[key] = model_digest(path)
        elif name != without_folder(now.models[key].name):
            settings[key] = name  # it cannot be shown to be the same, and no setting of today equals this one

    say("this run's folder has format 2, which does not record what the model's files or the rewards' columns held")
    same_tasks = _has_same_tasks(plan, config.get("data", {}), recorded.pop(_DIGEST, ""), say)
    was = Identity(settings, models, tasks={} if same_tasks else {"prompts or answers": ""}, columns={})
    return Marker(FORMAT, msgspec.to_builtins(was), old.finished, old.published, settings=recorded)


def _has_same_tasks(plan: Plan, data: dict[str, Any], digest: str, say: Callable[[str], None]) -> bool:
    """`data` is that section of the run's own config, and `digest` is what the run recorded."""
    then = [_as_it_was_read(task, data) for task in plan.tasks]
    if _digest(then) != digest:
        if not (cap := plan.config.data.max_prompt_tokens) or cap != data.get("max_prompt_tokens"):
            return False
        tasks = read_tasks(plan.config.data.train, plan.config.data, lambda: plan.reward_parameters)
        pairs = ((task, _as_it_was_read(task, data)) for task in tasks)
        if _digest([old for task, old in pairs if _length_then(plan, task, old[0]) <= cap]) != digest:
            return False
        say("data.max_prompt_tokens now skips other tasks, so the rest of this epoch has another order")
    if count := sum(map(_is_read_differently, plan.tasks, then)):
        say(f"{count:,} tasks are now read differently, as docs/data.md describes; `pitstop data` shows them")
    return True


def _length_then(plan: Plan, task: Task, prompt: Any) -> int:
    prompt = prompt if isinstance(prompt, str) else task.prompt
    bare = replace(task, prompt=prompt, system=None, tools=(), template_args={})
    return len(plan.prompter.renderer.render(bare).tokens)


def _stored_config(run: Path) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):
        return tomllib.loads((run / "config.toml").read_text(encoding="utf-8-sig"))
    return {}


def _digest(pairs: Sequence[list[Any]]) -> str:
    digest = xxhash.xxh3_64()
    for pair in pairs:
        digest.update(json.dumps(pair, default=str, sort_keys=True).encode())
    return digest.hexdigest()


def _is_read_differently(task: Task, then: list[Any]) -> bool:
    return task.prompt != then[0] or bool(task.system or task.tools or task.template_args)


def _as_it_was_read(task: Task, data: dict[str, Any]) -> list[Any]:
    """Returns the task's prompt and its answer."""
    prompt = _cell(task.columns, data.get("prompt_column"), _PROMPTS)
    answer = _cell(task.columns, data.get("answer_column"), _ANSWERS)
    if isinstance(prompt, str) and _WRITTEN_MESSAGES.match(prompt) and prompt.rstrip().endswith("]"):
        with suppress(ValueError):
            prompt = decoded(prompt, task.where)
    if isinstance(prompt, list) and all(isinstance(turn, dict) for turn in prompt):
        turns = [{k.lower(): v for k, v in turn.items() if v is not None or k == "content"} for turn in prompt]
        prompt = [turn | {"role": str(turn.get("role")).lower()} for turn in turns]
    return [prompt, None if isinstance(answer, float) and math.isnan(answer) else answer]


def _cell(row: dict[str, Any], chosen: str | None, usual: Sequence[str]) -> Any:
    """Returns the row's value in the chosen column, or in the one of the usual columns that its file fills."""
    if chosen in row:
        return row[chosen]
    values = (value for wanted in ([plain(chosen)] if chosen else usual) for value in _values(row, wanted))
    return next((value for value in values if value is not None), None)


def _values(row: dict[str, Any], wanted: str) -> list[Any]:
    found = []
    for name, value in row.items():
        if plain(name) == wanted:
            found.append(value)
        elif wanted.startswith(outer := f"{plain(name)}.") and isinstance(value, dict):
            found += _values(value, wanted.removeprefix(outer))
    return found
