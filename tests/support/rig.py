"""A running engine, and the trainers that refit it."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from pitstop.config.schema import EngineConfig
from pitstop.controller.logprob_check import Gap
from pitstop.messages import GenerateRequest, LossSpec, SamplingParams
from pitstop.trajectory import Example, Trajectory
from tests.support.cluster import PYTHONS, Cluster, config_for
from tests.support.models import EOS, logprobs_of

TEMPERATURE = 0.7
PROMPT = list(range(40, 110))  # long enough to be worth a place in a prefix cache
# So that several servers fit on one GPU, and start quickly with CUDA graphs.
SMALL_ON_GPU = {
    "vllm": {
        **{"kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.03, "max_model_len": 256, "max_num_seqs": 4},
        "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        "gdn_prefill_backend": "triton",  # FlashInfer may be missing
    },
    "sglang": {"max_total_tokens": 4096, "max_running_requests": 4, "context_length": 256, "max_mamba_cache_size": 32},
}


class Setup(NamedTuple):
    """Names an engine, its tensor-parallel size, its model's family and any expert-parallel size."""

    backend: str
    tp: int
    family: str
    ep: int | None = None

    @property
    def layout(self):
        return EngineConfig(tp=self.tp, ep=self.ep or 1).layout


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
    """Lets a plain test call one running replica."""

    setup: Setup
    cluster: Cluster
    replica: Any

    @property
    def engine(self):
        return self.replica.engine

    def run(self, call):
        return self.cluster.run(call)

    def follow(self, address):
        self.run(self.replica.attach(address))

    def generate(self, samples=4, max_tokens=12, temperature=TEMPERATURE, stop_tokens=(EOS,)):
        request = GenerateRequest(
            PROMPT, list(range(samples)), SamplingParams(max_tokens, temperature, tuple(stop_tokens))
        )
        return self.engine.generate(request)

    def post(self, route, **body):
        return self.run(self.cluster.clients[self.replica.name].call_json(route, body, Any, 120))

    def checksums(self):
        """Returns the engine's own checksums of its weights, if it has such."""
        if self.setup.backend == "sglang":
            return [rank["checksums"] for rank in self.post("/weights_checker", action="checksum")["ranks"]]
        return self.post("/weight_checker", action="checksum")["checksums"] if self.setup.backend == "vllm" else None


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
        return learn(self.run, self.ranks, [Trajectory.of(PROMPT, sample) for sample in samples], version)


def learn(run, ranks, trajectories, version, temperature=TEMPERATURE):
    weight = 1 / sum(trajectory.sampled_count for trajectory in trajectories)
    examples = [Example([trajectory], weight, index % 3 - 1.0) for index, trajectory in enumerate(trajectories)]
    pairs = zip(run(ranks.forward_backward(examples, LossSpec(temperature=temperature))), trajectories, strict=True)
    assert run(ranks.optim_step(lr=3e-3)) > 0
    return sum((Gap.of(ours, t.logprobs, t.versions, version) for ours, t in pairs), Gap())


def start_trainer(cluster, source, model, folder):
    config = config_for(
        model,
        trainer={"backend": source.backend, "python": PYTHONS.get(source.backend)} | source.settings(),
        refit={"transport": source.transport, "delta": "off", "bucket_mb": 0.05, "folder": str(folder / "published")},
    )
    return Trainer(cluster.run, cluster.run(cluster.trainer(config)), folder)


def gap(model, sample, temperature=TEMPERATURE):
    """Between each of a sample's logprobs and what plain transformers gives."""
    with torch.no_grad():
        return (logprobs_of(model, PROMPT, sample.tokens, temperature) - torch.tensor(sample.logprobs)).abs()
