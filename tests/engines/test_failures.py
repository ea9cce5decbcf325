"""What the controller is told when a real engine raises, or cannot be refitted."""

import asyncio
import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from pitstop.concurrency import cancel
from pitstop.engines.sglang.refusals import refused_layers, refused_settings
from pitstop.engines.vllm.refusals import check_settings
from pitstop.errors import UnreachableError, WorkerError
from pitstop.launch.commands import command
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher, RefitError
from tests.support import cluster as clusters
from tests.support.cluster import PYTHONS, ROOT, Cluster
from tests.support.models import logprobs_of, random_model

REQUEST = GenerateRequest([1, 2, 3], [0], SamplingParams(2, 1.0))
FIRST_CAUSE = r"^engine-\w+ failed: FloatingPointError: the first cause\n  in strike "


@pytest.fixture
def start(tmp_path, monkeypatch, model_folder):
    """Starts a replica through tests/support/faulty_engine.py. Its cluster is `start.cluster`."""

    def faulty(*arguments, **options):
        made = command(*arguments, **options)
        return replace(made, argv=[*made.argv[:3], "tests.support.faulty_engine", *made.argv[3:]])

    def start(backend, family="llama", **spec):
        return cluster.run(cluster.replica(backend, model_folder(family), PYTHONS.get(backend), **spec))

    monkeypatch.setattr(clusters, "command", faulty)
    monkeypatch.setenv("PYTHONPATH", f"{os.environ['PYTHONPATH']}:{ROOT}")
    monkeypatch.setenv("FAULT_FILE", str(tmp_path / "fault"))
    with Cluster(tmp_path) as cluster:
        start.cluster = cluster
        yield start


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["builtin", "sglang", "vllm", "megatron"])
def test_an_engine_that_raises_at_its_start_is_reported_with_that_exception(start, tmp_path, backend):
    (tmp_path / "fault").touch()
    with pytest.raises(UnreachableError, match=FIRST_CAUSE):
        start(backend)
    assert "the first cause" in next(tmp_path.glob("*.log")).read_text()


@pytest.mark.slow
@pytest.mark.all
def test_sglang_is_reported_at_once_if_its_http_server_cannot_start(start, monkeypatch):
    monkeypatch.setenv("FAULT_HTTP", "1")
    with pytest.raises(UnreachableError, match="failed: FloatingPointError: the first cause"):
        start("sglang")


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "tp"), [("builtin", 1), ("sglang", 2), ("vllm", 2), ("megatron", 2)])
def test_an_exception_in_the_last_rank_is_reported_and_not_what_follows_from_it(start, tmp_path, backend, tp):
    replica = start(backend, tp=tp)
    (tmp_path / "fault").touch()

    async def ask_and_watch():
        asking = asyncio.ensure_future(replica.engine.generate(REQUEST))
        try:
            await asyncio.wait_for(replica.process.failure(), 100)
        finally:
            await cancel(asking)

    with pytest.raises(UnreachableError, match=FIRST_CAUSE):
        start.cluster.run(ask_and_watch())


def assert_refused_and_serving(start, replica, family, message):
    with Publisher(random_model(family)) as publisher, pytest.raises(WorkerError, match=message):
        start.cluster.run(replica.attach(publisher.address))
    assert len(start.cluster.run(replica.engine.generate(REQUEST))) == 1


@pytest.mark.slow
def test_sglang_is_refused_if_it_could_not_apply_a_hook(start, monkeypatch):
    monkeypatch.setenv("FAULT_HOOK", "continue_generation")
    assert_refused_and_serving(start, start("sglang"), "llama", r"could not hook \S+\.continue_generation; install")


@pytest.mark.slow
@pytest.mark.all
def test_weights_that_sglang_unpacks_itself_are_repacked_once_after_each_commit(start, monkeypatch):
    monkeypatch.setenv("FAULT_REPACK", "1")
    replica, model = start("sglang", "qwen3"), random_model("qwen3", seed=1).requires_grad_(False)
    with Publisher(model) as publisher:
        start.cluster.run(replica.attach(publisher.address))
        for _ in range(2):
            start.cluster.run(replica.refit(publisher.publish()))
    [sample] = start.cluster.run(replica.engine.generate(REQUEST))
    for embeddings in (model.get_input_embeddings(), model.get_output_embeddings()):
        embeddings.weight.neg_()
    assert logprobs_of(model, [1, 2, 3], sample.tokens).tolist() == pytest.approx(sample.logprobs, abs=1e-3)


