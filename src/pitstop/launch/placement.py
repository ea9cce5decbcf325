"""Decides where each process runs on a cluster. A rank has a GPU to itself or, without GPUs, a CPU."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.protocols import Claim, Node
from pitstop.refit.net.hosts import LOOPBACK

_OFFLOADED_TRAINER = 0.2  # of a replica's share, for its CUDA context and its snapshot
_OF_AN_EVEN_SHARE = 0.7  # what a replica takes where it shares a GPU; a trainer needs more than a replica does


@dataclass(frozen=True)
class Assignment:
    """Where one command runs."""

    node: Node
    gpus: list[int]  # none on a CPU
    ranks: int = 1


@dataclass(frozen=True)
class Placement:
    ranks: list[Assignment]  # of the trainer
    replicas: list[list[Assignment]]  # for each that Pitstop starts, a assignment on every node that it spans
    teachers: list[list[Assignment]]  # likewise
    take_turns: bool = False  # the trainer is off the GPUs whenever the engines are on them
    claims: tuple[Claim, ...] = ()  # on a cluster
    remote: bool = False  # some of them are not on the controller's node

    @property
    def servers(self) -> list[Assignment]:
        return list(itertools.chain(*self.replicas, *self.teachers))

    @property
    def overlaps(self) -> bool:
        """Whether an engine is on one of the trainer's GPUs."""
        return bool(set(_gpus(self.ranks)) & set(_gpus(itertools.chain(*self.replicas))))

    def share(self, assignment: Assignment) -> float:
        """Returns the part of each GPU's memory that a replica may use, which is 1 if it has them to itself."""
        servers, trainers = Counter(_gpus(self.servers)), Counter(_gpus(self.ranks))
        weight = _OFFLOADED_TRAINER if self.take_turns else 1
        users = max((servers[gpu] + weight * trainers[gpu] for gpu in _gpus([assignment])), default=1)
        return _OF_AN_EVEN_SHARE / users if users > 1 else 1


def this_machine(gpus: int = 0) -> Node:
    return Node(LOOPBACK, len(os.sched_getaffinity(0)), gpus)


def servers_to_start(config: Config) -> tuple[int, int]:
    """Replicas of the engine, and of the teacher."""
    teachers = 0 if config.teacher.urls or not config.teacher.model else config.teacher.replicas
    return 0 if config.engine.urls else config.engine.replicas, teachers


def place(config: Config, gpus: int) -> Placement:
    """Gives each process its own GPUs while there are enough. After that, or if colocated, replicas share."""
    ranks, tp, (replicas, teachers) = config.trainer.ranks, config.engine.tp, servers_to_start(config)
    node, on_gpus = this_machine(gpus), config.device == "cuda"
    wants = {"trainer.ranks": ranks, "engine.tp": replicas and tp, "teacher.tp": teachers and config.teacher.tp}
    for key, wanted in wants.items():
        if on_gpus and wanted > gpus:
            raise InputError(
                f"{key} = {wanted} needs {wanted} GPUs, and {gpus} can be seen; lower it or set device=cpu"
            )

    def assignments(count: int, size: int, start: int) -> list[Assignment]:
        return [Assignment(node, each, size) for each in (_runs(count, size, start, gpus) if on_gpus else [[]] * count)]

    engines = assignments(replicas, tp, 0 if config.cluster.colocate else ranks)
    scorers = assignments(teachers, config.teacher.tp, max([ranks - 1, *(gpu for _, gpu in _gpus(engines))]) + 1)
    take_turns = on_gpus and config.cluster.colocate and config.trainer.offload
    return Placement(
        assignments(ranks, 1, 0),
        [[assignment] for assignment in engines],
        [[assignment] for assignment in scorers],
        take_turns,
    )


def threads_for(assignment: Assignment, working: Sequence[Assignment]) -> str:
    """For each of its ranks, while all those assignments work at the same time."""
    ranks = sum(other.ranks for other in working if other.node == assignment.node)
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, assignment.node.cpus // ranks))


def _gpus(assignments: Iterable[Assignment]) -> list[tuple[Node, int]]:
    return [(assignment.node, gpu) for assignment in assignments for gpu in assignment.gpus]


def _runs(count: int, size: int, start: int, gpus: int) -> list[list[int]]:
    """Runs of `size` GPUs from `start` on, and then from the first again."""
    firsts = [*range(start, gpus - size + 1, size), *range(0, min(start, gpus - size + 1), size)]
    return [[*range(first, first + size)] for first in itertools.islice(itertools.cycle(firsts), count)]


