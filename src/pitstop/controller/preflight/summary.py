"""Describes a plan in a few lines, for the user to read."""

import functools
import itertools
import json
import math
from pathlib import Path

from pitstop.algorithms.registry import has_kl_in_reward, loss_of
from pitstop.backends import find_backend
from pitstop.config.schema import Config, EngineConfig, RolloutConfig, TrainerConfig
from pitstop.controller.preflight.length import batch_line
from pitstop.controller.preflight.lora import LoraChoice
from pitstop.controller.preflight.memory import MemoryPlan
from pitstop.controller.preflight.memory.lines import memory_lines, passes_line
from pitstop.controller.preflight.routing import routing_line
from pitstop.controller.preflight.vision import tower_line
from pitstop.launch.placement import Assignment, Placement
from pitstop.models.huggingface import ModelInfo
from pitstop.refit import transports
from pitstop.refit.net.hosts import is_loopback
from pitstop.run_folder import holds_a_run
from pitstop.trainers.lora_targets import adapter_of

_PROMPT_CHARS = 2000
_INDENT = " " * 10  # as wide as a label with its space


def summary(
    asked: Config,
    config: Config,
    model: ModelInfo,
    placement: Placement,
    memory: MemoryPlan | None,
    lora: LoraChoice,
    rewards: list[str],
    workers: str,
    data: dict[str, str],
) -> dict[str, str]:
    """Returns the text for each label. `data` holds the lines on the tasks."""
    rollout, environment = config.rollout, config.environment
    own = [spec.rpartition(":")[2] for spec in (environment.function, environment.agent, *environment.tools) if spec]
    if environment.runs_programs:
        own = [f"{environment.program_name}, {environment.max_programs} at once in each rollout worker"]
    if environment.mcp:
        own.append("the tools of environment.mcp")
    adapter = adapter_of(config.trainer, model.whole_config) if config.trainer.lora_rank else None
    lines = {
        "model": f"{config.model} ({model.whole_config.model_type}), {config.dtype} on {config.device}",
        **data,
        "episodes": f"{', '.join(own)}; up to {environment.max_turns} turns" if own else "",
        "rewards": " + ".join(rewards),
        "steps": f"{config.steps} of {_algorithm(config)}, each {batch_line(config)}",
        "stop": _stops(config),
        "sampling": _truncation(rollout) if config.trainer.ranks else "",
        "routing": routing_line(config, model.config),
        "rollout": workers,
        "trainer": _trainer(config.trainer, placement, bool(adapter and adapter.experts)),
        "tower": tower_line(config),
        "passes": passes_line(memory) if memory else "",
        "engine": _servers(config.engine, placement.replicas),
        "teacher": "",
        "refit": config.refit.transport,
        "lora": lora.described(config),
        "memory": f"\n{_INDENT}".join(memory_lines(memory)) if memory else "",
        "out": config.out,
    }
    if config.algorithm.max_staleness:
        lines["steps"] += f", staleness up to {config.algorithm.max_staleness}"
    if (loss := loss_of(config)).importance_cap:
        masks = loss.importance_floor is not None or loss.importance == "sequence_mask"
        bounds = f"masked outside {loss.importance_floor or 0:g} to" if masks else "up to"
        level = "" if loss.importance == "token" else " by sequence"
        lines["steps"] += f", importance weights{level} {bounds} {loss.importance_cap:g}"
    if has_kl_in_reward(config) or config.algorithm.mask_mismatch:
        cause = "the KL in the reward" if has_kl_in_reward(config) else "algorithm.mask_mismatch"
        lines["steps"] += f", one more forward pass for {cause}"
    if loss.entropy:
        lines["steps"] += f", entropy bonus {loss.entropy:g} (tied groups train too)"
    if config.cluster.colocate:
        lines["engine"] += f", {'cache' if lora.served(config) else 'memory'} released during training"
    if config.teacher.model:
        lines["teacher"] = f"{config.teacher.model} on {_servers(config.teacher, placement.teachers)}"
    for role in ("trainer", "engine", "teacher"):
        settings = getattr(config, role)
        if lines[role] and settings.env:
            names = ", ".join(settings.env)  # their values may be secrets
            running = role != "trainer" and settings.urls
            lines[role] += f"; cannot set {names} in a server that already runs" if running else f"; sets {names}"
    if asked.refit.transport == "auto":
        lines["refit"] += " (chosen by auto)"
    if config.refit.mode == "streamed":
        lines["refit"] += ", streamed"
    elif config.refit.stage_on_host and transports.reads_into_host(transports.find(config.refit.transport)):
        lines["refit"] += ", staged in host memory"
    if config.algorithm.max_staleness:  # otherwise no request is running
        lines["refit"] += f"; running requests {config.refit.in_flight} their KV cache (refit.in_flight)"
    if not config.generates:
        del lines["engine"], lines["refit"]
    if holds_a_run(Path(config.out)):
        lines["out"] += " (it already holds a run)"
    return {label: text for label, text in lines.items() if text}


