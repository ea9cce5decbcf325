"""`pitstop train`, but it asks the harness before each phase, keeps the engines busy, and records what is sampled."""

import asyncio
import functools
import itertools
import json
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from pitstop import codec
from pitstop.cli import main
from pitstop.concurrency import cancel
from pitstop.controller import checkpoint
from pitstop.controller.buffer import Buffer
from pitstop.controller.metrics import MetricsLogger
from pitstop.controller.steps import Steps
from pitstop.fleet.pool import Fleet
from pitstop.fleet.replica import Replica
from pitstop.fleet.router import Route
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.rollout.pool import RolloutPool
from pitstop.trainers.client import TrainerClient
from pitstop.trajectory import Sample

SCRATCH = Path(os.environ["CHAOS_SCRATCH"])
lives = []  # a name for each trainer; one that is restarted publishes the same versions again, with other weights
chatters = []


def tell(phase, **details):
    with socket.socket(socket.AF_UNIX) as harness, suppress(ConnectionResetError, BrokenPipeError):
        harness.connect(str(SCRATCH / "harness"))
        harness.sendall(json.dumps({"phase": phase, **details}).encode())
        harness.recv(1)


def announced(function, phase):
    @functools.wraps(function)
    def wrapper(*arguments):
        tell(phase)
        return function(*arguments)

    return wrapper


def around(owner, name):
    def patch(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: wrapper(original, *arguments))

    return patch


@around(TrainerClient, "publish")
async def publish(original, ranks, version):
    await ranks.save(SCRATCH / "weights" / f"{lives[-1]}-{version}")
    tell("publish")
    await original(ranks, version)


@around(MetricsLogger, "stepped")
def stepped(original, logger, step, metrics):
    original(logger, step, metrics)
    tell("stepped", step=step.number, replicas=metrics["replicas"])


def record(request, samples):
    rows = [{name: getattr(each, name) for name in ("tokens", "logprobs", "versions")} for each in samples]
    with (SCRATCH / "replies.jsonl").open("ab") as file:
        file.write(b"\n" + codec.encode_json([lives[-1], request, rows]))


@around(RolloutPool, "_played")
async def played(original, pool, *arguments):
    group = await original(pool, *arguments)
    for segment in (segment for episode in group for segment in episode.segments):
        request = GenerateRequest(segment.tokens[: segment.spans[0].start], [0], pool.params)
        record(request, [Sample.of(segment.sampled_tokens, segment.logprobs, segment.versions)])
    return group


@around(Replica, "_commit")
def commit(original, replica, version):
    tell("commit", replica=replica.name)
    return original(replica, version)


async def chatter(fleet):
    """Its prompts begin alike, so that a prefix cache that outlived a refit would give wrong tokens."""
    for seed in itertools.count():
        request = GenerateRequest([*range(40, 110), seed % 256], [seed], SamplingParams(48, 1.0))
        async with Route(fleet, 1) as route:
            record(request, await route.ask(lambda replica, request=request: replica.engine.generate(request)))


@around(Steps, "begin")
async def begin(original, steps):
    lives.append(time.time_ns())
    await original(steps)
    chatters.append(asyncio.create_task(chatter(steps._fleet)))


@around(Steps, "close")
async def close(original, steps):
    await cancel(*chatters)
    await original(steps)


for owner, name, phase in [
    (Buffer, "take", "rollout"),
    (TrainerClient, "optim_step", "train"),
    (TrainerClient, "checkpoint", "copy"),
    (TrainerClient, "checkpointed", "write"),
    (checkpoint, "write_manifest", "seal"),
    (Fleet, "refit", "stage"),
]:
    setattr(owner, name, announced(getattr(owner, name), phase))
main()
