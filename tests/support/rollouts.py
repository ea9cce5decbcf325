"""A RolloutPool whose worker runs on the test's own event loop, so that it can use the test's engines."""

import asyncio
import socket
import tempfile
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from pitstop.fleet.left_out import LeftOut
from pitstop.rollout.client import WorkerPlan
from pitstop.rollout.environment import Environment
from pitstop.rollout.pool import RolloutPool
from pitstop.rollout.worker import RolloutWorker
from pitstop.tasks.forks import Fork, Link

_ENGINES = {}


@dataclass
class _LocalEndpoint:
    key: int

    def connect(self, session):
        return _ENGINES[self.key]


def local(replica):
    """Lets a worker in this process use the replica's own engine."""
    _ENGINES[id(replica.engine)], replica.endpoint = replica.engine, _LocalEndpoint(id(replica.engine))
    return replica


class _LocalNursery:
    def __init__(self, config, model):
        self._config, self._model = config, model

    async def fork(self, name, served):
        ours, theirs = socket.socketpair()
        self._link = link = Link(theirs)
        link.served = RolloutWorker(self._config, self._model, link)
        link.served._session = None
        link.listen(asyncio.get_running_loop())
        self._loading = asyncio.create_task(self._load())
        self._fork = Fork(ours, served)
        return self._fork

    async def _load(self):
        number, load = await self._link.plain_calls.get()
        self._link.answer(number, load())

    def close(self):
        self._fork.kill()
        self._link.end(EOFError())


@asynccontextmanager
async def local_pool(config, model, fleet, teachers=None, tasks=(), say=print):
    """The fleets' replicas must be `local`."""
    workers, prompter = WorkerPlan(_LocalNursery(config, model), 1, []), Environment(config, model)
    with tempfile.TemporaryDirectory() as logs:
        parts = {"fleet": fleet, "teachers": teachers, "left_out": LeftOut(tasks, say), "logs": Path(logs), "say": say}
        async with RolloutPool(config, prompter=prompter, workers=workers, rewards=[], **parts) as pool:
            yield pool