@pytest.mark.slow
def test_sglang_is_refused_if_it_moves_experts(start):
    replica = start("sglang", "qwen3_moe", args={"ep_num_redundant_experts": 4})
    assert_refused_and_serving(start, replica, "qwen3_moe", "ep_num_redundant_experts = 4 takes experts out of")


@pytest.mark.slow
def test_vllm_is_refused_if_its_step_after_loading_would_leave_stale_weights(start, monkeypatch):
    monkeypatch.setenv("FAULT_STEP", "1")
    assert_refused_and_serving(start, start("vllm"), "llama", "step after loading LlamaForCausalLM cannot be repeated")


@pytest.mark.slow
def test_vllm_is_refused_if_it_keeps_its_cache_elsewhere(start, tmp_path):
    storage = {"shared_storage_path": str(tmp_path / "cache")}
    connector = {"kv_connector": "ExampleConnector", "kv_role": "kv_both", "kv_connector_extra_config": storage}
    replica = start("vllm", args={"kv_transfer_config": connector})
    assert_refused_and_serving(start, replica, "llama", "ExampleConnector can keep what the old weights computed")


@pytest.mark.parametrize(
    ("part", "setting", "value", "message"),
    [
        ("parallel_config", "enable_eplb", True, "enable_eplb takes experts out of"),
        ("ec_transfer_config", "ec_connector", "ECExampleConnector", "ECExampleConnector .* ec_transfer_config"),
    ],
)
def test_settings_of_vllm_that_need_a_gpu_or_images_are_refused_by_name(part, setting, value, message):
    parallel = SimpleNamespace(enable_eplb=False)
    usual = {"parallel_config": parallel, "kv_transfer_config": None, "ec_transfer_config": None}
    check_settings(SimpleNamespace(**usual))
    with pytest.raises(RefitError, match=message):
        check_settings(SimpleNamespace(**usual | {part: SimpleNamespace(**{setting: value})}))


@pytest.mark.parametrize("name", ["enable_eplb", "enable_hierarchical_cache", "enable_lmcache", "enable_paged_experts"])
def test_settings_of_sglang_that_need_a_gpu_are_refused_by_name(name):
    usual = {"init_expert_location": "trivial", "disaggregation_mode": "null", "dwdp_size": 1, "enable_flexkv": False}
    assert refused_settings(usual | {name: False}) == []
    [cause] = refused_settings(usual | {name: True})
    assert cause.startswith(f"{name} = True")


@pytest.mark.parametrize(
    ("shuffle", "remedy"),
    [
        (lambda layer: setattr(layer.weight, "is_shuffled", True), "triton"),
        (lambda layer: setattr(layer, "quant_method", SimpleNamespace(w13_swiglu_interleaved=True)), "INTERLEAVED=0"),
        (lambda layer: setattr(layer, "use_intel_amx_backend", True), "AMX"),
    ],
)
def test_layers_that_sglang_has_shuffled_are_refused_by_name(shuffle, remedy):
    model = torch.nn.ModuleDict({"dense": torch.nn.Linear(2, 2), "experts": torch.nn.Linear(2, 2)})
    assert refused_layers(model) == []
    shuffle(model["experts"])
    [cause] = refused_layers(model)
    assert "weights of experts and" in cause and remedy in cause


@pytest.mark.parametrize(
    ("kind", "settings", "in_ue8m0", "remedy"),
    [
        ("Fp8LinearMethod", {}, False, None),
        ("Fp8MoEMethod", {"triton": True}, False, None),
        ("Fp8LinearMethod", {}, True, "fp8_gemm_backend"),
        ("Fp8LinearMethod", {"use_marlin": True}, False, "without Marlin"),
        ("Fp8LinearMethod", {"weight_block_size": None}, False, "blocks of 128 x 128"),
        ("Fp8MoEMethod", {"triton": False}, False, "moe_runner_backend"),
        ("AWQLinearMethod", {}, False, "serve the model unquantised"),
    ],
)
def test_sglang_is_refused_any_quantised_layer_but_block_fp8_as_it_was_loaded(kind, settings, in_ue8m0, remedy):
    usual = {
        "weight_block_size": [128, 128],
        "use_marlin": False,
        "process_weights_after_loading": None,
        "get_moe_runner_backend": lambda method, _: SimpleNamespace(is_triton=lambda: method.triton),
    }
    layer = torch.nn.Linear(2, 2)
    layer.quant_method, layer.weight.format_ue8m0 = type(kind, (), usual | settings)(), in_ue8m0
    assert [remedy in cause for cause in refused_layers(layer)] == [True] * bool(remedy)
