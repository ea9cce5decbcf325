"""Tries each way for the trainer and the engines to use their GPUs, and takes the fastest that fits."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from pitstop.config.schema import Config
from pitstop.controller.preflight.memory.division import Division, Gpu, Tenants, divide, tenants_of
from pitstop.controller.preflight.memory.micro_batch import Passes, rows_of
from pitstop.controller.preflight.memory.reward_models import RewardMemory
from pitstop.controller.preflight.memory.workload import Server, Workload, snapshots_on_the_gpu, stages_on_the_gpu
from pitstop.errors import InputError
from pitstop.launch.placement import Assignment, Placement, place
from pitstop.messages import LoraSpec
from pitstop.models.size import ModelSize
from pitstop.protocols import ChecksColocation, Node
from pitstop.refit import transports
from pitstop.trainers.activations import Budget
from pitstop.trainers.footprint import KnowsItsMemory

_MARGIN = 0.02  # of a GPU, which is left for fragmentation
_LEAST_COMPILED = 2048  # tokens of a micro-batch; below that, compiling takes longer than it saves
# Each of these leaves about so much of a run's speed.
_COLOCATED, _STAGED_ON_HOST, _STREAMED, _OFFLOADED = 0.97, 0.96, 0.93, 0.9
_NO_OVERLAP = 0.6  # an asynchronous run whose refits are streamed, for its engines then wait while the trainer works


@dataclass(frozen=True)
class Setting:
    """Holds what is given: the run's models, backends and lengths, and its GPUs."""

    nodes: Sequence[Node]
    free: int  # bytes of the fullest GPU
    total: int
    known: bool  # or else those two are assumed
    trainer: type[KnowsItsMemory]
    engines: Mapping[str, Any]  # by section, for those that Pitstop starts
    sizes: Mapping[str, ModelSize]  # by section; the engine's model is the trainer's
    why_padded: str
    work: Workload
    adapter: LoraSpec | None = None  # if the engines can serve it
    rewards: RewardMemory = field(default_factory=RewardMemory)


@dataclass(frozen=True)
class MemoryPlan:
    """Holds one way to run, with what each GPU's memory then goes to."""

    config: Config  # with the choices filled in
    placement: Placement
    setting: Setting
    servers: Mapping[str, Server]
    passes: Passes | None  # an evaluation has none
    gpus: Mapping[Gpu, Division]

    @property
    def missing(self) -> int:
        """Returns how many bytes the fullest GPU lacks."""
        return max(division.missing for division in self.gpus.values())

    @property
    def room(self) -> int:
        """Returns the bytes that each trainer rank has for activations."""
        return min((division.room for division in self.gpus.values() if division.tenants.trainer), default=0)

    @property
    def budget(self) -> Budget | None:
        return self.passes.budget(self.room) if self.passes else None

    @property
    def peak(self) -> int:
        """Returns the most bytes that the run takes of any GPU."""
        return max(sum(parts.values()) for each in self.gpus.values() for parts in self.phases(each).values())

    def phases(self, division: Division) -> dict[str, dict[str, int]]:
        """Returns all that a GPU holds, at each time when that differs."""
        parts = dict(division.training)
        if self.passes:
            parts["activations"] = division.tenants.trainer * self.passes.nbytes(self.passes.best(self.room), self.room)
        return {"training": parts, "generating": division.generating} if division.generating else {"": parts}

    def share(self, section: str, assignment: Assignment) -> float:
        """Returns the part of each GPU's memory that a server may use, which is 1 if it is left to size itself.

        That is where it has its GPUs to itself, unless it must leave room for a staged copy.
        """
        divisions = [self.gpus[assignment.node, gpu] for gpu in assignment.gpus]
        if not (self.servers[section].staged or any(division.tenants.shared for division in divisions)):
            return 1.0
        cache = min(division.caches[section] for division in divisions)
        return (self.servers[section].fixed + cache) / self.setting.total

    @property
    def speed(self) -> float:
        """Returns a rough measure by which to rank plans. Half the cache that an engine wants slows it by less."""
        config = self.config
        speed = 1 / self.passes.cost(self.passes.best(self.room), self.room) if self.passes else 1.0
        for section, server in self.servers.items():
            cache = min(division.caches[section] for division in self.gpus.values() if section in division.caches)
            speed *= math.sqrt(min(1.0, cache / server.cache.wanted) if server.cache.wanted else 1.0)
        costs = {_COLOCATED: config.cluster.colocate, _OFFLOADED: config.trainer.offload}
        costs[_STAGED_ON_HOST] = config.refit.stage_on_host
        costs[_NO_OVERLAP if config.algorithm.max_staleness else _STREAMED] = config.refit.mode == "streamed"
        return speed * math.prod(cost for cost, pays in costs.items() if pays)


