"""What is particular to vLLM. test_contract.py has what it shares with the other engines."""

import asyncio
from typing import Any

import pytest
import torch
import transformers

from pitstop import rpc
from pitstop.config.schema import EngineConfig
from pitstop.engines.common.translate import flags_of
from pitstop.engines.vllm.adapter import VLLM
from pitstop.errors import InputError, WorkerError
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher
from pitstop.refit.publisher.server import stage_replica
from tests.support.cluster import VLLM_PYTHON, Cluster
from tests.support.models import logprobs_of, random_model

PROMPT = list(range(40, 110))
REQUEST = GenerateRequest(PROMPT, [5, 6, 7], SamplingParams(max_tokens=8, temperature=0.7))


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs")) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def replica(cluster, model_folder):
    return cluster.run(cluster.replica("vllm", model_folder("qwen2", seed=1), VLLM_PYTHON, tp=2, colocated=True))


@pytest.fixture
def following(cluster, replica):
    """A model that the replica serves as version 1, and its publisher."""
    model = random_model("qwen2", seed=2)
    with Publisher(model, "shm") as publisher:
        cluster.run(replica.attach(publisher.address))
        cluster.run(replica.refit(publisher.publish()))
        yield model, publisher


def assert_sampled_from(model, version, samples):
    assert len(samples) == len(REQUEST.seeds)
    for sample in samples:
        assert sample.versions.tolist() == [version] * REQUEST.params.max_tokens
        expected = logprobs_of(model, PROMPT, sample.tokens, REQUEST.params.temperature)
        assert (expected - torch.tensor(sample.logprobs)).abs().max() < 1e-3


@pytest.mark.slow
def test_after_a_release_nothing_is_sampled_until_a_commit(cluster, replica, following):
    (model, publisher), engine, client = following, replica.engine, cluster.clients[replica.name]

    async def release_with_a_request_waiting():
        await engine.release(30)
        waiting = asyncio.ensure_future(engine.generate(REQUEST))
        await client.call_json("/weight_checker", {"action": "reset"}, Any, 30)  # a CPU keeps what a GPU would lose
        await engine.restore(30)
        for route in ("/resume", "/wake_up"):
            with pytest.raises(WorkerError, match="not whole"):
                await client.call_json(route, None, Any, 30)
        assert not (await asyncio.wait([waiting], timeout=1))[0]
        await replica.refit(publisher.publish())
        return await waiting

    cluster.run(replica.attach(publisher.address))
    assert_sampled_from(model, 2, cluster.run(release_with_a_request_waiting()))


@pytest.mark.slow
def test_one_rank_that_fails_holds_back_the_other_and_spoils_no_later_call(cluster, replica, following):
    (model, publisher), engine = following, replica.engine
    model.load_state_dict(random_model("qwen2", seed=3).state_dict())
    cluster.run(stage_replica(publisher.address, replica.name, 1, publisher.publish(), 30))  # rank 0 alone

    with pytest.raises(WorkerError, match=r"another rank of this replica failed; .*; version 2 is not staged"):
        cluster.run(engine.commit(2, 30))
    assert_sampled_from(random_model("qwen2", seed=2), 1, cluster.run(engine.generate(REQUEST)))

    cluster.run(stage_replica(publisher.address, replica.name, 2, 2, 30))
    cluster.run(engine.commit(2, 30))
    assert_sampled_from(model, 2, cluster.run(engine.generate(REQUEST)))


@pytest.mark.slow
def test_a_larger_model_is_refused_and_not_cut_to_size(cluster, replica, following):
    with (
        Publisher(random_model("qwen2", intermediate_size=192), "shm") as larger,
        pytest.raises(WorkerError, match=r"mlp\.gate_proj\.weight \[192, 64\].*this server's is \[96, 64\]"),
    ):
        cluster.run(replica.attach(larger.address))
    assert_sampled_from(following[0], 1, cluster.run(replica.engine.generate(REQUEST)))


@pytest.mark.slow
def test_seeds_repeat_a_group_whose_samples_differ(cluster, replica, following):
    first, again = (cluster.run(replica.engine.generate(REQUEST)) for _ in range(2))
    assert [sample.tokens.tolist() for sample in first] == [sample.tokens.tolist() for sample in again]
    assert len({tuple(sample.tokens) for sample in first}) == len(first)
    greedy = cluster.run(replica.engine.generate(GenerateRequest(PROMPT, [0, 1], SamplingParams(4, 0))))
    assert len(greedy) == 2 and greedy[0].tokens.tolist() == greedy[1].tokens.tolist()


@pytest.mark.slow
def test_the_development_routes_need_the_token(cluster, replica, following):
    stranger = rpc.Client(cluster.session, "engine", cluster.clients[replica.name].url, "")
    for route in ("/weight_checker", "/collective_rpc", "/sleep", "/update_weight_version", "/pitstop/release"):
        with pytest.raises(WorkerError, match="refused the token"):
            cluster.run(stranger.call_json(route, {"action": "reset", "new_version": "9"}, Any, 30))
    assert_sampled_from(following[0], 1, cluster.run(replica.engine.generate(REQUEST)))


@pytest.mark.slow
def test_a_server_without_the_routes_is_told_what_to_install(cluster, model_folder):
    other = cluster.run(cluster.replica("builtin", model_folder()))
    with pytest.raises(WorkerError, match=r"install Pitstop beside vllm==0\.33\.0"):
        cluster.run(VLLM(cluster.clients[other.name], 30).info())


@pytest.mark.slow
def test_a_server_that_may_not_load_the_plugin_does_not_start(cluster, model_folder, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "cpu_rig")
    with pytest.raises(WorkerError, match="keep pitstop in VLLM_PLUGINS"):
        cluster.run(cluster.replica("vllm", model_folder(), VLLM_PYTHON))


@pytest.mark.parametrize(
    ("settings", "model", "message"),
    [
        ({"args": {"tensor_parallel_size": 2}}, {}, "cannot set --tensor-parallel-size; use engine.tp"),
        ({"args": ["--logprobs_mode=raw_logprobs"]}, {}, "cannot set --logprobs-mode"),
        ({"args": ["-q", "fp8"]}, {}, "use engine.quantization"),
        ({"quantization": "fp8", "args": {"load_format": "sharded_state"}}, {}, "load_format of auto or dummy"),
        ({}, {"quantization_config": {"quant_method": "fp8"}}, "quantised"),
        ({"tp": 3}, {}, "does not divide 32 heads"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_a_start(settings, model, message):
    with pytest.raises(InputError, match=message):
        VLLM.check(EngineConfig(backend="vllm", **settings), transformers.LlamaConfig(**model))


def test_a_temperature_that_vllm_would_raise_is_refused():
    engine = VLLM(rpc.Client(None, "engine", "unused", ""), 1)
    with pytest.raises(InputError, match=r"temperature 0\.005; use 0\.01"):
        asyncio.run(engine.generate(GenerateRequest(PROMPT, [0], SamplingParams(1, 0.005))))


def test_false_turns_a_switch_off_where_the_engine_has_a_flag_for_that():
    args = {"enable_prefix_caching": False, "enforce_eager": True, "hf_overrides": {"a": 1}}
    on = ["--enforce-eager", "--hf-overrides", '{"a": 1}']
    assert flags_of(args) == on and flags_of(args, negate=True) == ["--no-enable-prefix-caching", *on]
