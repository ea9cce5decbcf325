"""A plan in a few lines, for the user to read."""

import itertools
from pathlib import Path

from pitstop.config import Config, EngineConfig
from pitstop.models import ModelInfo
from pitstop.refit.hosts import is_loopback
from pitstop.report.folder import holds_a_run
from pitstop.run.placement import Placement, Seat


def summary(
    asked: Config, config: Config, model: ModelInfo, placement: Placement, rewards: list[str], tasks: str, held_out: str
) -> dict[str, str]:
    rollout, trainer, environment, stale = (
        config.rollout,
        config.trainer,
        config.environment,
        config.algorithm.max_staleness,
    )
    own = [spec.rpartition(":")[2] for spec in (environment.function, *environment.tools) if spec]
    lines = {
        "model": f"{config.model} ({model.config.model_type}), {config.dtype} on {config.device}",
        "tasks": tasks,
        "held out": held_out,
        "episodes": f"{', '.join(own)}; up to {environment.max_turns} turns" * bool(own),
        "rewards": " + ".join(rewards),
        "steps": f"{config.steps} of {config.algorithm.name}, each {rollout.prompts} prompts x {rollout.samples} "
        f"samples x up to {rollout.max_tokens} tokens" + f", staleness up to {stale}" * bool(stale),
        "trainer": f"{trainer.backend}, {_processes([[seat] for seat in placement.ranks], 'rank')}, "
        + "".join(f"{key} {ways}, " for key in ("tp", "pp", "ep") if (ways := getattr(trainer, key)) > 1)
        + f"lr {trainer.lr:g}"
        + f", LoRA of rank {trainer.lora_rank}" * bool(trainer.lora_rank)
        + ", offloaded between steps" * trainer.offload,
        "engine": _servers(config.engine, placement.replicas)
        + ", memory released during training" * config.cluster.colocate,
        "teacher": f"{config.teacher.model} on {_servers(config.teacher, placement.teachers)}"
        * bool(config.teacher.model),
        "refit": config.refit.transport + " (chosen by auto)" * (asked.refit.transport == "auto"),
        "out": config.out + " (it already holds a run)" * holds_a_run(Path(config.out)),
    }
    return {label: text for label, text in lines.items() if text}


def _servers(settings: EngineConfig, replicas: list[list[Seat]]) -> str:
    started = f"{_processes(replicas, 'replica')}, tp {settings.tp}"
    return f"{settings.backend}, {', '.join(settings.urls) or started}"


def _processes(groups: list[list[Seat]], noun: str) -> str:
    nodes: dict[str, set[int]] = {}
    for seat in itertools.chain(*groups):
        nodes.setdefault(seat.node.address, set()).update(seat.gpus)
    places = [
        " of ".join([f"GPU {', '.join(map(str, sorted(gpus)))}"] * bool(gpus) + [node] * (not is_loopback(node)))
        for node, gpus in nodes.items()
    ]
    return f"{len(groups)} {noun}{'s' * (len(groups) != 1)}" + f" on {' and '.join(places)}" * any(places)