def labelled(label: str, text: str) -> str:
    """Returns a line of the printed plan."""
    return f"{label} ".ljust(len(_INDENT)) + text


def shown(prompt: str) -> str:
    """Returns a prompt for a terminal: indented, with control characters spelled out, and a long one's middle cut."""
    if len(prompt) > _PROMPT_CHARS:
        half = _PROMPT_CHARS // 2
        prompt = f"{prompt[:half]}\n[{len(prompt) - _PROMPT_CHARS:,} characters are not shown here]\n{prompt[-half:]}"
    spelled = "".join(each if each.isprintable() or each in "\n\t" else repr(each)[1:-1] for each in prompt)
    return spelled.replace("\n", f"\n{_INDENT}")


def _algorithm(config: Config) -> str:
    """Names the algorithm, and the parts that replace its own."""
    parts = config.algorithm.model_dump(include={"advantage", "loss"}, exclude_none=True)
    named = ", ".join(f"{part} {Path(name).name}" for part, name in parts.items())
    return f"{config.algorithm.name} ({named})" if named else config.algorithm.name


def _stops(config: Config) -> str:
    """Lists the run's own stop strings and tokens, with their white space spelled out."""
    rollout, spelled = config.rollout, functools.partial(json.dumps, ensure_ascii=False)
    line = ", ".join([*map(spelled, rollout.stop), *(f"token {spelled(token)}" for token in rollout.stop_tokens)])
    if rollout.stop and not getattr(find_backend("engine", config.engine.backend), "stops_at_strings", False):
        line += "; the engine generates past stop strings, and those tokens are dropped"
    return line


def _truncation(settings: RolloutConfig) -> str:
    if not (top_k := settings.most_kept):
        return ""
    top_p = f"top-p {settings.top_p:g} and " if settings.top_p < 1 else ""
    default = "" if settings.top_k else " (rollout.top_k, by default)"
    most = 4 * top_k * settings.prompts * settings.samples * settings.max_tokens
    return (
        f"{top_p}top-k {top_k}{default}; the trainer renormalises over each token's kept set, and a step's sets take "
        f"at most {math.ceil(most / 2**20):,} MiB a turn"
    )


def _trainer(settings: TrainerConfig, placement: Placement, adapts_experts: bool) -> str:
    parts = [settings.backend, _processes([[assignment] for assignment in placement.ranks], "rank")]
    parts += [f"{key} {ways}" for key in ("tp", "pp", "ep", "cp") if (ways := getattr(settings, key)) > 1]
    if settings.backend == "megatron" and settings.tp > 1:
        parts.append("sequence parallel")
    if settings.transformer_engine:
        parts.append("Transformer Engine")
    if settings.dp_replicate > 1:
        parts.append(f"HSDP with {settings.dp_replicate} copies of the model")
    if placement.ranks_per_gpu > 1:
        parts.append(f"oversubscribed ({placement.ranks_per_gpu} ranks on a GPU, with NCCL through slow sockets)")
    parts.append(f"lr {settings.lr:g}")
    if settings.lora_rank:
        experts = ", also on the experts" if adapts_experts else ""
        parts.append(f"LoRA of rank {settings.lora_rank}{experts}")
    if settings.offload:
        parts.append("offloaded between steps")
    return ", ".join(parts)


def _servers(settings: EngineConfig, replicas: list[list[Assignment]]) -> str:
    backend = f"{settings.backend} in FP8" if settings.quantization else settings.backend
    if settings.urls:
        return ", ".join([backend, *settings.urls])
    return f"{backend}, {_processes(replicas, 'replica')}, {settings.layout}"


def _processes(groups: list[list[Assignment]], noun: str) -> str:
    nodes: dict[str, set[int]] = {}
    for assignment in itertools.chain(*groups):
        nodes.setdefault(assignment.node.address, set()).update(assignment.gpus)
    places = []
    for node, gpus in nodes.items():
        parts = [f"GPU {', '.join(map(str, sorted(gpus)))}"] if gpus else []
        if not is_loopback(node):
            parts.append(node)
        places.append(" of ".join(parts))
    count = f"1 {noun}" if len(groups) == 1 else f"{len(groups)} {noun}s"
    return f"{count} on {' and '.join(places)}" if any(places) else count
