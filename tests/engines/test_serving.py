"""The engines built on engines/serving, as real servers: mixed batches, and giving up their memory."""

import asyncio
import re
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch

from pitstop.concurrency import together
from pitstop.engines.serving.rank_weights import RankWeights
from pitstop.errors import WorkerError
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher
from pitstop.refit.publisher.server import stage_replica
from pitstop.trajectory import Trajectory
from tests.support.cluster import MEGATRON_PYTHON, Cluster, config_for
from tests.support.models import VOCABULARY, load, logprobs_of, random_model
from tests.support.rig import learn

TEMPERATURE = 1.5  # high, so that padding would be sampled if it could be
SETUPS = [
    pytest.param(("builtin", None, "llama", {}), id="builtin"),
    pytest.param(("megatron", MEGATRON_PYTHON, "llama", {"tp": 2}), id="megatron-tp2"),
    pytest.param(("builtin", None, "llama", {"gpus": [0]}), id="builtin-gpu", marks=pytest.mark.gpu),
    *(
        pytest.param(
            ("megatron", sys.executable, family, {"gpus": [0]}), id=f"megatron-gpu-{family}", marks=pytest.mark.gpu
        )
        for family in ("llama", "qwen3_moe")
    ),
]


@pytest.fixture(scope="module", params=SETUPS)
def rig(request, model_folder, tmp_path_factory):
    backend, python, family, spec = request.param
    if python == sys.executable:
        pytest.importorskip("megatron")
    with Cluster(tmp_path_factory.mktemp("logs")) as cluster:
        replica = cluster.run(cluster.replica(backend, model_folder(family, seed=1), python, **spec))
        device = "cuda" if "gpus" in spec else "cpu"
        yield SimpleNamespace(
            cluster=cluster,
            run=cluster.run,
            replica=replica,
            engine=replica.engine,
            family=family,
            device=device,
        )


def request(length, max_tokens):
    return GenerateRequest(list(range(length, 2 * length)), [1, 2, 3], SamplingParams(max_tokens, TEMPERATURE))


