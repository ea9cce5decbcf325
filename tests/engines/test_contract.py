"""Every engine, started from scrambled weights and refitted by two real FSDP2 ranks."""

import asyncio
import os
import shutil
from dataclasses import dataclass
from typing import Any

import psutil
import pytest
import torch
from safetensors.torch import load_file

from pitstop import rpc
from pitstop.errors import WorkerError
from pitstop.loop.fleet import Fleet
from pitstop.protocols import Example, GenerateRequest, Trajectory
from pitstop.refit import Publisher, RefitError
from pitstop.refit.switchboard import stage_replica
from tests.support.cluster import SGLANG_PYTHON, VLLM_PYTHON, Cluster, config_for
from tests.support.models import EOS, VOCABULARY, load, logprobs_of, random_model

pytestmark = pytest.mark.slow
TEMPERATURE = 0.7
PROMPT = list(range(40, 110))  # long enough to be worth a place in a prefix cache
SETUPS = [
    ("builtin", 1, "llama", "shm"),
    ("builtin", 1, "qwen3_moe", "nixl"),
    ("sglang", 1, "llama", "nixl"),
    ("sglang", 2, "qwen2", "nixl"),
    ("sglang", 2, "qwen3_moe", "shm"),
    ("vllm", 1, "llama", "shm"),
    ("vllm", 2, "qwen3_moe", "nixl"),
]


@dataclass
class Rig:
    backend: str
    family: str
    transport: str
    folder: str
    cluster: Cluster
    replica: Any
    trainer: Any
    version: int = 0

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


@pytest.fixture(scope="module", params=SETUPS, ids=lambda setup: "{}-tp{}-{}-{}".format(*setup))
def rig(request, model_folder, tmp_path_factory):
    backend, tp, family, transport = request.param
    python = {"sglang": SGLANG_PYTHON, "vllm": VLLM_PYTHON}.get(backend)
    assert python is None or shutil.which(python), "run `make engines` first"
    config = config_for(
        model_folder(family),
        rollout={"temperature": TEMPERATURE},
        trainer={"ranks": 2},
        refit={"transport": transport, "bucket_mb": 0.02},
    )
    with Cluster(tmp_path_factory.mktemp("logs")) as cluster:
        starting = [cluster.replica(backend, model_folder(family, seed=1), python, tp=tp), cluster.trainer(config)]
        yield Rig(backend, family, transport, config.model, cluster, *cluster.run(rpc.together(starting)))


def gap(model, sample, temperature=TEMPERATURE):
    with torch.no_grad():
        return (logprobs_of(model, PROMPT, sample.tokens, temperature) - torch.tensor(sample.logprobs)).abs()


def sglang_checksums(rig):
    return [rank["checksums"] for rank in rig.post("/weights_checker", action="checksum")["ranks"]]


def assert_vllm_loads_the_same_bits(rig, folder):
    refitted = rig.post("/weight_checker", action="checksum")["checksums"]
    rig.post("/weight_checker", action="reset")
    assert not rig.post("/weight_checker", action="compare", baseline=refitted)["match"]
    rig.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})
    assert rig.post("/weight_checker", action="compare", baseline=refitted)["mismatches"] == []
    rig.post("/weight_checker", action="reset")  # so that the next refit must write everything


def test_two_trainer_ranks_refit_the_engine_from_scrambled_weights(rig, tmp_path):
    assert max(gap(load(rig.folder), sample).max() for sample in rig.run(rig.generate())) > 0.1
    rig.follow(rig.run(rig.trainer.address()))
    earlier = None
    for version in range(4):
        if rig.backend == "sglang":  # this scrambles padding too
            rig.post("/weights_checker", action="reset_tensors")
        rig.run(rig.trainer.publish(version))
        refit = rig.run(rig.fleet.refit(version))
        samples = rig.run(rig.generate(samples=5))
        rig.run(rig.trainer.save(tmp_path / str(version)))
        trained = load(tmp_path / str(version))

        # Every version is asked the same prompt, so a prefix cache that outlived its weights would show here.
        for sample in samples:
            assert sample.versions == [version] * len(sample.tokens) and max(sample.tokens) < VOCABULARY
            assert gap(trained, sample).max() < 1e-3
        assert earlier is None or max(gap(earlier, sample).max() for sample in samples) > 0.05
        model_bytes = sum(parameter.nbytes for parameter in trained.parameters())
        assert refit.transport == rig.transport and refit.bytes >= model_bytes
        # Unless the loader must have whole tensors, the ranks of a replica take the model once between them.
        native = "go whole through" in (rig.cluster.logs / f"{rig.replica.name}.log").read_text()
        assert native == (rig.family == "qwen2") == (refit.bytes > 1.03 * model_bytes)

        if rig.backend == "sglang":
            refitted = sglang_checksums(rig)
            rig.post("/weights_checker", action="reset_tensors")
            assert sglang_checksums(rig) != refitted
            rig.post("/update_weights_from_disk", model_path=str(tmp_path / str(version)))
            assert sglang_checksums(rig) == refitted and len(refitted) == rig.replica.info.ranks
            rig.run(rig.generate())  # fills the cache that the native load has flushed
        if rig.backend == "vllm":
            assert_vllm_loads_the_same_bits(rig, tmp_path / str(version))

        examples = [Example(Trajectory.of(PROMPT, sample), index - 2.0) for index, sample in enumerate(samples)]
        measured = rig.run(rig.trainer.accumulate(examples, version))
        assert measured.tokens == sum(len(sample.tokens) for sample in samples) and measured.max < 1e-3
        assert rig.run(rig.trainer.update(lr=3e-3)) > 0
        earlier = trained


