"""What a long run would leak, and what a busy one would drop.

    python -m benchmarks.soak refits [--engine builtin] [--refits 1000] [TRANSPORT ...]
    python -m benchmarks.soak requests [--engine builtin] [--replicas 8] [--requests 2000]

Both refit real servers from a real trainer, with a tiny model whose weights change at every version.
"""

import argparse
import asyncio
import itertools
import tempfile
import time
from pathlib import Path

import psutil

from pitstop.concurrency import together
from pitstop.fleet.pool import Fleet
from pitstop.fleet.router import Route
from pitstop.messages import GenerateRequest, LossSpec, SamplingParams
from pitstop.trajectory import Example, Sample, Trajectory
from tests.support.cluster import PYTHONS, Cluster, config_for
from tests.support.models import save_model

EXAMPLES = [Example([Trajectory.of([1, 2], Sample.of([3, 4], [0, 0], [0, 0]))], 0.5, 1.0)]
SPARE_REFITS = 10


async def start_workers(cluster, model, engine, replicas, transport):
    """Gives the fleet, and a function that refits it and trains on. All the servers start at once."""
    config = config_for(model, refit={"transport": transport, "folder": str(cluster.logs / "published")})
    servers = (cluster.replica(engine, model, PYTHONS.get(engine)) for _ in range(replicas))
    trainer, *started = await together([cluster.trainer(config), *servers])
    fleet, versions = Fleet(started), itertools.count()
    await fleet.attach(await trainer.address())

    async def step():
        await fleet.refit(version := next(versions))
        assert fleet.replicas == started, [await fleet.dropped(each) for each in started if each not in fleet.replicas]
        await trainer.forward_backward(EXAMPLES, LossSpec())
        await trainer.optim_step(1e-4)
        await trainer.publish(version + 1)
        return version

    await trainer.publish(0)
    await step()
    return fleet, step


async def ask(fleet, seed, tokens):
    async with Route(fleet, 1) as route:
        request = GenerateRequest([seed % 256, 1, 2], [seed], SamplingParams(tokens, 1.0))
        return (await route.ask(lambda replica: replica.engine.generate(request)))[0]


def held():
    """By this process, which stands for the controller, and all its workers."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    paths = [each.path for process in processes for each in process.memory_maps(grouped=False)]
    return {
        "MB": round(sum(process.memory_full_info().pss for process in processes) / 1e6, 1),
        "descriptors": sum(process.num_fds() for process in processes),
        "threads": sum(process.num_threads() for process in processes),
        "shared mappings": sum(path.startswith(("/memfd:", "/dev/shm/", "/SYSV")) for path in paths),
    }


async def many_refits(cluster, model, engine, transport, count):
    fleet, step = await start_workers(cluster, model, engine, 1, transport)
    for number in range(1, count + 1):
        version = await step()
        assert set((await ask(fleet, number, 2)).versions) == {version}
        if number in (count // 10, count // 2, count):
            print(f"{engine} over {transport}, after {number} refits: {held()}", flush=True)


async def many_requests(cluster, model, engine, replicas, count, refits=5, tokens=32):
    """Keeps `count` in flight until the last refit is over. Returns the samples.

    Where this process is the slow one, a commit can find every server idle. So there are up to `SPARE_REFITS` more,
    until one has met a request halfway.
    """
    fleet, step = await start_workers(cluster, model, engine, replicas, "nixl")
    for replica in fleet.replicas:
        replica.max_sequences = count  # a run would hold some back, and here all are in flight together
    began, samples, over = time.monotonic(), [], asyncio.Event()

    async def keep_asking(seed):
        while not over.is_set():
            samples.append(await ask(fleet, seed, tokens))

    def spanning():
        return sum(len(set(sample.versions)) > 1 for sample in samples)

    async def keep_refitting():
        version = 0
        while version < refits + (0 if spanning() else SPARE_REFITS):
            await asyncio.sleep(1)
            version = await step()
        over.set()
        return version

    done, *_ = await together([keep_refitting(), *map(keep_asking, range(count))])
    print(
        f"{sum(len(sample.tokens) == tokens for sample in samples):,} of {len(samples):,} requests complete, {count:,} "
        f"at a time on {replicas} replicas, in {time.monotonic() - began:.1f} s and across {done} refits; "
        f"{spanning():,} have tokens of several versions"
    )
    return samples


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["refits", "requests"])
    parser.add_argument("transports", nargs="*", default=["shm", "nixl", "collective", "disk"], metavar="TRANSPORT")
    parser.add_argument("--engine", default="builtin")
    for name, default in {"refits": 1000, "replicas": 8, "requests": 2000}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_intermixed_args()
    for transport in given.transports if given.what == "refits" else [None]:
        with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
            setting = cluster, save_model(Path(folder, "model")), given.engine
            if transport:
                cluster.run(many_refits(*setting, transport, given.refits))
            else:
                cluster.run(many_requests(*setting, given.replicas, given.requests))


if __name__ == "__main__":
    main()
