"""Divides each GPU's memory between the processes that are placed on it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pitstop.config.schema import Config
from pitstop.controller.preflight.memory.workload import Demand, Server, snapshots_on_the_gpu
from pitstop.engines.common.memory import GIB, LEAST_CACHE, OUTSIDE_TORCH
from pitstop.launch.placement import Assignment, Placement
from pitstop.protocols import Node
from pitstop.trainers.footprint import Footprint

_SLEEPING = 2 * GIB  # of an engine that has released its memory: its CUDA context, graphs and buffers
_COLLECTIVES = GIB  # NCCL's buffers, where there are several ranks
_ALONE = 0.9  # of a GPU, which is about what an engine takes where it sizes itself

Gpu = tuple[Node, int]
Parts = dict[str, int]  # bytes, by what they are for


@dataclass(frozen=True)
class Tenants:
    """Counts the ranks of each kind on one GPU."""

    trainer: int
    engine: int
    teacher: int
    reward_bytes: int = 0  # that reward models take

    @property
    def shared(self) -> bool:
        return self.trainer + self.engine + self.teacher + bool(self.reward_bytes) > 1


@dataclass(frozen=True)
class Division:
    """Says what one GPU's memory goes to. Activations and caches are those of one rank."""

    tenants: Tenants
    room: int  # for activations
    caches: Mapping[str, int]  # by section
    training: Parts  # all that is there while the trainer works, but for the activations
    generating: Parts  # and while the engines do, if that is another time
    missing: int  # how many more bytes the least needs would take


def tenants_of(placement: Placement) -> dict[Gpu, Tenants]:
    def count(groups: Sequence[Sequence[Assignment]]) -> Counter[Gpu]:
        return Counter((each.node, gpu) for group in groups for each in group for gpu in each.gpus)

    counts = count([placement.ranks]), count(placement.replicas), count(placement.teachers)
    return {gpu: Tenants(*(each[gpu] for each in counts)) for counted in counts for gpu in counted}


def divide(
    config: Config,
    tenants: Tenants,
    usable: int,
    trainer: tuple[Footprint, Demand] | None,
    servers: Mapping[str, Server],
) -> Division:
    """Gives each tenant its least, and then the same part of what more it wants. `trainer` has the activations'."""
    counts = {section: count for section in servers if (count := getattr(tenants, section))}
    if counts and not tenants.shared:
        return _alone(tenants, usable, counts, servers)
    sleeps = bool(config.cluster.colocate and tenants.trainer and tenants.engine)
    awake = {section: count for section, count in counts.items() if not (sleeps and section == "engine")}
    working, resting = _trainer_parts(config, trainer[0], tenants.trainer) if trainer else ({}, {})
    working["reward model"] = resting["reward model"] = tenants.reward_bytes
    demands = {section: (count, servers[section].cache) for section, count in awake.items()}
    if trainer and tenants.trainer:
        demands["trainer"] = tenants.trainer, trainer[1]

    training = working | {"sleeping engine": (_SLEEPING + servers["engine"].kept) * tenants.engine if sleeps else 0}
    spare = usable - sum(training.values()) - sum(count * servers[name].fixed for name, count in awake.items())
    given, missing = _shared_out(spare, demands)
    training |= _server_parts(awake, servers, given)
    generating: Parts = {}
    if sleeps:
        generating = resting | _server_parts(awake, servers, given)
        engine, spare = servers["engine"], usable - sum(generating.values())
        engines, lacking = _shared_out(
            spare - tenants.engine * engine.fixed, {"engine": (tenants.engine, engine.cache)}
        )
        given, missing = given | engines, max(missing, lacking)
        generating |= _server_parts({"engine": tenants.engine}, servers, given)
    return Division(tenants, given.pop("trainer", 0), given, training, generating, missing)


def _alone(tenants: Tenants, usable: int, counts: Mapping[str, int], servers: Mapping[str, Server]) -> Division:
    """Describes the GPU of a server that sizes itself, and so lacks memory only if it surely could not start."""
    [section] = counts
    server, demand = servers[section], servers[section].cache
    cache = min(max(demand.least, int(_ALONE * usable) - server.fixed), demand.most, usable - server.fixed)
    caches = {section: max(LEAST_CACHE, cache)}
    missing = 0 if server.may_be_smaller else max(0, server.fixed + LEAST_CACHE - usable)
    return Division(tenants, 0, caches, _server_parts(counts, servers, caches), {}, missing)


def _shared_out(spare: int, demands: Mapping[str, tuple[int, Demand]]) -> tuple[dict[str, int], int]:
    """Returns the bytes for each rank of each tenant, and how many are missing. A tenant comes with its ranks.

    What nobody needs goes in equal parts to the caches, while they can use it, and to the activations as a reserve.
    """
    least = sum(count * demand.least for count, demand in demands.values())
    wanted = sum(count * demand.wanted for count, demand in demands.values())
    part = min(1.0, max(0, spare - least) / max(1, wanted - least))
    extra = max(0, spare - wanted) // max(1, sum(count for count, _ in demands.values()))
    given = {}
    for name, (_, demand) in demands.items():
        given[name] = demand.least + int(part * (demand.wanted - demand.least)) + extra
        if name != "trainer":
            given[name] = min(given[name], demand.most)
    return given, max(0, least - spare)


def _trainer_parts(config: Config, footprint: Footprint, ranks: int) -> tuple[Parts, Parts]:
    """Returns what so many ranks hold while they train, but for activations, and what they hold between steps."""
    always = {
        "snapshot": snapshots_on_the_gpu(config) * footprint.snapshot,
        "CUDA": OUTSIDE_TORCH + (_COLLECTIVES if config.trainer.ranks > 1 else 0),
    }
    state = {"weights": footprint.weights, "optimizer": footprint.optimizer, "gradients": footprint.gradients}
    stays = footprint.weights + footprint.optimizer + (footprint.gradients if footprint.keeps_gradients else 0)
    resting = sum(always.values()) + (0 if config.trainer.offload else stays)
    return {name: ranks * nbytes for name, nbytes in (state | always).items()}, {"resting trainer": ranks * resting}


def _server_parts(counts: Mapping[str, int], servers: Mapping[str, Server], caches: Mapping[str, int]) -> Parts:
    parts: Parts = {}
    for section, count in counts.items():
        server = servers[section]
        own = {"weights": server.weights, "staged copy": server.staged, "KV cache": caches[section]}
        parts |= {f"{section}'s {name}": count * size for name, size in (own | {"workspace": server.working}).items()}
    return parts
