"""A running engine, and the trainers that refit it."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pitstop.loop.fleet import Fleet
from pitstop.protocols import Example, GenerateRequest, Trajectory
from tests.support.cluster import PYTHONS, Cluster, config_for
from tests.support.models import EOS, logprobs_of

TEMPERATURE = 0.7
PROMPT = list(range(40, 110))  # long enough to be worth a place in a prefix cache


class Setup(NamedTuple):
    backend: str
    tp: int
    family: str


class Source(NamedTuple):
    """A trainer and how it publishes. The layout is its settings, as in `tp=2 offload=1`."""

    backend: str
    transport: str
    layout: str = ""

    def settings(self):
        pairs = (pair.split("=") for pair in self.layout.split())
        return {key: bool(int(value)) if key == "offload" else int(value) for key, value in pairs}


@dataclass
class Rig:
    setup: Setup
    cluster: Cluster
    replica: Any

    @property
    def engine(self):
        return self.replica.engine

    def run(self, call):
        return self.cluster.run(call)

    def follow(self, address):
        self.fleet = Fleet([self.replica], timeout_s=60)
        self.run(self.fleet.attach(address))

    def generate(self, samples=4, max_tokens=12, temperature=TEMPERATURE, stop_tokens=(EOS,)):
        request = GenerateRequest(PROMPT, list(range(samples)), max_tokens, temperature, list(stop_tokens))
        return self.engine.generate(request)

    def post(self, route, **body):
        return self.run(self.cluster.clients[self.replica.name].call(route, body, Any, 120))


@dataclass
class Trainer:
    """It goes on training from one test to the next, so each engine meets weights that it has never had."""

    run: Any
    ranks: Any
    folder: Any
    versions: Any = field(default_factory=itertools.count)

    def publish(self):
        """Returns the version, and a folder in which it is saved."""
        saved = self.folder / str(version := next(self.versions))
        self.run(self.ranks.save(saved))
        self.run(self.ranks.publish(version))
        return version, saved

    def learn(self, samples, version):
        """Takes a step, and returns the logprob gap."""
        examples = [Example(Trajectory.of(PROMPT, sample), index % 3 - 1.0) for index, sample in enumerate(samples)]
        measured = self.run(self.ranks.accumulate(examples, version))
        assert self.run(self.ranks.update(lr=3e-3)) > 0
        return measured


def start_trainer(cluster, source, model, folder):
    config = config_for(
        model,
        rollout={"temperature": TEMPERATURE},
        trainer={"backend": source.backend, "python": PYTHONS.get(source.backend)} | source.settings(),
        refit={"transport": source.transport, "delta": "off", "bucket_mb": 0.05, "folder": str(folder / "published")},
    )
    return Trainer(cluster.run, cluster.run(cluster.trainer(config)), folder)


def gap(model, sample, temperature=TEMPERATURE):
    """Between each of a sample's logprobs and what plain transformers gives."""
    with torch.no_grad():
        return (logprobs_of(model, PROMPT, sample.tokens, temperature) - torch.tensor(sample.logprobs)).abs()
