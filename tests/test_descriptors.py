"""A low limit on open files, with real sockets. Each case runs in a fork, because a hard limit cannot be raised."""

import asyncio
import multiprocessing
import os
import resource
import socket
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from types import SimpleNamespace

import pytest

from pitstop import descriptors, rpc
from pitstop.concurrency import together
from pitstop.config.schema import ClusterConfig
from pitstop.engines.serving.client import ServingClient
from pitstop.errors import PitstopError, WorkerError
from pitstop.fleet.monitor import HealthMonitor, ManagedReplica
from pitstop.fleet.pool import Fleet
from pitstop.fleet.replica import Replica
from pitstop.fleet.router import Route
from pitstop.messages import EngineInfo, GenerateRequest, SamplingParams
from pitstop.refit.net import messages
from pitstop.refit.net.channel import Channel, Deadline
from pitstop.refit.net.server import MessageServer, listen
from pitstop.trajectory import Sample

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
REQUEST = GenerateRequest([1], [0], SamplingParams(1, 1.0))


def limited(case, soft, hard):
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
        return fork.submit(run_under, case, soft, hard).result(120)


def run_under(case, soft, hard):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return asyncio.run(asyncio.wait_for(case(), 60))


def all_descriptors():
    """Holds every descriptor that is free, until it is closed."""
    held = ExitStack()
    with suppress(OSError):
        while True:
            held.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    return held


@asynccontextmanager
async def served(patience_s=1):
    """Gives a watched fleet of one server, which answers requests once `gate` is set."""
    world = SimpleNamespace(gate=asyncio.Event(), waiting=0, checks=0, said=[])

    async def info(request: rpc.Empty):
        world.checks += 1
        return EngineInfo(1, "float32")

    async def generate(request: GenerateRequest):
        world.waiting += 1
        await world.gate.wait()
        return [Sample.of([7], [0], [0])]

    async def ask():
        async with Route(world.fleet, 1) as route:
            [sample] = await route.ask(lambda replica: replica.engine.generate(REQUEST))
            return sample.tokens.tolist()

    async with rpc.listening({"/info": info, "/generate": generate}, "token") as port, rpc.session() as session:
        engine = ServingClient(rpc.Client(session, "engine-0", f"http://127.0.0.1:{port}", "token"), 60)
        world.replica = Replica("engine-0", "", engine, EngineInfo(1, "float32"), 10)
        world.fleet, world.ask = Fleet([world.replica], has_weights=True), ask
        async with HealthMonitor(world.fleet, ClusterConfig(patience_s=patience_s), world.said.append) as monitor:
            monitor.add(ManagedReplica(world.replica, None))
            yield world


async def limit_of_a_controller():
    async with rpc.session():
        return descriptors.limit()


async def limit_of_a_worker():
    async with rpc.listening({}, "token"):
        return descriptors.limit()


@pytest.mark.parametrize("case", [limit_of_a_controller, limit_of_a_worker])
def test_the_soft_limit_is_raised(case):
    assert limited(case, 512, 1024) == 1024


async def many_episodes():
    async def open_the_gate():
        while world.waiting < 256:
            await asyncio.sleep(0.01)
        checks = world.checks
        while world.checks < checks + 2:
            await asyncio.sleep(0.01)
        world.gate.set()
        return world.waiting

    async with served(patience_s=5) as world, Route(world.fleet, 1024) as route:
        requests = (route.ask(lambda replica: replica.engine.generate(REQUEST)) for _ in range(1024))
        at_once, *answers = await together([open_the_gate(), *requests])
        return at_once, len(answers), world.said


def test_under_a_low_hard_limit_requests_take_turns_and_health_checks_go_through():
    assert limited(many_episodes, 1024, 1024) == (256, 1024, [])


async def passing_shortage():
    async with served() as world:
        world.gate.set()
        with all_descriptors():
            asking = asyncio.create_task(world.ask())
            await asyncio.sleep(1.5)  # longer than the monitor's patience
            assert not asking.done()
        return await asking, world.said, world.fleet.replicas == [world.replica]


def test_a_passing_lack_of_descriptors_is_waited_out():
    assert limited(passing_shortage, 1024, 1024) == ([7], [], True)


async def lasting_shortage():
    async with served() as world:
        with all_descriptors():
            await world.ask()


def test_a_lasting_lack_of_descriptors_is_named_and_is_no_workers_fault(monkeypatch):
    monkeypatch.setattr(descriptors, "_TRIES", 2)
    with pytest.raises(PitstopError, match=r"too many open files.*limit of 1,024.*ulimit") as error:
        limited(lasting_shortage, 1024, 1024)
    assert not isinstance(error.value, WorkerError)


class Agreeable:
    def forget(self, channel): ...

    def close(self): ...


def greet(connection):
    channel = Channel(connection, "the service")
    return channel.call(messages.Hello(messages.PROTOCOL, "token"), messages.Done, Deadline(10))


async def accept_without_descriptors():
    listener, peers = listen("127.0.0.1"), [socket.socket() for _ in range(3)]
    with all_descriptors():
        service = MessageServer(listener, "token", Agreeable())
        for peer in peers:
            peer.connect(listener.getsockname())
        await asyncio.sleep(0.3)
    with closing(service):
        return list(map(greet, peers))


def test_the_publishers_acceptor_outlives_a_lack_of_descriptors():
    assert limited(accept_without_descriptors, 1024, 1024) == [messages.Done()] * 3


def test_the_publishers_acceptor_outlives_a_lack_of_threads(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    listener = listen("127.0.0.1")
    with closing(MessageServer(listener, "token", Agreeable())):
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            with socket.create_connection(listener.getsockname(), 10) as peer:
                assert peer.recv(1) == b""
        with socket.create_connection(listener.getsockname(), 10) as peer:
            assert greet(peer) == messages.Done()
