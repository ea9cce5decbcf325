"""Builds the command that starts a worker, and starts several as a group, whichever launcher runs them."""

import asyncio
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

from pitstop.concurrency import first, together
from pitstop.launch.environment import allocator_variables, proxy_variables
from pitstop.launch.keeper import EXPENDABLE_VARIABLE
from pitstop.messages import EngineSpec, TrainerSpec
from pitstop.protocols import Command, Launcher, Process
from pitstop.refit.net.hosts import is_loopback
from pitstop.refit.ops.allocator import EXPANDABLE_SEGMENTS
from pitstop.rpc import TOKEN_VARIABLE


def command(
    name: str,
    python: str | None,
    module: str,
    spec: EngineSpec | TrainerSpec,
    token: str,
    threads: str,
    own: Mapping[str, str] | None = None,
    hosts: Sequence[str] = (),
) -> Command:
    """Returns the command that runs `module` with `spec`, and chooses its environment variables.

    `own` has the role's own variables, which replace those set here. `hosts` are the run's other machines.
    """
    env = {
        TOKEN_VARIABLE: token,
        "OMP_NUM_THREADS": threads,
        "HF_HUB_OFFLINE": "1",  # the controller has downloaded the model
    }
    if isinstance(spec, EngineSpec):
        env[EXPENDABLE_VARIABLE] = "1"
    if is_loopback(spec.host):
        env["NCCL_SOCKET_IFNAME"] = "lo"
    if spec.rendezvous.startswith("tcp:"):
        env["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # the store is the controller's, so rank 0 must not open one
    else:
        env["GLOO_SOCKET_IFNAME"] = "lo"
    own = own or {}
    # Micro-batches of many lengths fragment a trainer's cache of GPU memory, unless its segments can grow.
    trains_on_a_gpu = isinstance(spec, TrainerSpec) and spec.gpu is not None
    env |= own
    env |= allocator_variables(own, EXPANDABLE_SEGMENTS if trains_on_a_gpu else None)
    env |= proxy_variables(own, [spec.host, *hosts])
    # -P keeps the user's own files in the current folder from standing in for libraries.
    return Command(name, [python or sys.executable, "-P", "-m", module, spec.model_dump_json()], env)


@dataclass
class CommandGroup:
    """Makes one Process of commands that live and die together. Its URL is the first one's."""

    processes: Sequence[Process]
    url: str

    async def failure(self) -> NoReturn:
        await first(process.failure() for process in self.processes)
        raise AssertionError("a failure raises")

    async def stop(self) -> None:
        await together(process.stop() for process in self.processes)


async def start_group(launcher: Launcher, commands: Sequence[Command], timeout_s: float) -> CommandGroup:
    """Starts the commands at once. If one fails before all have started, all are stopped."""
    started: list[Process] = []
    complete = asyncio.Barrier(len(commands))

    async def start(command: Command) -> Process:
        process = await launcher.start(command, timeout_s)
        started.append(process)
        await first([complete.wait(), process.failure()])
        return process

    try:
        processes = await together(map(start, commands))
    except BaseException:
        await together(process.stop() for process in started)
        raise
    return CommandGroup(processes, processes[0].url)
