"""What makes two commands the same run: the settings that decide what is learned, and the tasks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import xxhash

from pitstop.config import Config
from pitstop.tasks.dataset import Task

_KEPT = {
    **dict.fromkeys(["model", "seed", "dtype", "rollout"], True),
    "data": {"system"},
    "reward": {"functions", "weights"},
    "environment": {"function", "tools", "max_turns", "max_tokens", "max_tool_tokens"},
    "teacher": {"model"},
    "trainer": {"backend", "lr", "schedule", "warmup_steps", "betas", "weight_decay", "max_grad_norm"}
    | {"lora_rank", "lora_alpha", "lora_targets"},
}


def identity(config: Config, tasks: Sequence[Task], rewards: list[str]) -> dict[str, Any]:
    """Where the run's processes are, and how many, is not part of it. Nor is where its files are."""
    settings = config.model_dump(include=_KEPT)  # type: ignore[arg-type]
    settings["algorithm"] = config.algorithm.model_dump(exclude={"max_logprob_gap"})
    found = {"the digest of data.train": _digest(tasks), "the list of rewards": rewards}
    for name, value in settings.items():
        found |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    return {key: _placeless(value) for key, value in found.items()}


def _placeless(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_placeless, value))
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _digest(tasks: Sequence[Task]) -> str:
    digest = xxhash.xxh3_64()
    for task in tasks:
        digest.update(json.dumps([task.prompt, task.answer], default=str, sort_keys=True).encode())
    return digest.hexdigest()
