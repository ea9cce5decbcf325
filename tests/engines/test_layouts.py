"""Replicas of vLLM and SGLang with expert and data parallelism. On a GPU, all the ranks of one share the card."""

import asyncio
import itertools
import socket
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import pytest
import torch
import torch.distributed as dist

from pitstop.backends import find_backend
from pitstop.concurrency import together
from pitstop.config.layout import ReplicaLayout
from pitstop.errors import WorkerError
from pitstop.messages import EngineSpec, GenerateRequest, SamplingParams, ScoreRequest
from pitstop.refit import Publisher, RefitError
from pitstop.refit.publisher.server import StageCoordinator, stage_replica
from tests.support import one_gpu
from tests.support.cluster import PYTHONS, Cluster
from tests.support.fp8 import ALIGNED_EXPERTS
from tests.support.in_flight import keep_refitting, kept_logprobs, switches
from tests.support.models import byte_tokenizer, load, logprobs_of, random_model, save_model
from tests.support.planted import verify, with_tensors
from tests.support.rig import PROMPT, TEMPERATURE, Rig, Setup, gap

pytestmark = pytest.mark.slow
SIZES = {
    "head_dim": 64,
    "hidden_size": 128,
    "num_key_value_heads": 4,
    "initializer_range": 0.07,
}  # which a GPU's kernels take
FP8_SIZES = ALIGNED_EXPERTS | {"initializer_range": 0.05, "moe_intermediate_size": 256}
CASES = {
    "ep": ("qwen3_moe", ReplicaLayout(tp=2, ep=2), {}),
    "dp": ("qwen3_moe", ReplicaLayout(dp=2), {}),
    "both": ("qwen3_moe", ReplicaLayout(dp=2, ep=2), {}),
    "dense": ("qwen3", ReplicaLayout(dp=2), {}),
    "four": ("qwen3_moe", ReplicaLayout(tp=2, dp=2, ep=4), {}),
    "overlap": ("qwen3_moe", ReplicaLayout(dp=2, ep=2), {}),  # with a pass in flight, as on a GPU
    "nodes": ("qwen3_moe", ReplicaLayout(dp=2, ep=2), {"nodes": 2}),
    "mla": ("deepseek_v3", ReplicaLayout(dp=2, ep=2), {}),
    "stacked": ("gpt_oss", ReplicaLayout(dp=2, ep=2), {}),  # whose checkpoint has one tensor for all experts
    "hybrid": ("qwen3_5_moe", ReplicaLayout(dp=2, ep=2), {}),
    "fp8": ("qwen3_moe", ReplicaLayout(dp=2, ep=2), {"quantization": "fp8"}),
}
MARKS = {"cpu": [pytest.mark.all], "cuda": [pytest.mark.gpu]}
IN_CI = ("vllm", "both", "cpu")
REPLICAS = [
    pytest.param(each, id="-".join(each), marks=[] if each == IN_CI else MARKS[each[2]])
    for each in itertools.product(("vllm", "sglang"), CASES, MARKS)
    if each[1:] not in (("nodes", "cuda"), ("overlap", "cuda"), ("hybrid", "cpu")) and each[:2] != ("sglang", "stacked")
]


@pytest.fixture(scope="module", params=REPLICAS)
def rig(request, tmp_path_factory):
    """Starts a replica on the model of seed 0, and gives it a publisher of the model `rig.served`."""
    backend, case, device = request.param
    family, layout, spec = CASES[case]
    fp8 = spec.get("quantization")
    dtype = "bfloat16" if fp8 or device == "cuda" else "float32"
    sizes = FP8_SIZES if fp8 else SIZES if family in ("qwen3", "qwen3_moe") else {}
    models = [random_model(family, seed, **sizes).to(getattr(torch, dtype)).float() for seed in range(3)]
    folder = save_model(tmp_path_factory.mktemp("model"), family, **sizes)
    models[0].save_pretrained(folder)
    served = load(folder).to(device)
    with (
        pytest.MonkeyPatch.context() as patch,
        Cluster(tmp_path_factory.mktemp("logs")) as cluster,
        Publisher(served, dtype=getattr(torch, dtype), quantization=fp8, delta="off") as publisher,
    ):
        if case == "overlap":
            patch.setenv(f"{backend.upper()}_RIG_OVERLAP", "1")
        spec = spec | (one_gpu.spec_for(backend, patch) if device == "cuda" else {"python": PYTHONS[backend]})
        replica = cluster.run(start(cluster, backend, model=folder, dtype=dtype, **asdict(layout), **spec))
        rig = Rig(Setup(backend, layout.tp, family), cluster, replica)
        rig.layout, rig.folder, rig.models, rig.served, rig.publisher = layout, folder, models, served, publisher
        rig.tolerance = 0.2 if fp8 else 0.05 if dtype == "bfloat16" else 1e-4  # of a mean gap; other weights give 1
        rig.loaded, rig.first = checksums(rig), rig.run(rig.generate(samples=2, temperature=2.0))
        rig.follow(publisher.address)
        yield rig


