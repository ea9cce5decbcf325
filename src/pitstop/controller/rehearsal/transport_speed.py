"""Times each transport between the places of a plan's trainer and engines."""

import itertools
import shutil
import statistics
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path

from pitstop.concurrency import first, together
from pitstop.controller.deployment import Deployment, deploy
from pitstop.controller.preflight.plan import Plan
from pitstop.controller.preflight.servers import check_same_nccl
from pitstop.controller.rehearsal import probe
from pitstop.errors import InputError, PitstopError
from pitstop.launch.interpreters import lacks
from pitstop.launch.placement import Assignment, Placement
from pitstop.protocols import Process
from pitstop.refit import RefitError, speed, transports
from pitstop.refit.net.hosts import is_loopback
from pitstop.rpc import Client, Empty

_GPU_MEGABYTES = 1024  # less would cross NVLink too soon to be timed
_WARM_UP, _TIMED = 2, 3
_TIMEOUT_S = 120


@dataclass(frozen=True)
class Speed:
    """Holds what came of one transport."""

    transport: str
    outcome: str  # its speed, or why it has none
    error: PitstopError | None = None  # if it should have worked


def link_of(plan: Plan) -> str:
    """Says what is timed, and between which places."""
    trainer, engine = map(_place, _ends(plan.placement))
    between = f"from {trainer} to {engine}" if trainer != engine else f"within {trainer}"
    return f"from publish to commit of {_megabytes(plan):,} MB, {between}"


async def transport_speeds(plan: Plan, logs: Path) -> AsyncIterator[Speed]:
    """Yields each transport's speed. Each gets new processes, since one that does not suit a machine may crash."""
    async with deploy(plan, logs) as deployment:
        for name in sorted({*entry_points(group="pitstop.transports").names, plan.config.refit.transport}):
            try:
                outcome = _obstacle(plan, name) or f"{await _bytes_a_second(deployment, name) / 1e9:.2f} GB/s"
            except PitstopError as error:
                yield Speed(name, f"failed: {str(error).splitlines()[0]}", error)
            else:
                yield Speed(name, outcome)


def _ends(placement: Placement) -> tuple[Assignment, Assignment]:
    """Returns the first trainer rank, and an engine rank that is as far from it as any."""
    rank = placement.ranks[0]
    engine_ranks = [
        Assignment(assignment.node, assignment.gpus[index : index + 1])
        for assignment in itertools.chain(*placement.replicas)
        for index in range(assignment.ranks)
    ]
    return rank, max(reversed(engine_ranks), key=lambda each: (each.node != rank.node, each.gpus != rank.gpus))


def _place(assignment: Assignment) -> str:
    node = "this machine" if is_loopback(assignment.node.address) else assignment.node.address
    return f"GPU {assignment.gpus[0]} of {node}" if assignment.gpus else node


def _megabytes(plan: Plan) -> int:
    return _GPU_MEGABYTES if plan.config.device == "cuda" else speed.MEGABYTES


def _obstacle(plan: Plan, name: str) -> str:
    """Says why the run could not use the transport, if it could not."""
    config, placement = plan.config, plan.placement
    one_host = len({assignment.node for assignment in itertools.chain(placement.ranks, *placement.replicas)}) == 1
    try:
        transport = transports.find(name)
    except RefitError as error:
        return str(error)
    if transport.needs_gpu and config.device != "cuda":
        return "needs GPUs"
    if not (one_host or transport.crosses_hosts):
        return "cannot reach another host"
    if transport.needs_own_gpus and placement.overlaps and not config.cluster.oversubscribe:
        return "cannot join two processes on one GPU"
    for role in ("trainer", "engine") if transport.requires else ():
        python = getattr(config, role).python or sys.executable
        if missing := lacks(python, f"{role}.python", transport.requires, getattr(config, role).env):
            return f"missing: {python} -m pip install {' '.join(missing)}"
    if transport.uses_nccl:
        try:
            check_same_nccl(config)
        except InputError:
            return "needs the same version of NCCL in the trainer and the engine"
    return ""


async def _bytes_a_second(deployment: Deployment, transport: str) -> float:
    plan, config = deployment.plan, deployment.plan.config
    refit = config.refit.model_copy(update={"transport": transport})
    deployment = replace(deployment, plan=replace(plan, config=config.model_copy(update={"refit": refit})))
    folder = Path(refit.folder or config.out, "timed")
    offer = probe.OpenPublisher(transport, _megabytes(plan) * 10**6, refit.bucket_mb, refit.nixl_plugin, str(folder))

    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, folder, ignore_errors=True)
        processes: list[Process] = []

        async def start(role: str, assignment: Assignment) -> Client:
            name = f"{role}-probe-{transport.rpartition(':')[2]}"
            processes.append(await deployment.start_module(name, role, probe.__name__, assignment, _TIMEOUT_S))
            stack.push_async_callback(processes[-1].stop)
            return Client(deployment.session, name, processes[-1].url, deployment.token)

        sender, receiver = await together(map(start, ("trainer", "engine"), _ends(plan.placement)))
        seconds = await first([*(each.failure() for each in processes), _median_seconds(sender, receiver, offer)])
    return offer.nbytes / seconds


async def _median_seconds(sender: Client, receiver: Client, offer: probe.OpenPublisher) -> float:
    address = await sender.call("/offer", offer, str, _TIMEOUT_S)
    await receiver.call("/attach", probe.OpenReceiver(address, offer.nbytes), Empty, _TIMEOUT_S)
    seconds = []
    for _ in range(_WARM_UP + _TIMED):
        publishing = await sender.call("/publish", Empty(), float, _TIMEOUT_S)
        seconds.append(publishing + await receiver.call("/receive", Empty(), float, _TIMEOUT_S))
    return statistics.median(seconds[_WARM_UP:])