def best_plan(config: Config, setting: Setting) -> MemoryPlan:
    """Returns the fastest plan that fits or, if none does, the one that lacks the least.

    An adapter is merged, and so rounded, only if nothing else fits.
    """
    choices = _choices(config, place(config, setting.nodes), setting.engines.get("engine"))
    loras = ["adapter", "merged"] if setting.adapter and config.refit.lora == "auto" else [config.refit.lora]
    configs = [changed(choice, refit={"lora": lora}) for choice in choices for lora in loras]
    if "engine" in setting.engines:
        configs += [changed(each, refit={"stage_on_host": True}) for each in configs if _may_stage_on_host(each)]
    plans = [_plan(each, setting) for each in configs]
    return min(plans, key=lambda plan: (plan.missing, plan.config.refit.lora == "merged", -plan.speed))


def changed(config: Config, **sections: dict[str, Any]) -> Config:
    """Returns the config with these values in its sections."""
    return config.model_copy(
        update={name: getattr(config, name).model_copy(update=values) for name, values in sections.items()}
    )


def _choices(config: Config, placement: Placement, engine: Any) -> Iterator[Config]:
    """Yields the config with each set of values that the user has left open."""
    refit = config.refit
    may_colocate = placement.overlaps and not config.algorithm.max_staleness and _can_release(engine, config)
    modes = [refit.mode]
    if refit.mode == "auto" and config.trainer.ranks and snapshots_on_the_gpu(config):
        # Left to itself, a publisher looks at the memory that is free, which an engine that is starting would change.
        modes = ["staged" if placement.overlaps else "auto"]
        if transports.find(refit.transport).streams and refit.delta != "on":
            modes.append("streamed")
    for colocate, offload, mode in itertools.product(
        _open(config.cluster.colocate, may_colocate), _open(config.trainer.offload, placement.overlaps), modes
    ):
        if colocate or offload == bool(config.trainer.offload):  # or the engine would not take the memory
            yield changed(config, cluster={"colocate": colocate}, trainer={"offload": offload}, refit={"mode": mode})


def _may_stage_on_host(config: Config) -> bool:
    is_open = config.refit.stage_on_host is None and stages_on_the_gpu(config)
    return is_open and transports.reads_into_host(transports.find(config.refit.transport))


def _can_release(engine: Any, config: Config) -> bool:
    try:
        if issubclass(engine, ChecksColocation):
            engine.check_colocated(config.engine)
    except InputError:
        return False
    return True


def _open(given: bool | None, may_be_true: bool) -> list[bool]:
    return [False, True] if given is None and may_be_true else [bool(given)]


def _plan(config: Config, setting: Setting) -> MemoryPlan:
    placement, work = place(config, setting.nodes), setting.work
    passes = _passes(config, setting) if config.trainer.ranks else None
    config = passes.config if passes else config
    servers = {
        section: Server.of(config, section, engine, setting.sizes[section], work, setting.total, setting.adapter)
        for section, engine in setting.engines.items()
    }
    usable, tenants = setting.free - int(_MARGIN * setting.total), tenants_of(placement)
    for gpu, nbytes in setting.rewards.by_gpu(setting.nodes[0]).items():
        tenants[gpu] = replace(tenants.get(gpu, Tenants(0, 0, 0)), reward_bytes=nbytes)
    trainer = (passes.footprint, passes.demand()) if passes else None
    divisions = {kind: divide(config, kind, usable, trainer, servers) for kind in set(tenants.values())}
    return MemoryPlan(config, placement, setting, servers, passes, {gpu: divisions[tenants[gpu]] for gpu in tenants})


def _passes(config: Config, setting: Setting) -> Passes:
    """Returns the rows that the trainer could take, with `trainer.compile` filled in."""
    size, work, packs = setting.sizes["engine"], setting.work, not setting.why_padded
    padded_to = 0 if packs else work.longest
    footprint = setting.trainer.footprint(config, size, padded_to)
    rows = rows_of(config, work, footprint, shared=packs and config.trainer.share_prefix)
    if config.trainer.compile is None:
        pays = min(rows[-1].limit, rows[-1].tokens) >= _LEAST_COMPILED and 4 * rows[-1].tokens > rows[-1].limit
        can = packs and footprint.compiles and config.dtype != "float32"
        config = changed(config, trainer={"compile": can and pays})
    return Passes(config, setting.trainer.footprint(config, size, padded_to), rows)
