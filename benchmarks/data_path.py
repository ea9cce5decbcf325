"""Takes one step's trajectories through the controller to 8 trainer ranks (TP 4), which skip the model.

    python -m benchmarks.data_path [KEY=VALUE ...]

Each trajectory has 8,192 tokens, of which a group of 16 shares the first 1,024 as its prompt. The controller receives
them from a fork, as it does from a rollout worker, takes a step on them, and writes the step's rows. The ranks are real
workers, which decode each micro-batch and build its tensors and its loss. Settings are as for `pitstop train`.
"""

import io
import resource
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import aiohttp
import numpy as np
from rich.console import Console

from pitstop import rpc
from pitstop.config.load import config_from_dict
from pitstop.controller.logprob_check import Baseline, LogprobCheck
from pitstop.controller.loop import learn
from pitstop.controller.metrics import MetricsLogger
from pitstop.controller.train_step import TrainStep
from pitstop.fleet.pool import Fleet
from pitstop.report.progress import Progress
from pitstop.report.trackers import Trackers
from pitstop.run_folder import RunFolder
from pitstop.tasks.episode import Episode
from pitstop.tasks.forks import Nursery
from pitstop.tasks.task import Task
from pitstop.trainers.client import TrainerClient
from pitstop.trajectory import Sample, TokenSpan, Trajectory
from tests.support.cluster import Cluster
from tests.support.no_model import logprobs_at, start_ranks

SIZES = (1024, 4096)  # trajectories; rising, because a process's peak memory never falls
TOKENS, PROMPT, SAMPLES, VOCABULARY = 8192, 1024, 16, 151_936
SETTINGS = {
    "model": "unused",
    "device": "cpu",
    "dtype": "float32",
    "data.train": "unused",
    "rollout": {"samples": SAMPLES, "max_tokens": TOKENS - PROMPT},
    "trainer": {"backend": "tests.support.no_model:NoModel", "ranks": 8, "tp": 4},
    "refit.transport": "shm",
}


async def take_step(config, trainer, rollout_worker, groups, folder):
    """Does the controller's work for one step. This is all that is measured."""
    logger = MetricsLogger(folder, Progress(1, Console(file=io.StringIO())), Trackers(config, 0, print), False)
    batch = [await rollout_worker.request("play", number) for number in range(groups)]
    step = TrainStep(config, trainer, 1, LogprobCheck(config, trainer, Fleet(), [1], Baseline()))
    step.add(batch)
    await learn(step, batch)  # a step has the verbs of a run that concern the trainer
    logger.stepped(step, {"time/step": 0.0})


class RandomGroups:
    """Stands for a rollout worker, in a process of its own."""

    def __init__(self, controller):
        pass

    async def play(self, number):
        draws, sampled = np.random.default_rng(number), TOKENS - PROMPT
        task = Task(number, "tasks.jsonl", "word" * PROMPT, "7", {})  # text has about four characters for each token
        prompt, episodes = draws.integers(VOCABULARY, size=PROMPT), []
        for tokens in draws.integers(VOCABULARY, size=(SAMPLES, sampled)):
            segment = Trajectory.of(prompt, Sample(tokens, logprobs_at(tokens), [TokenSpan(0, sampled, 0)]))
            text = "word" * sampled
            messages, reward = [{"role": "assistant", "content": text}], draws.random()
            episodes.append(Episode(task, [segment], text, messages, True, reward=reward, rewards={"random": reward}))
        return episodes


async def counting_session(traffic):
    """Returns a session that adds up the bytes of the bodies that it sends to each port, and of all the replies."""

    async def sent(_session, _context, params):
        traffic[params.url.port] += len(params.chunk)

    async def received(_session, _context, params):
        traffic["replies"] += len(params.chunk)

    trace = aiohttp.TraceConfig()
    trace.on_request_chunk_sent.append(sent)
    trace.on_response_chunk_received.append(received)
    return aiohttp.ClientSession(trace_configs=[trace])


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(cluster, config, trainer, rollout_worker, traffic, size, idle_bytes):
    traffic.clear()
    tokens = size * TOKENS
    with RunFolder(config.model_copy(update={"out": f"{config.out}-{size}"}), None) as folder:
        began = time.process_time()
        cluster.run(take_step(config, trainer, rollout_worker, size // SAMPLES, folder))
        cpu_s, memory = time.process_time() - began, peak_bytes() - idle_bytes
        [metrics] = folder.rows("metrics")
        assert metrics["logprob_gap/max"] == 0 == metrics["drift/sampling"] and metrics["grad_norm"] > 0
        assert sum(len(row["versions"]) for row in folder.rows("rollouts")) == size * (TOKENS - PROMPT)
    replies, requests = traffic.pop("replies"), traffic.total()
    own_tokens = tokens * config.trainer.tp * config.trainer.pp / config.trainer.ranks
    print(
        f"{size:,} trajectories, for each token: {max(traffic.values()) / own_tokens:.1f} bytes to a rank that takes "
        f"it, {requests / tokens:.1f} to all ranks, {replies / tokens:.1f} in replies; {cpu_s / tokens * 1e6:.3f} µs "
        f"of the controller's CPU; {memory / tokens:.1f} bytes of its peak memory ({memory / 1e6:,.0f} MB)"
    )


def main(overrides):
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Nursery(RandomGroups)) as nursery,
        Cluster(scratch) as cluster,
    ):
        config = config_from_dict(SETTINGS | {"out": str(Path(scratch, "run"))}, overrides)
        rollout_worker, traffic = cluster.run(nursery.fork("rollout")), Counter()
        start_ranks(cluster, config)
        session = cluster.run(counting_session(traffic))
        clients = [rpc.Client(session, name, each.url, cluster.token) for name, each in cluster.clients.items()]
        trainer, idle_bytes = TrainerClient(clients, config.trainer), peak_bytes()
        try:
            for size in SIZES:
                measure(cluster, config, trainer, rollout_worker, traffic, size, idle_bytes)
        finally:
            cluster.run(session.close())


if __name__ == "__main__":
    main(sys.argv[1:])
