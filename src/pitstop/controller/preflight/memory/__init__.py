"""Plans a run's GPU memory, and from that chooses the settings that the user has left open.

`workload` says what a step needs and `micro_batch` what the trainer could make of it. `division` shares out one GPU,
and `arrangement` tries that with and without colocation, offload and a snapshot. docs/memory.md has the rules.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from pitstop.backends import find_backend
from pitstop.config.schema import Config
from pitstop.controller.preflight.memory.arrangement import MemoryPlan, Setting, best_plan, changed
from pitstop.controller.preflight.memory.division import tenants_of
from pitstop.controller.preflight.memory.lines import refusal
from pitstop.controller.preflight.memory.reward_models import RewardMemory
from pitstop.controller.preflight.memory.workload import Workload
from pitstop.engines.common.memory import GIB
from pitstop.errors import InputError
from pitstop.launch.gpus import MeasuresGpus, Memory, gpu_memory
from pitstop.launch.placement import Placement
from pitstop.messages import LoraSpec
from pitstop.models.dequantise import without_quantization
from pitstop.models.same_model import config_of
from pitstop.models.size import ModelSize
from pitstop.protocols import Node
from pitstop.tasks.rewards.model import RewardModelInfo
from pitstop.trainers.footprint import KnowsItsMemory

__all__ = ["MemoryPlan", "Workload", "measured_memory", "plan_memory"]

ASSUMED_GIB = 79  # of a GPU that cannot be measured, as CUDA counts an H100's


def measured_memory(launcher: Any, placement: Placement) -> list[Memory]:
    """Returns the memory of the run's GPUs, or nothing if it cannot be measured."""
    if not placement.claims:
        return gpu_memory([index for _, index in tenants_of(placement)])
    return launcher.gpu_memory(placement.claims) if isinstance(launcher, MeasuresGpus) else []


def plan_memory(
    config: Config,
    nodes: Sequence[Node],
    measured: Sequence[Memory],
    backends: Mapping[str, Any],
    work: Workload,
    adapter: LoraSpec | None = None,
    reward_models: Sequence[RewardModelInfo] = (),
) -> MemoryPlan:
    """Returns the plan, or raises InputError with what would fit. `backends` has a class for each section in use.

    `adapter` is the run's LoRA adapter, if its engines can serve that.
    """
    names = {"engine": config.model, "teacher": config.teacher.model}
    served = [section for section in names if names[section] and config.generates]
    engines = {section: backends[section] for section in served if not getattr(config, section).urls}
    configs = {section: config_of(str(names[section])) for section in {"engine", *engines}}
    if config.trainer.ranks:
        configs["engine"] = without_quantization(configs["engine"])
    sizes = {section: ModelSize.of(each, work.image) for section, each in configs.items()}
    trainer: Any = backends["trainer"]
    if not isinstance(trainer, KnowsItsMemory):
        trainer = find_backend("trainer", "fsdp")
    allowed = int((config.cluster.gpu_memory_gib or ASSUMED_GIB) * GIB)
    free, total = map(min, zip(*measured or [(allowed, allowed)], strict=True))
    free = min(allowed, total) if config.cluster.gpu_memory_gib else free
    why_padded = trainer.why_padded(config, sizes["engine"]) if config.trainer.ranks else ""
    if config.dtype == "float32" and not config.trainer.share_prefix and config.trainer.cp == 1:
        why_padded = why_padded or "float32 has no fused attention"
    plan = best_plan(
        config,
        Setting(
            nodes,
            free,
            total,
            bool(measured or config.cluster.gpu_memory_gib),
            trainer,
            engines,
            sizes,
            why_padded,
            work,
            adapter,
            RewardMemory.of(reward_models, work.longest),
        ),
    )
    if plan.missing:
        raise InputError(refusal(config, plan))
    if budget := plan.budget:
        return replace(plan, config=changed(plan.config, trainer={"micro_batch_tokens": budget.tokens}))
    return plan
