"""Everything that can be checked and decided before a process starts."""

import asyncio
import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from pitstop.backends import find_backend
from pitstop.config import Config
from pitstop.errors import InputError, RewardError
from pitstop.models import ModelInfo, inspect_model
from pitstop.protocols import Engine, Launcher, TrainerBackend
from pitstop.refit import RefitError, transports
from pitstop.refit.hosts import is_loopback
from pitstop.refit.publisher import check_options
from pitstop.report.folder import check_writable, holds_a_run
from pitstop.rpc import TOKEN_VARIABLE
from pitstop.run.interpreters import check_interpreter
from pitstop.run.placement import Placement, host_for, place
from pitstop.tasks.chat import Chat
from pitstop.tasks.dataset import Task, read_tasks
from pitstop.tasks.rewards import Reward, load_rewards


@dataclass(frozen=True)
class Plan:
    config: Config  # with its device, dtype and transport resolved
    trainer: type[TrainerBackend]
    engine: type[Engine]
    launcher: type[Launcher]
    placement: Placement
    host: str
    model: ModelInfo
    chat: Chat
    tasks: list[Task]
    held_out: list[Task]
    rewards: list[Reward]
    summary: dict[str, str]  # for the user to read


def make_plan(asked: Config, run: Callable[[Coroutine], Any] = asyncio.run) -> Plan:
    """The quick checks come first. `run` should use the training's event loop: a reward may bind a client to it."""
    check_writable(Path(asked.out))
    trainer = find_backend("trainer", asked.trainer.backend)
    engine = find_backend("engine", asked.engine.backend)
    launcher = find_backend("launcher", asked.cluster.launcher)
    tasks = read_tasks(Path(asked.data.train), asked.data)
    held_out = read_tasks(Path(asked.data.eval), asked.data) if asked.data.eval else []
    rewards = load_rewards(asked.reward.functions)
    for some in filter(None, (tasks, held_out)):
        run(_try_rewards(rewards, some))

    host = host_for(asked.engine.urls)
    config = _resolved(asked, one_host=is_loopback(host))
    placement = place(config, torch.cuda.device_count())
    transport = transports.find(config.refit.transport)
    # NCCL_HOSTID makes NCCL take processes for separate hosts, and so lets them share a GPU.
    if transport.needs_own_gpus and placement.overlaps and "NCCL_HOSTID" not in os.environ:
        raise InputError(
            f"transport {config.refit.transport} cannot join two processes on one GPU, and here an engine shares one "
            "with the trainer; use cuda_ipc"
        )
    check_interpreter(config.trainer.python, "trainer.python", trainer.requires | transport.requires)
    if config.engine.urls:
        _check_attachment(config)
    else:
        check_interpreter(config.engine.python, "engine.python", engine.requires | transport.requires)

    model = inspect_model(config.model)
    trainer.check(config.trainer, model.config)
    engine.check(config.engine, model.config)
    chat = Chat(model, config.data.system)
    rollout = config.rollout
    summary = {
        "model": f"{config.model} ({model.config.model_type}), {config.dtype} on {config.device}",
        "tasks": _checked_prompts(tasks, chat, model, rollout.max_tokens),
        "held out": _checked_prompts(held_out, chat, model, rollout.max_tokens) if held_out else "none",
        "rewards": " + ".join(reward.name for reward in rewards),
        "steps": f"{config.steps} of {config.algorithm.name}, each {rollout.prompts} prompts x {rollout.samples} "
        f"samples x up to {rollout.max_tokens} tokens",
        "trainer": f"{config.trainer.backend}, {_processes(placement.ranks, 'rank')}, "
        + "".join(f"{key} {ways}, " for key in ("tp", "pp", "ep") if (ways := getattr(config.trainer, key)) > 1)
        + f"lr {config.trainer.lr:g}"
        + ", offloaded between steps" * config.trainer.offload,
        "engine": f"{config.engine.backend}, "
        + (", ".join(config.engine.urls) or f"{_processes(placement.replicas, 'replica')}, tp {config.engine.tp}")
        + ", memory released during training" * config.cluster.colocate,
        "refit": config.refit.transport + (" (chosen by auto)" if asked.refit.transport == "auto" else ""),
        "out": config.out + " (it already holds a run)" * holds_a_run(Path(config.out)),
    }
    return Plan(config, trainer, engine, launcher, placement, host, model, chat, tasks, held_out, rewards, summary)


def _resolved(config: Config, one_host: bool) -> Config:
    device = config.device if config.device != "auto" else "cuda" if torch.cuda.device_count() else "cpu"
    dtype = config.dtype if config.dtype != "auto" else "bfloat16" if device == "cuda" else "float32"
    try:
        check_options(config.refit.mode, config.refit.bucket_mb, config.refit.delta, config.refit.keep)
        transport = transports.choose(
            config.refit.transport, on_gpu=device == "cuda", one_host=one_host, mode=config.refit.mode
        )
    except RefitError as error:
        raise InputError(str(error)) from None
    refit = config.refit.model_copy(update={"transport": transport})
    return config.model_copy(update={"device": device, "dtype": dtype, "refit": refit})


def _check_attachment(config: Config) -> None:
    if config.cluster.colocate:
        raise InputError("cluster.colocate is for engines that Pitstop starts; remove it, or engine.urls")
    if not os.environ.get(TOKEN_VARIABLE):
        raise InputError(f"engine.urls needs the servers' admin key in the environment variable {TOKEN_VARIABLE}")
    urls = {url.rstrip("/") for url in config.engine.urls}
    if len(urls) < len(config.engine.urls):
        raise InputError("engine.urls names a server twice")
    if config.engine.replicas not in (1, len(urls)):
        raise InputError(f"engine.replicas is {config.engine.replicas}, but engine.urls names {len(urls)}")


async def _try_rewards(rewards: list[Reward], tasks: list[Task]) -> None:
    task = tasks[0]
    for reward in rewards:
        reward.check(tasks)
        try:
            await reward(task, "42" if task.answer is None else str(task.answer), stopped=True)
        except RewardError as error:
            raise RewardError(f"{error}\n  (a trial call before training)") from None


def _checked_prompts(tasks: list[Task], chat: Chat, model: ModelInfo, max_tokens: int) -> str:
    distinct, lengths = set(), []
    for task in tasks:
        prompt = chat.encode(task)
        if not prompt or max(prompt) >= model.config.vocab_size:
            raise InputError(f"{task.where}: the tokenizer's tokens do not fit the model; is it the model's own?")
        distinct.add(hash(tuple(prompt)))
        lengths.append(len(prompt))
    if model.context and (long := [t for t, n in zip(tasks, lengths, strict=True) if n + max_tokens > model.context]):
        raise InputError(
            f"{len(long)} prompts leave no room for rollout.max_tokens = {max_tokens} in the model's {model.context} "
            f"tokens; the first is {long[0].where}, and the longest has {max(lengths)} tokens"
        )
    return f"{len(tasks):,}, with {len(distinct):,} distinct prompts of {min(lengths)} to {max(lengths)} tokens"


def _processes(gpus: list[list[int]], noun: str) -> str:
    used = sorted({gpu for process in gpus for gpu in process})
    return f"{len(gpus)} {noun}{'s' * (len(gpus) != 1)}" + (f" on GPU {', '.join(map(str, used))}" if used else "")
