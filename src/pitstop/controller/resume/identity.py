"""Says what makes two commands the same run, and which settings of learning may change within one."""

import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import xxhash

from pitstop.config.schema import Config, EnvironmentConfig, public_words
from pitstop.controller.preflight.plan import Plan
from pitstop.models.digest import ModelDigest, model_digest
from pitstop.tasks.data.table import plain
from pitstop.tasks.rewards.conventions import Signature

# The checkpoint's tensors, the order of tasks or the meaning of a reward would not survive a change of these.
_KEPT = {
    "seed": True,
    "dtype": True,
    "tokenizer": True,
    "data": {"shuffle", "system", "images"},
    "reward": {"functions"},
    "environment": {"function", "agent", "verifiers", "tools"},
    "algorithm": {"name", "advantage", "loss"},
    "trainer": {"backend", "freeze_router", "freeze_tower", "lora_rank", "lora_alpha", "lora_targets", "lora_experts"},
}
# A checkpoint holds none of these, so a resumed run takes them from its config alone.
_ADJUSTABLE = {
    "data": {"max_image_pixels"},
    "rollout": True,
    "eval": True,
    "reward": {"weights"},
    "reward_model": {"label", "truncate"},
    "judge": {"model", "rubric"},
    "environment": {"max_turns", "max_tokens", "max_tool_tokens"},
    "algorithm": True,
    "trainer": {
        "lr",
        "schedule",
        "warmup_steps",
        "warmup_from",
        "min_lr_ratio",
        "betas",
        "weight_decay",
        "max_grad_norm",
        "routing_replay",
    },
}
_IF_NOT_STORED = {"data.images": False}  # a run that was stored before this key had no images
REWARDS = "the list of rewards"


class Identity(msgspec.Struct, frozen=True):
    """Holds what a resumed run must keep. Where its files and processes are is not part of it."""

    settings: dict[str, Any]
    models: dict[str, ModelDigest]  # by the key that names it
    tasks: dict[str, str]  # a digest of each part of a task, over all tasks
    columns: dict[str, str]  # likewise of each column, whether or not anything reads it


def identity(plan: Plan) -> Identity:
    config, tasks = plan.config, plan.tasks
    models = {"model": model_digest(config.model)}
    if config.teacher.model:
        models["teacher.model"] = model_digest(config.teacher.model, download=not config.teacher.urls)
    return Identity(
        settings=_flattened(config, _KEPT)
        | _programs(config.environment)
        | {REWARDS: [reward.name for reward in plan.rewards]},
        models=models,
        tasks={
            "prompts": _digest(task.prompt for task in tasks),
            "answers": _digest(task.answer for task in tasks),
            "system turns": _digest(task.system for task in tasks),
            "tools": _digest(task.tools for task in tasks),
            "template arguments": _digest(task.template_args for task in tasks),
        },
        columns={name: _digest(task.columns.get(name) for task in tasks) for name in tasks[0].columns},
    )


def adjustable_settings(config: Config) -> dict[str, Any]:
    kept = _flattened(config, _KEPT)
    return {key: value for key, value in _flattened(config, _ADJUSTABLE).items() if key not in kept}


def differences(was: Identity, now: Identity, is_read: Callable[[str], bool]) -> Iterator[str]:
    """Describes each reason why `now` is another run. `is_read` says whether a column matters."""
    for key, value in (_IF_NOT_STORED | was.settings).items():
        if now.settings.get(key) != value:
            yield f"{key} was {value!r:.60}"
    for key, model in was.models.items():
        if key in now.models and (parts := model.differences(now.models[key])):
            yield f"{key} was {model}, and {now.models[key]} differs from that in its {', '.join(parts)}"
    if parts := [part for part, digest in was.tasks.items() if now.tasks.get(part) != digest]:
        yield f"the tasks of data.train have other {' and '.join(parts)}"
    elif was.columns:
        for name in filter(is_read, sorted({name for name, _ in was.columns.items() ^ now.columns.items()})):
            yield f"the column {name!r} of data.train, which a reward or the environment can read, has changed"


def reads(signature: Signature, column: str) -> bool:
    """Tells whether a reward function is given the column. One with `**kwargs` is given them all."""
    if signature.is_verl:
        return bool({column, plain(column)} & {"data_source", "extra_info", *signature.needs})
    return signature.takes_all or bool({column, plain(column)} & signature.takes)


def without_folder(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(without_folder, value))
    return Path(value).name if isinstance(value, str) and value.startswith("/") else value


def _programs(environment: EnvironmentConfig) -> dict[str, Any]:
    """Names the agent's program and the MCP servers without their options or URLs, which may hold keys that rotate."""
    servers = [without_folder(public_words(entry.split())) for entry in environment.mcp_entries]
    return {"environment.command": without_folder(public_words(environment.argv)), "environment.mcp": servers}


def _flattened(config: Config, include: dict[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in config.model_dump(include=include).items():
        found |= {f"{name}.{key}": inner for key, inner in value.items()} if isinstance(value, dict) else {name: value}
    return {key: without_folder(value) for key, value in found.items()}


def _digest(values: Iterable[Any]) -> str:
    digest = xxhash.xxh3_64()
    for value in values:
        digest.update(json.dumps(_ordered(value), default=str).encode() + b"\n")
    return digest.hexdigest()


def _ordered(value: Any) -> Any:
    """Gives a value the same form in every process. A generated task may hold sets, and keys that are not text."""
    if isinstance(value, dict):
        return {str(key): _ordered(value[key]) for key in sorted(value, key=str)}
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return list(map(_ordered, value)) if isinstance(value, list | tuple) else value
