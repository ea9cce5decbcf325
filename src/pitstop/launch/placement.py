"""Decides on which node, and on which of its GPUs, each trainer rank and each replica runs.

A rank takes one slot: a GPU or, in a run on CPUs, a CPU. This machine is a cluster of one node, which is `shared`: its
slots are not reserved, and are used again once all are taken.
"""

import itertools
import math
import os
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from pitstop.config.layout import ReplicaLayout
from pitstop.config.schema import Config
from pitstop.errors import InputError
from pitstop.protocols import Claim, Node
from pitstop.refit.net.hosts import LOOPBACK


@dataclass(frozen=True)
class Assignment:
    """Says where one command runs, and how many ranks it has."""

    node: Node
    gpus: list[int]  # none on a CPU
    ranks: int = 1


@dataclass(frozen=True)
class Placement:
    """Holds an assignment for every command of a run, and what must be reserved for them."""

    ranks: list[Assignment]  # of the trainer
    replicas: list[list[Assignment]]  # for each that Pitstop starts, an assignment on every node that it spans
    teachers: list[list[Assignment]]  # likewise
    claims: tuple[Claim, ...]  # on the nodes that are not shared
    remote: bool  # some commands are not on the controller's node

    @property
    def servers(self) -> list[Assignment]:
        return list(itertools.chain(*self.replicas, *self.teachers))

    @property
    def overlaps(self) -> bool:
        """Says whether an engine is on one of the trainer's GPUs."""
        return bool(set(_gpus(self.ranks)) & set(_gpus(itertools.chain(*self.replicas))))

    @property
    def ranks_per_gpu(self) -> int:
        """Returns the most trainer ranks that are on one GPU. Only `cluster.oversubscribe` makes it more than 1."""
        return max(Counter(_gpus(self.ranks)).values(), default=0)


def this_machine(gpus: int = 0) -> Node:
    return Node(LOOPBACK, len(os.sched_getaffinity(0)), gpus, shared=True)


def place(config: Config, nodes: Sequence[Node]) -> Placement:
    """Returns the placement with the trainer on the fewest nodes, and then on the earliest in `nodes`.

    The controller's own node comes first in `nodes`. Raises InputError, with what is missing, if the run does not fit.
    """
    on_gpus = config.device == "cuda"
    if on_gpus and nodes[0].shared:
        _check_gpus(config, nodes[0].gpus)
    if config.cluster.oversubscribe and not nodes[0].shared:
        raise InputError("cluster.oversubscribe is for one machine; remove it, or set cluster.launcher = local")
    candidates = []
    for first in nodes:
        with suppress(_NoRoomError):
            candidates.append(_place_in_order(config, [first, *(node for node in nodes if node != first)], nodes[0]))
    if not candidates:
        raise InputError(_shortage(config, nodes))

    def nodes_used(placement: Placement) -> tuple[int, int]:
        return len({rank.node for rank in placement.ranks}), len(placement.claims) if on_gpus else 0

    return min(candidates, key=nodes_used)


