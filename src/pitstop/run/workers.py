"""Starts a run's trainer ranks and engine replicas, and connects to them."""

import sys
from dataclasses import dataclass
from typing import Any

import aiohttp
from pydantic import BaseModel

from pitstop.loop.fleet import Fleet, Replica
from pitstop.protocols import Command, EngineSpec, Launcher, Trainer, TrainerSpec
from pitstop.rpc import TOKEN_VARIABLE, Client, together
from pitstop.run.placement import threads_for
from pitstop.run.plan import Plan
from pitstop.trainers.ranks import Ranks


def command(name: str, python: str | None, module: str, spec: BaseModel, token: str, processes: int) -> Command:
    env = {
        TOKEN_VARIABLE: token,
        "OMP_NUM_THREADS": threads_for(processes),
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "HF_HUB_OFFLINE": "1",  # the controller has downloaded the model
        "NO_PROXY": "*",
        "no_proxy": "*",
    }
    # -P keeps the user's own files in the current folder from standing in for libraries.
    return Command(name, [python or sys.executable, "-P", "-m", module, spec.model_dump_json()], env)


@dataclass(frozen=True)
class Workers:
    plan: Plan
    model: str  # a local folder
    launcher: Launcher
    session: aiohttp.ClientSession
    token: str

    async def start(self, rendezvous: str) -> tuple[Trainer, Fleet]:
        if self.plan.placement.take_turns:  # engines size themselves by the memory that an offloaded trainer leaves
            return await self._trainer(rendezvous), await self._fleet()
        both: list[Any] = await together([self._trainer(rendezvous), self._fleet()])
        return both[0], both[1]

    async def _trainer(self, rendezvous: str) -> Trainer:
        config, ranks = self.plan.config, self.plan.placement.ranks

        async def start(rank: int) -> Client:
            gpu = ranks[rank][0] if ranks[rank] else None
            spec = TrainerSpec(
                config=config, model=self.model, rank=rank, gpu=gpu, rendezvous=rendezvous, host=self.plan.host
            )
            to_run = command(
                f"trainer-{rank}", config.trainer.python, self.plan.trainer.module, spec, self.token, len(ranks)
            )
            return Client(
                self.session, to_run.name, await self.launcher.start(to_run, config.trainer.timeout_s), self.token
            )

        return Ranks(await together(map(start, range(len(ranks)))), config.trainer)

    async def _fleet(self) -> Fleet:
        config = self.plan.config
        count = len(config.engine.urls) or config.engine.replicas
        return Fleet(await together(map(self._replica, range(count))), config.refit.timeout_s)

    async def _replica(self, index: int) -> Replica:
        settings, name = self.plan.config.engine, f"engine-{index}"
        url = settings.urls[index] if settings.urls else await self._start_replica(name, index)
        engine = self.plan.engine(Client(self.session, name, url, self.token), settings.timeout_s)
        return Replica(name, engine, await engine.info())

    async def _start_replica(self, name: str, index: int) -> str:
        config, gpus = self.plan.config, self.plan.placement.replicas[index]
        spec = EngineSpec(
            model=self.model,
            dtype=config.dtype,
            tp=config.engine.tp,
            gpus=gpus,
            gpu_share=self.plan.placement.share(gpus),
            colocated=config.cluster.colocate,
            seed=config.seed + index,
            args=config.engine.args,
        )
        processes = config.engine.replicas * config.engine.tp
        to_run = command(name, config.engine.python, self.plan.engine.module, spec, self.token, processes)
        return await self.launcher.start(to_run, config.engine.timeout_s)
