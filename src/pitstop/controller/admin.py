"""Lets replicas join and leave a running job. It has the controller's endpoint, and the client for `pitstop fleet`."""

import itertools
import os
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from pitstop import rpc
from pitstop.controller.deployment import Deployment
from pitstop.errors import InputError, WorkerError
from pitstop.fleet.monitor import HealthMonitor
from pitstop.launch.addresses import host_for
from pitstop.launch.auth import user_token
from pitstop.refit import RefitError
from pitstop.refit.net.hosts import is_loopback
from pitstop.run_folder import in_use

_ADDRESS = "controller.json"
_MAX_REQUEST_BYTES = 1 << 16


class _Address(msgspec.Struct):
    """Holds the content of controller.json, which says how to reach the running controller."""

    url: str
    token_file: str | None  # outside the run's folder, which people share; None if the environment has the token
    timeout_s: float


class _Join(msgspec.Struct):
    """Asks the run to take in a server."""

    url: str
    token: str  # the server's


class _Leave(msgspec.Struct):
    """Asks the run to let go of a replica, given by its name or its URL."""

    name: str


class ReplicaStatus(msgspec.Struct):
    """Describes one replica for `pitstop fleet`."""

    name: str
    url: str
    serving: bool
    load: int
    restarts: int


class _AdminApi:
    """Answers the requests of `pitstop fleet`."""

    def __init__(self, monitor: HealthMonitor, deployment: Deployment) -> None:
        self._monitor, self._deployment = monitor, deployment
        self._numbers, self._joining = itertools.count(len(monitor.managed)), set[str]()

    async def fleet(self, request: rpc.Empty) -> list[ReplicaStatus]:
        serving = self._monitor.fleet.replicas
        replicas = ((managed.replica, managed.restarts) for managed in self._monitor.managed)
        return [ReplicaStatus(each.name, each.url, each in serving, each.load, restarts) for each, restarts in replicas]

    async def join(self, request: _Join) -> rpc.Empty:
        plan, url = self._deployment.plan, request.url.rstrip("/")
        if plan.config.cluster.colocate:
            raise InputError("a run with cluster.colocate takes only the engines that it starts")
        if plan.adapter:
            raise InputError(
                'a run that refits an adapter takes only the engines that it starts; set refit.lora = "merged"'
            )
        if not is_loopback(host_for([url], "--join")) and is_loopback(plan.host) and not plan.placement.remote:
            raise InputError(f"{url} is on another host, and this run's trainer listens on loopback only")
        teachers = (each.rstrip("/") for each in plan.config.teacher.urls)
        if url in (*self._joining, *teachers, *(managed.replica.url for managed in self._monitor.managed)):
            raise InputError(f"{url} is already part of this run")
        self._joining.add(url)
        try:
            await self._monitor.admit(
                await self._deployment.connect_external(f"engine-{next(self._numbers)}", url, request.token)
            )
        except RefitError as error:
            raise WorkerError(str(error)) from None
        finally:
            self._joining.remove(url)
        return rpc.Empty()

    async def leave(self, request: _Leave) -> rpc.Empty:
        await self._monitor.remove(request.name)
        return rpc.Empty()


@asynccontextmanager
async def admin_server(run: Path, monitor: HealthMonitor, deployment: Deployment) -> AsyncIterator[None]:
    """Serves `pitstop fleet` on loopback while it is entered, and keeps the address in the run's folder."""
    api, config = _AdminApi(monitor, deployment), deployment.plan.config
    routes: dict[str, rpc.Handler] = {"/fleet": api.fleet, "/join": api.join, "/leave": api.leave}
    async with rpc.listening(routes, deployment.token, max_bytes=_MAX_REQUEST_BYTES) as port:
        with tempfile.NamedTemporaryFile("w", prefix="pitstop-token-") as secret:
            if ours := not os.environ.get(rpc.TOKEN_VARIABLE):
                print(deployment.token, end="", file=secret, flush=True)
            wait_s = config.trainer.timeout_s + 4 * config.refit.timeout_s  # a step to end, and then a refit
            address = _Address(f"http://127.0.0.1:{port}", secret.name if ours else None, wait_s)
            (run / _ADDRESS).write_bytes(msgspec.json.encode(address))
            try:
                yield
            finally:
                (run / _ADDRESS).unlink(missing_ok=True)


async def change_fleet(run: Path, join: Sequence[str], leave: Sequence[str]) -> list[ReplicaStatus]:
    """Has replicas join and leave the run in that folder, and returns the fleet as it then is."""
    if not (in_use(run) and (run / _ADDRESS).exists()):
        raise InputError(f"no run is going in {run}, or its workers are still starting")
    address = msgspec.json.decode((run / _ADDRESS).read_bytes(), type=_Address)
    token = Path(address.token_file).read_text() if address.token_file else os.environ.get(rpc.TOKEN_VARIABLE, "")
    async with rpc.session() as session:
        client = rpc.Client(session, "the run", address.url, token)
        for url in join:
            await client.call("/join", _Join(url, user_token(create=False)), rpc.Empty, address.timeout_s)
        for name in leave:
            await client.call("/leave", _Leave(name), rpc.Empty, 60)
        return await client.call("/fleet", rpc.Empty(), list[ReplicaStatus], 60)