def threads_for(assignment: Assignment, working: Sequence[Assignment]) -> str:
    """Returns OMP_NUM_THREADS for each of a command's ranks, given all the commands that work at the same time."""
    ranks = sum(other.ranks for other in working if other.node == assignment.node)
    return os.environ.get("OMP_NUM_THREADS") or str(max(1, assignment.node.cpus // ranks))


class _NoRoomError(Exception):
    """The nodes have too few free slots in a row."""


@dataclass
class _Slots:
    """Hands out each node's slots in order."""

    on_gpus: bool
    taken: Counter[Node] = field(default_factory=Counter)

    def capacity(self, node: Node) -> int:
        if self.on_gpus:
            return node.gpus
        return sys.maxsize if node.shared else node.cpus

    def take_groups(self, count: int, layout: ReplicaLayout, nodes: Sequence[Node]) -> list[list[Assignment]]:
        """Places groups of that layout. One spans nodes only if none could hold it, in the fewest equal parts.

        A part holds whole tensor-parallel groups, or an equal share of one.
        """
        width, largest = layout.ranks, max(1, *map(self.capacity, nodes))
        sizes = (ranks for ranks in range(1, min(width, largest) + 1) if width % ranks == 0)
        size = max(ranks for ranks in sizes if ranks % layout.tp == 0 or layout.tp % ranks == 0)
        parts = iter(self._take(count * width // size, size, nodes))
        return [[next(parts) for _ in range(width // size)] for _ in range(count)]

    def _take(self, count: int, size: int, nodes: Sequence[Node]) -> list[Assignment]:
        """Takes `count` runs of `size` consecutive slots, and fills each node before the next."""
        found: list[Assignment] = []
        for node in nodes:
            for start in itertools.islice(self._starts(node, size), count - len(found)):
                found.append(Assignment(node, list(range(start, start + size)) if self.on_gpus else [], size))
                self.taken[node] = max(self.taken[node], start + size)
        if len(found) < count:
            raise _NoRoomError
        return found

    def _starts(self, node: Node, size: int) -> Iterable[int]:
        """Gives the first slot of each free run. On a shared node it goes on with the taken ones, round and round."""
        taken, stop = self.taken[node], self.capacity(node) - size + 1
        free = range(taken, stop, size)
        return itertools.cycle(itertools.chain(free, range(0, min(taken, stop), size))) if node.shared else free


def _place_in_order(config: Config, nodes: Sequence[Node], home: Node) -> Placement:
    """Places the trainer, then the engines, then the teacher. `home` is the controller's node."""
    on_gpus, colocate = config.device == "cuda", bool(config.cluster.colocate)
    replica_count, teacher_count = _servers_to_start(config)
    slots = _Slots(on_gpus)
    # Tensor-parallel ranks talk the most, so they stay together as a replica's do. Whether tp divides the ranks is for
    # the trainer to check.
    tp = math.gcd(config.trainer.ranks, config.trainer.tp)
    parts = itertools.chain(*slots.take_groups(config.trainer.ranks // tp, ReplicaLayout(tp), nodes))
    ranks = [Assignment(part.node, part.gpus[index : index + 1]) for part in parts for index in range(part.ranks)]
    trainers = slots.taken.copy()
    if colocate:
        slots.taken.clear()
    # GPUs are packed, so that weights cross fewer links. Processes on CPUs are kept apart, as each can fill a node.
    beside_trainer = on_gpus or colocate
    nodes = sorted(nodes, key=lambda node: (node in trainers) != beside_trainer)
    replicas = slots.take_groups(replica_count, config.engine.layout, nodes)
    slots.taken |= trainers
    teachers = slots.take_groups(teacher_count, config.teacher.layout, nodes)
    claims = tuple(
        Claim(node.address, min(count, node.cpus), count if on_gpus else 0)
        for node, count in slots.taken.items()
        if not node.shared
    )
    return Placement(ranks, replicas, teachers, claims, remote=any(node != home for node in slots.taken))


def _servers_to_start(config: Config) -> tuple[int, int]:
    """Returns how many replicas of the engine, and of the teacher, Pitstop starts itself."""
    teachers = 0 if config.teacher.urls or not config.teacher.model else config.teacher.replicas
    return 0 if config.engine.urls or not config.generates else config.engine.replicas, teachers


def _gpus(assignments: Iterable[Assignment]) -> list[tuple[Node, int]]:
    return [(assignment.node, gpu) for assignment in assignments for gpu in assignment.gpus]


def _check_gpus(config: Config, gpus: int) -> None:
    """Refuses what even a shared node cannot hold: two ranks of one replica on the same GPU.

    The same goes for the trainer's ranks, unless the config allows it.
    """
    replicas, teachers = _servers_to_start(config)
    needs = {"trainer.ranks": 0 if config.cluster.oversubscribe and gpus else config.trainer.ranks}
    for section, count in (("engine", replicas), ("teacher", teachers)):
        layout = getattr(config, section).layout
        needs[f"{section}.tp x {section}.dp" if layout.dp > 1 else f"{section}.tp"] = layout.ranks if count else 0
    for key, needed in needs.items():
        if needed > gpus:
            advice = "lower it or set device=cpu"
            if gpus and key == "trainer.ranks":
                advice += ", or let the ranks share GPUs with cluster.oversubscribe=true"
            elif gpus and config.cluster.oversubscribe:
                advice += ". cluster.oversubscribe applies to the trainer's ranks, and not to a replica's"
            raise InputError(f"{key} = {needed} needs {needed} GPUs, and {gpus} can be seen; {advice}")


def _shortage(config: Config, nodes: Sequence[Node]) -> str:
    """Says what the run needs, what each node has, and what to try."""
    slots, colocate = _Slots(config.device == "cuda"), config.cluster.colocate
    replica_count, teacher_count = _servers_to_start(config)
    trainer, engines = config.trainer.ranks, replica_count * config.engine.layout.ranks
    teacher = teacher_count * config.teacher.layout.ranks
    if_colocated, free = max(trainer, engines) + teacher, sum(map(slots.capacity, nodes))
    needed = if_colocated if colocate else trainer + engines + teacher

    unit = ("GPU" if slots.on_gpus else "CPU") + ("" if needed == 1 else "s")
    uses = {
        "the trainer": trainer,
        "the engines, on the same" if colocate else "the engines": engines,
        "the teacher": teacher,
    }
    lack = f"{needed - free} missing" if needed > free else "enough, but the ranks of one tp group need theirs together"
    per_node = []
    for node in nodes:
        busy = f" and {node.busy_gpus} in use" if slots.on_gpus and node.busy_gpus else ""
        per_node.append(f"{node.address} has {slots.capacity(node)}{busy}")
    advice = "Add nodes, or lower the ranks, replicas or tp"
    if if_colocated <= free < needed:
        advice += ", or set cluster.colocate = true"
    return (
        f"the run needs {needed} {unit} ({'; '.join(f'{count} for {use}' for use, count in uses.items() if count)}), "
        f"and the cluster has {free} free: {lack}. {', '.join(per_node)}. {advice}"
    )