@pytest.fixture
def served(rig):
    """A model of this process that the engine serves. Each use is a new trainer for a server that had another."""
    model = random_model(rig.family, seed=2)
    with Publisher(model, rig.transport) as rig.publisher:
        rig.follow(rig.publisher.address)
        rig.run(rig.fleet.refit(rig.publisher.publish()))
        yield model


def test_temperature_zero_is_greedy_and_a_stop_token_ends_the_sample(rig, served):
    [greedy] = rig.run(rig.generate(samples=1, temperature=0))
    expected = served.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)[0, len(PROMPT) :].tolist()
    assert greedy.tokens == expected and greedy.stopped == (expected[-1] == EOS)

    stop = expected[len(expected) // 2 - 1]
    [stopped] = rig.run(rig.generate(samples=1, temperature=0, stop_tokens=[stop]))
    assert stopped.stopped and stopped.tokens == expected[: expected.index(stop) + 1]


def test_requests_in_flight_go_on_under_the_new_weights_and_label_each_token(rig, served):
    models = {1: random_model(rig.family, seed=2)}

    async def refit_while_generating():
        generating = asyncio.ensure_future(rig.generate(samples=8, max_tokens=200))
        while not generating.done():
            await asyncio.sleep(0.1)
            fresh = random_model(rig.family, seed=len(models) + 2)
            served.load_state_dict(fresh.state_dict())
            models[version := rig.publisher.publish()] = fresh
            await rig.fleet.refit(version)
        return await generating

    samples = rig.run(refit_while_generating())
    assert any(len(set(sample.versions)) > 1 for sample in samples)
    for sample in samples:
        for version in set(sample.versions):
            assert gap(models[version], sample)[torch.tensor(sample.versions) == version].max() < 1e-3


def test_a_commit_of_a_version_that_is_not_staged_leaves_the_old_one_serving(rig, served):
    async def commit_unstaged():
        async with rig.fleet._paused(rig.replica):
            await rig.engine.commit(2, 30)

    with pytest.raises(WorkerError, match="version 2 is not staged"):
        rig.run(commit_unstaged())
    for sample in rig.run(rig.generate()):
        assert set(sample.versions) == {1} and gap(served, sample).max() < 1e-3


def test_missing_and_surplus_tensors_are_refused_by_name(rig, served):
    tensors = load_file(f"{rig.folder}/model.safetensors")
    refusal = r"(no place for the trainer's|loader failed at) model\.layers\.0\.surplus\.weight"
    with (
        Publisher(tensors | {"model.layers.0.surplus.weight": torch.ones(2)}, rig.transport) as publisher,
        pytest.raises((RefitError, WorkerError), match=refusal),
    ):
        rig.follow(publisher.address)  # a loader that is strict refuses here already
        rig.run(rig.fleet.refit(publisher.publish()))

    del tensors["model.layers.1.self_attn.k_proj.weight"]
    with (
        Publisher(tensors, rig.transport) as publisher,
        pytest.raises(WorkerError, match=r"layers\.1\.self_attn\.q?kv?_proj"),
    ):
        rig.follow(publisher.address)
    assert max(gap(served, sample).max() for sample in rig.run(rig.generate())) < 1e-3


def test_a_rank_that_is_not_attached_is_named(rig, served):
    with pytest.raises(RefitError, match=f"{rig.replica.name} rank {rig.replica.info.ranks} is not attached"):
        rig.run(stage_replica(rig.publisher.address, rig.replica.name, rig.replica.info.ranks + 1, 1, 5))


def test_calls_need_the_token_and_ignore_proxies(rig, served, monkeypatch):
    stranger = type(rig.engine)(
        rpc.Client(rig.cluster.session, "engine", rig.cluster.clients[rig.replica.name].url, "guess"), 30
    )
    for call in (stranger.pause(30), stranger.generate(GenerateRequest(PROMPT, [0], 1, 1.0))):
        with pytest.raises(WorkerError, match="refused the token"):
            rig.run(call)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    assert len(rig.run(rig.generate())) == 4


def test_workers_listen_on_loopback_and_keep_the_token_out_of_sight(rig):
    workers = psutil.Process(os.getpid()).children(recursive=True)
    listening = {c.laddr.ip for worker in workers for c in worker.net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}
    assert not any(rig.cluster.token in " ".join(worker.cmdline()) for worker in workers)
    assert not any(rig.cluster.token in log.read_text() for log in rig.cluster.logs.glob("*.log"))
