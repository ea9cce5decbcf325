"""Starts a run's trainer ranks and engine replicas, and connects to them."""

import asyncio
import functools
import itertools
import os
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import aiohttp

from pitstop import rpc
from pitstop.concurrency import together
from pitstop.controller.preflight.memory.workload import stages_on_the_gpu
from pitstop.controller.preflight.plan import Plan
from pitstop.errors import UnreachableError
from pitstop.fleet.monitor import ManagedReplica
from pitstop.fleet.replica import Endpoint, Replica
from pitstop.fleet.trainer_group import TrainerGroup
from pitstop.launch.addresses import rendezvous
from pitstop.launch.auth import user_token
from pitstop.launch.commands import command, start_group
from pitstop.launch.environment import as_its_own_host
from pitstop.launch.placement import Assignment, threads_for
from pitstop.messages import EngineSpec, TrainerSpec
from pitstop.models.dequantise import dequantised
from pitstop.models.huggingface import download_model
from pitstop.models.same_model import check_same_model, check_same_quantization
from pitstop.models.tensors import check_fits
from pitstop.protocols import Command, Launcher, Process
from pitstop.refit import transports
from pitstop.refit.net.hosts import LOOPBACK
from pitstop.rpc import TOKEN_VARIABLE, Client
from pitstop.trainers.client import TrainerClient


@asynccontextmanager
async def deploy(plan: Plan, logs: Path) -> AsyncIterator["Deployment"]:
    """Downloads and dequantises the models, and reserves the nodes. Leaving ends every worker that it has started."""
    names = [plan.config.model, plan.config.teacher.model if plan.placement.teachers else None]
    folders = {name: download_model(name) for name in names if name}
    if plan.config.trainer.ranks:
        folders[plan.config.model] = dequantised(folders[plan.config.model])
    for name, folder in folders.items():
        if folder != name:  # the plan has checked the models that are used where they are
            check_fits(Path(folder), plan.config.dtype)
    token = os.environ.get(TOKEN_VARIABLE) or secrets.token_hex(16)
    with ExitStack() as rendezvous_stack:
        async with plan.launcher(logs) as launcher, rpc.session() as session:
            await launcher.reserve(plan.placement.claims, plan.config.cluster.patience_s)
            yield Deployment(plan, folders, launcher, session, token, rendezvous_stack)