async def start(cluster, backend, python=None, **spec):
    """Starts a replica. Its nodes, if it has several, are all this machine."""
    others = []
    if spec.get("nodes"):
        listener = socket.create_server(("127.0.0.1", 0))
        host, port = listener.getsockname()
        cluster.store = dist.TCPStore(
            host, port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        spec["rendezvous"], module = f"tcp://{host}:{port}", find_backend("engine", backend).module
        others = [cluster._start("node", python, module, EngineSpec(node=1, **spec))]
    return (await together([cluster.replica(backend, python=python, **spec), *others]))[0]


def checksums(rig):
    """Returns the engine's own checksum of each tensor of each rank."""
    if rig.setup.backend == "vllm":
        return rig.post("/weight_checker", action="checksum")["checksums"]
    ranks = rig.post("/weights_checker", action="raw_checksum")["ranks"]
    return {f"{index}.{name}": each for index, rank in enumerate(ranks) for name, each in rank["checksums"].items()}


def publish(rig, seed):
    rig.served.load_state_dict(rig.models[seed].state_dict())
    return rig.publisher.publish()


def assert_serves(rig, samples, seed, version):
    assert {each for sample in samples for each in sample.versions} == {version}
    assert torch.cat([gap(rig.models[seed], sample) for sample in samples]).mean() < rig.tolerance


@pytest.mark.parametrize("mode", ["recompute", "keep"])
def test_requests_go_on_through_refits_with_the_logprobs_of_each_tokens_version(rig, mode):
    if (mode, rig.setup.family) == ("keep", "qwen3_5_moe"):
        pytest.skip("the reference cannot carry its recurrent state from one version to the next")
    refitting = keep_refitting(rig.replica, rig.publisher, rig.served, rig.models, [mode] * 3, max_tokens=24)
    by_version, done = rig.run(refitting)
    gaps = []
    for prompt, sample in done:
        if mode == "keep":
            expected = kept_logprobs(by_version, prompt, sample)
        else:
            each = {
                v: logprobs_of(by_version[v], prompt, sample.tokens, TEMPERATURE).detach() for *_, v in sample.spans
            }
            expected = np.concatenate([each[version][start:stop] for start, stop, version in sample.spans])
        gaps += [np.abs(expected - sample.logprobs)[start:stop] for start, stop, _ in sample.spans]
    crossed, mean = sum(bool(switches(sample)) for _, sample in done), np.concatenate(gaps).mean()
    print(f"{crossed} of {len(done)} samples crossed a refit; the gap is {mean:.2g} on average")
    assert crossed and mean < rig.tolerance
    worst = max((span for span in gaps if len(span) > 3), key=np.mean)
    print(f"the gaps of the worst span are {worst.round(2)}")
    assert worst.mean() < 6 * rig.tolerance


def test_each_rank_receives_only_its_experts_and_holds_the_bits_that_the_engine_would_load(rig, monkeypatch):
    results, collect = [], StageCoordinator._collect
    monkeypatch.setattr(StageCoordinator, "_collect", lambda *given: results.append(collect(*given)) or results[-1])
    rig.run(rig.replica.refit(publish(rig, 1)))
    other, staged = checksums(rig), results[0]
    written = [name for name in other if name.endswith(("weight", "scale_inv"))]
    assert sum("experts.w2_weight" in name for name in written) >= rig.layout.ranks * (rig.setup.family != "qwen3")
    assert all(other[name] != rig.loaded[name] for name in written if name.endswith("weight"))
    rig.run(rig.replica.refit(publish(rig, 0)))
    assert checksums(rig) == rig.loaded and len(staged) == rig.replica.info.ranks == rig.layout.ranks

    size = getattr(torch, rig.replica.info.dtype).itemsize
    widths = {
        name: 1 if rig.replica.info.quantization and "_proj" in name else size for name in rig.served.state_dict()
    }
    sizes = {
        name: weight.numel() * widths[name] for name, weight in rig.served.state_dict().items() if "visual" not in name
    }
    whole, experts = sum(sizes.values()), sum(nbytes for name, nbytes in sizes.items() if ".experts." in name)
    planned = rig.layout.weight_bytes(whole, experts)
    print(f"of {whole} bytes, {experts} in experts, the ranks took {[rank.bytes for rank in staged]}; plan: {planned}")
    for rank in staged:
        # SGLang splits the head and any dense MLP over all groups too, so it takes less. Padding is not sent.
        assert (0.94 if rig.setup.backend == "vllm" else 0.6) < rank.bytes / planned < 1.06
        skipped = {name.split(".")[5] for name in rank.unused if ".experts." in name}
        assert rig.setup.family != "qwen3_moe" or len(skipped) == 4 - 4 // rig.layout.ep


def test_no_rank_commits_unless_all_have_staged_and_none_serves_after_a_release(rig):
    serving = publish(rig, 1)
    rig.run(rig.replica.refit(serving))

    async def commit_under_load():
        generating = asyncio.ensure_future(rig.generate())
        with suppress(RefitError):  # that these ranks leave some experts out
            await stage_replica(rig.publisher.address, rig.replica.name, rig.layout.ranks - 1, serving + 1, 30)
        with pytest.raises(WorkerError, match="is not staged"):
            await rig.engine.commit(serving + 1, 30)
        return await generating + await rig.generate()

    async def ask_while_released():
        await rig.replica.release()
        before, waiting = await rig.engine.progress(), asyncio.ensure_future(rig.generate())
        assert not (await asyncio.wait([waiting], timeout=0.5))[0] and await rig.engine.progress() == before
        await rig.replica.refit(publish(rig, 2))
        samples = await waiting
        assert await rig.engine.progress() > before
        return samples

    publish(rig, 2)
    assert_serves(rig, rig.run(commit_under_load()), 1, serving)
    assert_serves(rig, rig.run(ask_while_released()), 2, serving + 2)


def test_every_group_draws_its_own_samples_stops_at_strings_and_scores(rig):
    rig.run(rig.replica.refit(publish(rig, 1)))
    letters, tokenizer = tuple("abcdefghijklmnopqrstuvwxyz"), byte_tokenizer()
    for sample in rig.run(rig.engine.generate(GenerateRequest(PROMPT, range(4), SamplingParams(200, stop=letters)))):
        found = [token in letters for token in tokenizer.convert_ids_to_tokens(sample.tokens.tolist())]
        assert sample.stopped and not any(found[:-1])
    continuations = [[5, 6, 7, 8], [9, 10], list(range(100, 130))]
    scores = rig.run(rig.engine.score(ScoreRequest(PROMPT, continuations)))
    expected = torch.cat([logprobs_of(rig.models[1], PROMPT, tokens) for tokens in continuations]).detach()
    assert np.abs(np.concatenate(scores) - expected.numpy()).mean() < rig.tolerance
    assert len({tuple(sample.tokens) for sample in rig.first}) == len(rig.first)


@pytest.mark.all
def test_verify_reads_every_rank(rig, tmp_path):
    if rig.setup.family not in ("qwen3", "qwen3_moe"):
        pytest.skip("its last expert has another name")
    rig.run(rig.replica.refit(publish(rig, 0)))
    assert verify(rig.folder, "--at", rig.replica.url, token=rig.cluster.token).code == 0
    name = f"model.layers.1.mlp.{'' if rig.setup.family == 'qwen3' else 'experts.3.'}down_proj.weight"
    other = with_tensors(rig.folder, tmp_path / "other", lambda tensors: tensors[name][-1, -1].add_(1))
    verdict = verify(other, "--at", rig.replica.url, token=rig.cluster.token)
    assert "weights" in verdict.differing and f"{name} on rank" in verdict.said
    assert f"on rank {rig.layout.ranks - 1}" in verdict.said or "on ranks 0, 1" in verdict.said
