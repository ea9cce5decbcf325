"""Starts real trainers and engines for tests and benchmarks, the way a run does."""

import asyncio
import secrets
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path

from pitstop import rpc
from pitstop.backends import find_backend
from pitstop.concurrency import together
from pitstop.config.schema import Config
from pitstop.fleet.replica import Replica
from pitstop.launch.commands import command
from pitstop.launch.local import LocalLauncher
from pitstop.messages import EngineSpec, TrainerSpec
from pitstop.trainers.client import TrainerClient
from tests.support.warm import WARM

ROOT = Path(__file__).parents[2]
SGLANG_PYTHON = str(ROOT / ".engines/sglang/bin/python")
VLLM_PYTHON = str(ROOT / ".engines/vllm/bin/python")
MEGATRON_PYTHON = str(ROOT / ".engines/megatron/bin/python")
PYTHONS = {"sglang": SGLANG_PYTHON, "vllm": VLLM_PYTHON, "megatron": MEGATRON_PYTHON}
START_S = 500


def config_for(model, **settings):
    base = {"model": model, "out": "unused", "device": "cpu", "dtype": "float32", "data": {"train": "unused"}}
    return Config.model_validate(base | settings)


class Cluster:
    """Owns an event loop, so that servers can be shared between plain tests. `run` awaits on that loop."""

    def __init__(self, logs):
        self.logs = Path(logs)
        self.token = secrets.token_hex(16)
        self.clients, self.processes = {}, {}
        self._runner = asyncio.Runner()
        self._stack = AsyncExitStack()
        self.run = self._runner.run

    def __enter__(self):
        async def enter():
            self._launcher = await self._stack.enter_async_context(LocalLauncher(self.logs))
            self.session = await self._stack.enter_async_context(rpc.session())

        self.run(enter())
        return self

    def __exit__(self, *_):
        self.run(self._stack.aclose())
        self._runner.close()

    async def replica(self, backend, model, python=None, dtype="float32", **spec):
        adapter = find_backend("engine", backend)
        client = await self._start("engine", python, adapter.module, EngineSpec(model=model, dtype=dtype, **spec))
        engine = adapter(client, 120)
        return Replica(client.name, client.url, engine, await engine.info(), 60, self.processes[client.name])

    async def trainer(self, config):
        module = find_backend("trainer", config.trainer.backend).module
        meeting = {"rendezvous": f"file://{self.logs}/{secrets.token_hex(4)}", "host": "127.0.0.1"}
        gpu = 0 if config.device == "cuda" else None
        specs = [
            TrainerSpec(config=config, model=config.model, rank=rank, gpu=gpu, **meeting)
            for rank in range(config.trainer.ranks)
        ]
        starting = (self._start("trainer", config.trainer.python, module, spec) for spec in specs)
        return TrainerClient(await together(starting), config.trainer)

    async def _start(self, role, python, module, spec):
        name = f"{role}-{secrets.token_hex(2)}"
        to_run = command(name, python, module, spec, self.token, threads="1")
        self.processes[name] = await self._launcher.start(replace(to_run, env=to_run.env | WARM), START_S)
        self.clients[name] = rpc.Client(self.session, name, self.processes[name].url, self.token)
        return self.clients[name]