def assert_sampled_from(model, asked, samples):
    for sample in samples:
        assert len(sample.tokens) == asked.params.max_tokens and max(sample.tokens) < VOCABULARY
        expected = logprobs_of(model, asked.prompt, sample.tokens, TEMPERATURE).cpu()
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_rows_of_any_length_join_and_leave_a_batch_with_the_checkpoints_logprobs(rig, model_folder):
    asked = [request(*sizes) for sizes in [(9, 140), (3, 14), (70, 5), (1, 90), (6, 1), (100, 30)]]

    async def later(index):
        await asyncio.sleep(0.03 * (index // 2))
        return await rig.engine.generate(asked[index])

    for one, samples in zip(asked, rig.run(together(map(later, range(len(asked))))), strict=True):
        assert_sampled_from(load(model_folder(rig.family, seed=1)), one, samples)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("temperature", 1e-40, "temperature is 1e-40"),
        ("temperature", 5e-324, "temperature"),
        ("temperature", 1e300, r"temperature is 1e\+300"),
        ("temperature", -1, "temperature"),
        ("prompt", [1_000_000], "token 1000000 is outside"),
        ("prompt", [10**12], "is outside"),
        ("prompt", [10**30], "prompt"),
        ("prompt", [], "prompt has no tokens"),
        ("prompt", [0.5], "must be a list of integers"),
        ("stop_tokens", [1_000_000], "token 1000000 is outside"),
        ("stop_tokens", [1] * 5000, "stop_tokens"),
        ("seeds", [10**30], "seeds"),
        ("max_tokens", 10**6, "max_tokens"),
        ("max_tokens", 10**30, "max_tokens"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_a_request_out_of_range_gets_a_400_and_the_server_lives(rig, field, value, cause):
    async def post():
        body = {"prompt": [1], "seeds": [0], "params": {"max_tokens": 2}}
        (body if field in body else body["params"])[field] = value
        headers = {"Authorization": f"Bearer {rig.cluster.token}"}
        async with rig.cluster.session.post(f"{rig.replica.url}/generate", json=body, headers=headers) as reply:
            return reply.status, await reply.text()

    status, message = rig.run(post())
    assert status == 400 and re.search(cause, message)
    for temperature in (1e-6, 1e6):
        assert (
            len(rig.run(rig.engine.generate(GenerateRequest([1], [0], SamplingParams(2, temperature))))[0].tokens) == 2
        )


@pytest.mark.slow
def test_after_a_release_only_a_commit_brings_the_replica_back(rig):
    model, engine, asked = random_model(rig.family).to(rig.device), rig.engine, request(8, 10)

    async def release_and_refit(version):
        await engine.release(30)
        waiting = asyncio.ensure_future(engine.generate(asked))
        with pytest.raises(WorkerError, match="restore it before a commit"):
            await engine.commit(version, 30)
        await engine.restore(30)
        await stage_replica(publisher.address, rig.replica.name, rig.replica.info.ranks, version, 30)
        assert not (await asyncio.wait([waiting], timeout=0.2))[0]
        await engine.commit(version, 30)
        return await waiting

    with Publisher(model) as publisher:
        rig.run(rig.replica.attach(publisher.address))
        for seed in range(3):
            model.load_state_dict(random_model(rig.family, seed=seed + 2).state_dict())
            assert_sampled_from(model, asked, rig.run(release_and_refit(publisher.publish())))


@pytest.mark.slow
def test_a_megatron_pipeline_refits_the_engine_and_counts_each_tokens_gap_once(rig, model_folder, tmp_path):
    if rig.replica.info.ranks == 1:
        pytest.skip("once is enough")
    trainer = {"backend": "megatron", "python": MEGATRON_PYTHON, "tp": 2, "pp": 2, "micro_batch_tokens": 40}
    config = config_for(model_folder(rig.family), trainer=trainer, refit={"transport": "nixl"})
    ranks, asked = rig.run(rig.cluster.trainer(config)), request(8, 10)
    rig.run(rig.replica.attach(rig.run(ranks.address())))
    for version in range(3):
        rig.run(ranks.publish(version))
        refit = rig.run(rig.replica.refit(version))
        rig.run(ranks.save(tmp_path / str(version)))
        trained, samples = load(tmp_path / str(version)), rig.run(rig.engine.generate(asked))
        assert_sampled_from(trained, asked, samples)
        # The tied embedding travels once, its padding not at all, and each rank of the engine takes its own half.
        assert refit.bytes == pytest.approx(sum(parameter.nbytes for parameter in trained.parameters()), rel=0.03)
        gap = learn(rig.run, ranks, [Trajectory.of(asked.prompt, sample) for sample in samples], version, TEMPERATURE)
        assert gap.tokens == 30 and gap.max < 1e-3


@pytest.mark.slow
def test_a_replica_ends_when_one_of_its_ranks_dies(rig):
    if rig.replica.info.ranks == 1:
        pytest.skip("it has no other rank")
    [other] = [p for p in psutil.Process().children(recursive=True) if "pitstop.engines.megatron.rank" in p.cmdline()]
    other.kill()
    with pytest.raises(WorkerError, match="rank 1 was killed by SIGKILL"):
        rig.run(asyncio.wait_for(rig.replica.process.failure(), 30))


def test_a_release_frees_the_parameters_and_a_restore_leaves_nan_beside_the_old_buffers(model_folder):
    model = load(model_folder())
    weights, buffers = RankWeights(model, model.parameters()), [buffer.clone() for buffer in model.buffers()]
    views = [parameter.detach() for parameter in model.parameters()]
    weights.release()
    assert not weights.whole and not any(view.untyped_storage().nbytes() for view in views)
    weights.restore()
    assert not weights.whole and all(parameter.isnan().all() for parameter in model.parameters())
    assert buffers and all(map(torch.equal, buffers, model.buffers()))