class _NoRoomError(Exception):
    pass


@dataclass
class _Room:
    on_gpus: bool
    taken: Counter[Node] = field(default_factory=Counter)

    def size(self, node: Node) -> int:
        return node.gpus if self.on_gpus else node.cpus

    def take(self, ranks: int, nodes: Sequence[Node]) -> Assignment:
        """On the first of the nodes that has room."""
        for node in nodes:
            if (first := self.taken[node]) + ranks <= self.size(node):
                self.taken[node] += ranks
                return Assignment(node, [*range(first, first + ranks)] * self.on_gpus, ranks)
        raise _NoRoomError

    def servers(self, count: int, tp: int, nodes: Sequence[Node]) -> list[list[Assignment]]:
        """A replica spans nodes only if none could hold it, and then in as few equal parts as it can."""
        largest = max(map(self.size, nodes))
        part = max(ranks for ranks in range(1, tp + 1) if tp % ranks == 0 and ranks <= max(1, largest))
        return [[self.take(part, nodes) for _ in range(tp // part)] for _ in range(count)]


def spread(config: Config, nodes: Sequence[Node]) -> Placement:
    """Of the layouts that fit, one with the trainer on the fewest nodes, and then on the earliest in `nodes`."""
    layouts = []
    for first in nodes:
        try:
            layouts.append(_layout(config, [first, *(node for node in nodes if node != first)], nodes[0]))
        except _NoRoomError:
            continue
    if not layouts:
        raise InputError(_shortage(config, nodes))
    on_gpus = config.device == "cuda"
    return min(
        layouts, key=lambda each: (len({assignment.node for assignment in each.ranks}), on_gpus and len(each.claims))
    )


def _layout(config: Config, nodes: Sequence[Node], home: Node) -> Placement:
    on_gpus, colocate, (replicas, teachers) = config.device == "cuda", config.cluster.colocate, servers_to_start(config)
    room = _Room(on_gpus)
    # Tensor-parallel ranks talk the most, so they stay together as a replica's do.
    groups = room.servers(config.trainer.ranks // config.trainer.tp, config.trainer.tp, nodes)
    ranks = [Assignment(s.node, s.gpus[i : i + 1]) for s in itertools.chain(*groups) for i in range(s.ranks)]
    trainers = room.taken.copy()
    if colocate:
        room.taken.clear()
    # GPUs are packed, so that weights cross fewer links. Processes on CPUs are kept apart, as each can fill a node.
    nodes = sorted(nodes, key=lambda node: (node in trainers) != (on_gpus or colocate))
    engines = room.servers(replicas, config.engine.tp, nodes)
    room.taken |= trainers
    scorers = room.servers(teachers, config.teacher.tp, nodes)
    claims = tuple(Claim(node.address, min(n, node.cpus), n * on_gpus) for node, n in room.taken.items())
    remote = any(node != home for node in room.taken)
    return Placement(ranks, engines, scorers, on_gpus and colocate and config.trainer.offload, claims, remote)


def _shortage(config: Config, nodes: Sequence[Node]) -> str:
    room, (replicas, teachers) = _Room(config.device == "cuda"), servers_to_start(config)
    unit = "GPU" if room.on_gpus else "CPU"
    trainer, engines, scorers = config.trainer.ranks, replicas * config.engine.tp, teachers * config.teacher.tp
    colocated, free = max(trainer, engines) + scorers, sum(map(room.size, nodes))
    needed = colocated if config.cluster.colocate else trainer + engines + scorers
    uses = {"the trainer": trainer, "the engines" + ", on the same" * config.cluster.colocate: engines}
    uses["the teacher"] = scorers
    lack = f"{needed - free} missing" if needed > free else "enough, but the ranks of one tp group need theirs together"
    each = (
        f"{node.address} has {room.size(node)}" + f" and {node.busy_gpus} in use" * (room.on_gpus * node.busy_gpus > 0)
        for node in nodes
    )
    return (
        f"the run needs {needed} {unit}{'s' * (needed != 1)} "
        f"({'; '.join(f'{count} for {use}' for use, count in uses.items() if count)}), "
        f"and the cluster has {free} free: {lack}. {', '.join(each)}. Add nodes, or lower the ranks, replicas or tp"
        + ", or set cluster.colocate = true"
        * (colocated <= free < needed)
    )