@dataclass(frozen=True)
class Deployment:
    """Starts a plan's trainer and replicas where they are placed, and connects to servers that others started.

    A `section` is the part of the config that describes some engines: `engine` or `teacher`.
    """

    plan: Plan
    folders: Mapping[str, str]  # a model's name -> where it is on this machine
    launcher: Launcher
    session: aiohttp.ClientSession
    token: str
    rendezvous_stack: ExitStack

    async def start_trainer(self) -> TrainerGroup:
        config, assignments = self.plan.config, self.plan.placement.ranks
        hosts = await together(map(self._host, assignments))
        init_method = self.rendezvous_stack.enter_context(rendezvous(hosts))
        own_loss = (config.algorithm.loss or "").rpartition(":")[0]

        def to_run(rank: int) -> Command:
            spec = TrainerSpec(
                config=config,
                model=self.folders[config.model],
                rank=rank,
                gpu=next(iter(assignments[rank].gpus), None),
                rendezvous=init_method,
                host=hosts[rank] if self.plan.placement.remote else self.plan.host,
                control_host=hosts[rank],
            )
            made = self._command(f"trainer-{rank}", "trainer", spec, assignments[rank], assignments)
            return replace(made, reads=[*made.reads, own_loss], shares=[config.out, *made.shares])

        ranks = await start_group(self.launcher, list(map(to_run, range(len(assignments)))), config.trainer.timeout_s)
        clients = [Client(self.session, f"trainer-{n}", each.url, self.token) for n, each in enumerate(ranks.processes)]
        trainer = TrainerClient(clients, config.trainer, self.plan.memory.budget if self.plan.memory else None)
        return TrainerGroup(trainer, ranks, config.cluster.patience_s)

    async def start_replicas(self, section: str) -> list[ManagedReplica]:
        """Starts the section's replicas, or connects to its `urls`."""

        async def started(index: int) -> ManagedReplica:
            start = functools.partial(self._start, section, index)
            return ManagedReplica(await start(), start)

        settings = getattr(self.plan.config, section)
        if not settings.urls:
            return await together(map(started, range(settings.replicas)))
        token = user_token(create=False)
        return await together(
            self.connect_external(f"{section}-{n}", url, token, section) for n, url in enumerate(settings.urls)
        )

    async def connect_external(self, name: str, url: str, token: str, section: str = "engine") -> ManagedReplica:
        """Connects to a server that someone else started, and so must start again if it is lost."""
        patience_s = self.plan.config.cluster.patience_s

        async def connect() -> Replica:
            replica = await self._connect(section, name, url, token)
            if section == "engine":
                check_same_model(replica.info, self.folders[self.plan.config.model], f"{name} ({url})")
                check_same_quantization(replica.info, self.plan.config.engine.quantization, f"{name} ({url})")
            return replica

        async def await_return() -> Replica:
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    while True:
                        with suppress(UnreachableError):
                            return await connect()
                        await asyncio.sleep(1)
            raise UnreachableError(f"{name} ({url}) has not come back within {patience_s:g} s (cluster.patience_s)")

        return ManagedReplica(await connect(), await_return)

    async def start_module(
        self, name: str, role: str, module: str, assignment: Assignment, timeout_s: float
    ) -> Process:
        """Starts another module where a worker of that role would run, with its interpreter and its variables.

        The module is given an EngineSpec, which names its address and its GPUs.
        """
        config = self.plan.config
        spec = EngineSpec(model="", dtype=config.dtype, gpus=assignment.gpus, host=await self._host(assignment))
        made = self._command(name, role, spec, assignment, [assignment])
        argv = [module if word == getattr(self.plan, role).module else word for word in made.argv]
        return await self.launcher.start(replace(made, argv=argv), timeout_s)

    async def _host(self, assignment: Assignment) -> str:
        address = await self.launcher.address(assignment.node.address)
        return address if self.plan.placement.remote else LOOPBACK

    def _command(
        self, name: str, role: str, spec: EngineSpec | TrainerSpec, assignment: Assignment, peers: Sequence[Assignment]
    ) -> Command:
        """Builds a command, which divides its node's cores with its `peers`.

        With staleness the roles work at once, but each often waits for the other. So each still gets all the cores, and
        its idle threads sleep where they would spin.
        """
        config, threads = self.plan.config, threads_for(assignment, peers)
        settings, module = getattr(config, role), getattr(self.plan, role).module
        hosts = [self.plan.host, *(claim.node for claim in self.plan.placement.claims)]
        made = command(name, settings.python, module, spec, self.token, threads, settings.env, hosts)
        if config.algorithm.max_staleness:
            made = replace(made, env={"OMP_WAIT_POLICY": "PASSIVE", **made.env})
        transport = transports.find(config.refit.transport) if config.generates else None
        placement = self.plan.placement
        if placement.ranks_per_gpu > 1 or (transport and transport.needs_own_gpus and placement.overlaps):
            made = replace(made, env={**made.env, **as_its_own_host(name)})
        stored = role != "teacher" and transport and transport.stores
        shares = [config.refit.folder or config.out] if stored else []
        return replace(made, node=assignment.node.address, reads=[spec.model], shares=shares)

    async def _start(self, section: str, index: int) -> Replica:
        config, placement, teaches = self.plan.config, self.plan.placement, section == "teacher"
        settings, replicas = getattr(config, section), placement.teachers if teaches else placement.replicas
        name, assignments = f"{section}-{index}", replicas[index]
        hosts = await together(map(self._host, assignments))
        init_method = self.rendezvous_stack.enter_context(rendezvous(hosts)) if len(assignments) > 1 else ""

        def to_run(node: int) -> Command:
            spec = EngineSpec(
                model=self.folders[settings.model if teaches else config.model],
                dtype=config.dtype,
                quantization=settings.quantization,
                tower=config.data.images,
                lora=None if teaches else self.plan.adapter,
                routing=config.trainer.routing_replay and not teaches,
                **asdict(settings.layout),
                gpus=assignments[node].gpus,
                gpu_share=self.plan.memory.share(section, assignments[node]) if self.plan.memory else 1.0,
                staged_copy=not teaches and stages_on_the_gpu(config),
                context=self.plan.context,
                colocated=bool(config.cluster.colocate) and not teaches,
                seed=config.seed + index,
                args=settings.args,
                host=hosts[node],
                nodes=len(assignments),
                node=node,
                rendezvous=init_method,
            )
            peers = list(itertools.chain(*replicas))
            return self._command(f"{name}.{node}" if node else name, section, spec, assignments[node], peers)

        process = await start_group(self.launcher, list(map(to_run, range(len(assignments)))), settings.timeout_s)
        try:
            return await self._connect(section, name, process.url, self.token, process)
        except BaseException:
            await process.stop()
            raise

    async def _connect(self, section: str, name: str, url: str, token: str, process: Process | None = None) -> Replica:
        config, settings = self.plan.config, getattr(self.plan.config, section)
        endpoint = Endpoint(getattr(self.plan, section), name, url.rstrip("/"), token, settings.timeout_s)
        engine = endpoint.connect(self.session)
        try:
            async with asyncio.timeout(config.cluster.patience_s):
                info = await engine.info()
        except TimeoutError:
            raise UnreachableError(f"{name} ({endpoint.url}) does not answer (cluster.patience_s)") from None
        refit = config.refit
        return Replica(
            name,
            endpoint.url,
            engine,
            info,
            refit.timeout_s,
            process,
            endpoint,
            settings.max_sequences,
            refit.in_flight,
        )
