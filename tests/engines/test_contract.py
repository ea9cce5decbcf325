"""What every engine must do, and every trainer refitting it over every transport. All of them are the real thing."""

import asyncio
import copy
import functools
import itertools
import os
import shutil
from dataclasses import asdict

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

from pitstop import rpc
from pitstop.errors import WorkerError
from pitstop.messages import GenerateRequest, SamplingParams, ScoreRequest
from pitstop.refit import Publisher, RefitError
from pitstop.refit.publisher.server import stage_replica
from pitstop.trajectory import Trajectory
from tests.support.cluster import PYTHONS, Cluster
from tests.support.episodes import assert_tool_episodes_train_across_a_refit
from tests.support.in_flight import keep_refitting, restarts, switches
from tests.support.masks import assert_truncated
from tests.support.models import EOS, VOCABULARY, load, logprobs_of, random_model
from tests.support.react import assert_stop_strings_work, react_model
from tests.support.rig import PROMPT, TEMPERATURE, Rig, Setup, Source, gap, start_trainer

pytestmark = pytest.mark.slow

ENGINES = [Setup(backend, 1, "llama") for backend in ("builtin", "sglang", "vllm", "megatron")]
SOURCES = [
    Source("fsdp", "shm", "offload=1"),
    Source("fsdp", "nixl", "ranks=2 lora_rank=4"),
    Source("fsdp", "collective", "ranks=2 offload=1"),
    Source("fsdp", "disk"),
    Source("megatron", "shm"),
    Source("megatron", "nixl", "tp=2 offload=1"),
    Source("megatron", "collective"),
    Source("megatron", "disk", "ranks=2"),
]
EXPERTS = [Source("fsdp", "nixl", "ranks=3"), Source("megatron", "nixl", "pp=2 offload=1")]
LAYOUTS = {
    Setup("sglang", 2, "qwen2"): [Source("fsdp", "nixl", "ranks=2")],
    Setup("sglang", 2, "qwen3_moe"): EXPERTS,
    Setup("vllm", 2, "qwen3_moe"): EXPERTS,
    Setup("vllm", 1, "qwen3_moe", ep=2): EXPERTS,
    Setup("sglang", 1, "qwen3_moe", ep=2): EXPERTS,
    Setup("megatron", 2, "qwen3_moe"): EXPERTS,
    Setup("megatron", 2, "deepseek_v3"): [Source("megatron", "shm", "ep=2 lora_rank=4")],
    Setup("builtin", 1, "qwen3_moe"): EXPERTS,
}
IN_CI = [*ENGINES, Setup("sglang", 2, "qwen3_moe"), Setup("builtin", 1, "qwen3_moe")]  # and one of test_layouts.py
SETUPS = [pytest.param(each, marks=[] if each in IN_CI else [pytest.mark.all]) for each in [*ENGINES, *LAYOUTS]]
SCORED = [
    ScoreRequest(PROMPT, [[5], [EOS, 0, 7], list(range(100, 180))]),
    ScoreRequest(PROMPT, [list(range(100, 190))]),  # most of which a prefix cache now has
    ScoreRequest([3], [[4, 5], [6]]),
]
TRUNCATING = {"do_sample": True, "temperature": 0.3, "top_p": 0.5, "top_k": 5, "min_p": 0.2, "repetition_penalty": 1.5}


def label(value):
    return "-".join(map(str, filter(None, value))).replace(" ", "-")


@pytest.fixture(scope="module", params=SETUPS, ids=label)
def rig(request, model_folder, tmp_path_factory):
    backend, family, layout = request.param.backend, request.param.family, asdict(request.param.layout)
    python = PYTHONS.get(backend)
    assert python is None or shutil.which(python), "run `make engines` first"
    folder = shutil.copytree(model_folder(family, 1), tmp_path_factory.mktemp("served") / family)
    transformers.GenerationConfig(eos_token_id=EOS, **TRUNCATING).save_pretrained(folder)
    with Cluster(tmp_path_factory.mktemp("logs")) as cluster:
        rig = Rig(request.param, cluster, cluster.run(cluster.replica(backend, str(folder), python, **layout)))
        rig.fresh_scores = [rig.run(rig.engine.score(asked)) for asked in SCORED]  # before any test attaches it
        yield rig


@pytest.fixture(scope="module")
def trainers(model_folder, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("logs")) as cluster:

        @functools.cache
        def trainer(source, family):
            return start_trainer(cluster, source, model_folder(family), tmp_path_factory.mktemp("trainer"))

        yield trainer


@pytest.fixture
def served(rig):
    """A model of this process that the engine serves. Each use is a new trainer for a server that had another."""
    model = random_model(rig.setup.family, seed=2)
    with Publisher(model) as rig.publisher:
        rig.follow(rig.publisher.address)
        rig.run(rig.replica.refit(rig.publisher.publish()))
        yield model


def assert_sglang_loads_the_same_bits(rig, folder):
    refitted = rig.checksums()
    rig.post("/weights_checker", action="reset_tensors")
    assert rig.checksums() != refitted
    rig.post("/update_weights_from_disk", model_path=str(folder))
    assert rig.checksums() == refitted and len(refitted) == rig.setup.layout.ranks
    rig.post("/weights_checker", action="reset_tensors")  # padding too, so that the next refit must write everything


def assert_vllm_loads_the_same_bits(rig, folder):
    refitted = rig.checksums()
    rig.post("/weight_checker", action="reset")
    assert not rig.post("/weight_checker", action="compare", baseline=refitted)["match"]
    rig.post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(folder)})
    assert rig.post("/weight_checker", action="compare", baseline=refitted)["mismatches"] == []
    rig.post("/weight_checker", action="reset")


NATIVE_LOADS = {"sglang": assert_sglang_loads_the_same_bits, "vllm": assert_vllm_loads_the_same_bits}


async def refit_under_load(rig, version):
    generating = asyncio.ensure_future(rig.generate(samples=2, max_tokens=30))
    await asyncio.sleep(0.02)
    return await rig.replica.refit(version), await generating


def refit_three_times(rig, trainer, source, earlier):
    """The engine starts with the weights `earlier`. Returns the largest logprob gap."""
    rig.follow(trainer.run(trainer.ranks.address()))
    gaps = []
    for _ in range(3):
        version, saved = trainer.publish()
        trained = load(saved)
        refit, in_flight = rig.run(refit_under_load(rig, version))
        # Every version is asked the same prompt, so a prefix cache that outlived its weights would show here.
        samples = rig.run(rig.generate(samples=3, max_tokens=8))
        for sample in samples:
            assert set(sample.versions) == {version} and max(sample.tokens) < VOCABULARY
            gaps.append(gap(trained, sample).max().item())
        assert max(gap(earlier, sample).max() for sample in samples) > 0.01
        for sample in in_flight:
            assert torch.minimum(gap(earlier, sample), gap(trained, sample)).max() < 1e-3

        # Unless the loader must have whole tensors, the ranks of a group take the model once between them.
        model_bytes = sum(parameter.nbytes for parameter in trained.parameters())
        native = "go whole through" in (rig.cluster.logs / f"{rig.replica.name}.log").read_text()
        latents = sum(parameter.nbytes for name, parameter in trained.named_parameters() if "_a_proj" in name)
        once = model_bytes + (rig.setup.tp - 1) * latents  # every rank has all of MLA's down projections
        assert native == (rig.setup.family == "qwen2") == (refit.bytes > 1.03 * once * rig.setup.layout.dp)
        assert refit.transport == source.transport and refit.bytes >= model_bytes

        measured = trainer.learn(samples, version)
        assert measured.tokens == sum(len(sample.tokens) for sample in samples)
        gaps.append(measured.max)
        earlier = trained
    assert max(gaps) < 1e-3
    return max(gaps)


@pytest.mark.parametrize("source", SOURCES, ids=label)
@pytest.mark.parametrize("rig", ENGINES, ids=label, indirect=True)
def test_every_cell(rig, source, trainers, served, record_property, pytestconfig):
    row = ENGINES.index(rig.setup)  # two sources for each engine cover every pair of a trainer with either of the rest
    if source not in (SOURCES[row], SOURCES[-1 - row]) and not pytestconfig.getoption("--all"):
        pytest.skip("runs with `make test-all`")
    record_property("cell", ("transports", source.backend, rig.setup.backend, source.transport))
    record_property("gap", refit_three_times(rig, trainers(source, "llama"), source, served))


def test_any_layout_refits_the_engine_to_the_bits_of_a_native_load(rig, trainers, served):
    for source in LAYOUTS.get(rig.setup, SOURCES[1:2]):
        trainer = trainers(source, rig.setup.family)
        rig.follow(rig.publisher.address)
        rig.run(rig.replica.refit(rig.publisher.publish()))
        refit_three_times(rig, trainer, source, served)
        for _ in range(3 if rig.setup.backend in NATIVE_LOADS else 0):
            version, saved = trainer.publish()
            rig.run(rig.replica.refit(version))
            samples = rig.run(rig.generate())
            NATIVE_LOADS[rig.setup.backend](rig, saved)
            assert trainer.learn(samples, version).max < 1e-3


def test_a_streamed_refit_follows_a_release_and_one_that_is_torn_keeps_the_replica_out_of_service(rig, monkeypatch):
    model = random_model(rig.setup.family, seed=3)
    with Publisher(model, mode="streamed", bucket_mb=0.05) as publisher:
        rig.follow(publisher.address)
        rig.run(rig.replica.release())
        assert rig.run(rig.replica.refit(publisher.publish())).mode == "streamed"
        assert max(gap(model, sample).max() for sample in rig.run(rig.generate())) < 1e-3

        model.load_state_dict(random_model(rig.setup.family, seed=4).state_dict())
        fill, fills = publisher._store.fill, itertools.count()
        with monkeypatch.context() as patch, pytest.raises(WorkerError, match="only partly written"):
            patch.setattr(publisher._store, "fill", lambda *arguments: fill(*arguments) if next(fills) < 3 else 1 / 0)
            rig.run(rig.replica.refit(publisher.publish()))

        async def ask_and_then_mend():
            generating = asyncio.ensure_future(rig.generate())
            assert not (await asyncio.wait([generating], timeout=1))[0]
            await rig.replica.refit(publisher.publish())
            return await generating

        for sample in rig.run(ask_and_then_mend()):
            assert set(sample.versions) == {3} and gap(model, sample).max() < 1e-3


def test_deltas_keep_the_engine_on_the_trainers_weights(rig):
    model = random_model(rig.setup.family, seed=3)
    with Publisher(model, "nixl", delta="on") as publisher:
        rig.follow(publisher.address)
        dense = rig.run(rig.replica.refit(publisher.publish())).bytes
        for _ in range(3):
            earlier = copy.deepcopy(model)
            for parameter in model.parameters():
                parameter.data += 0.1 * (torch.rand_like(parameter) < 0.01)
            assert rig.run(rig.replica.refit(publisher.publish())).bytes < dense / 20
            [sample] = rig.run(rig.generate(samples=1, stop_tokens=()))
            assert gap(model, sample).max() < 1e-3 < gap(earlier, sample).max()


def test_temperature_zero_is_greedy_and_a_stop_token_ends_the_sample(rig, served):
    [greedy] = rig.run(rig.generate(samples=1, temperature=0))
    expected = served.generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)[0, len(PROMPT) :].tolist()
    assert greedy.tokens.tolist() == expected and greedy.stopped == (expected[-1] == EOS)

    stop = expected[len(expected) // 2 - 1]
    [stopped] = rig.run(rig.generate(samples=1, temperature=0, stop_tokens=[stop]))
    assert stopped.stopped and stopped.tokens.tolist() == expected[: expected.index(stop) + 1]


def test_a_server_that_was_never_refitted_scores_continuations_as_transformers_does(rig, model_folder):
    model = load(model_folder(rig.setup.family, 1))
    for asked, scores in zip(SCORED, rig.fresh_scores, strict=True):
        for tokens, logprobs in zip(asked.continuations, scores, strict=True):
            assert logprobs == pytest.approx(logprobs_of(model, asked.prompt, tokens).tolist(), abs=1e-3)


def test_the_models_generation_config_does_not_truncate_sampling(rig, served):
    outside = []
    for sample in rig.run(rig.generate(samples=4, max_tokens=8, stop_tokens=())):
        assert gap(served, sample).max() < 1e-3
        logits = served(torch.tensor([PROMPT + sample.tokens.tolist()])).logits[0, len(PROMPT) - 1 : -1]
        for odds, token in zip((logits / TEMPERATURE).softmax(-1), sample.tokens, strict=True):
            likelier = odds[odds > odds[token]]
            outside.append(len(likelier) >= TRUNCATING["top_k"] and likelier.sum() > TRUNCATING["top_p"])
    assert any(outside)


def test_top_p_and_top_k_return_each_tokens_set_beside_other_requests_and_across_a_refit(rig, served):
    models = {1: random_model(rig.setup.family, seed=2)}
    masked = [
        SamplingParams(100, TEMPERATURE, top_p=0.8, top_k=512, sampling_mask=True),
        SamplingParams(8, 1.0, top_k=5, sampling_mask=True),
        SamplingParams(8, 1.0, top_k=1, sampling_mask=True),
    ]
    others = [SamplingParams(8, TEMPERATURE), SamplingParams(8, 0.0), SamplingParams(8, 1.0, top_p=1e-6)]

    async def refit_while_generating():
        generating = asyncio.gather(*(rig.engine.generate(GenerateRequest(PROMPT, [0, 1], p)) for p in masked + others))
        while not (await asyncio.wait([generating], timeout=0.02 * 2 ** len(models)))[0]:
            served.load_state_dict((fresh := random_model(rig.setup.family, seed=len(models) + 2)).state_dict())
            models[version := rig.publisher.publish()] = fresh
            await rig.replica.refit(version)
        return await generating

    groups = rig.run(refit_while_generating())
    assert any(switches(sample) for sample in groups[0])
    for params, samples in zip(masked, groups, strict=False):
        for sample in samples:
            for start, stop, version in sample.spans:
                assert_truncated(models[version], Trajectory.of(PROMPT, sample), params, slice(start, stop))
    assert not any(sample.extras for samples in groups[len(masked) :] for sample in samples)
    for sample in groups[-1]:  # which top-p has made greedy
        logits = models[sample.versions[0]](torch.tensor([PROMPT])).logits
        assert sample.tokens[0] == logits[0, -1].argmax()


def test_requests_in_flight_go_on_under_the_new_weights_and_label_each_token(rig, served):
    models = {1: random_model(rig.setup.family, seed=2)}

    async def refit_while_generating():
        generating = asyncio.ensure_future(rig.generate(samples=4, max_tokens=100))
        while not generating.done():
            await asyncio.wait([generating], timeout=0.02 * 2 ** len(models))  # ever longer, for a slow engine
            fresh = random_model(rig.setup.family, seed=len(models) + 2)
            served.load_state_dict(fresh.state_dict())
            models[version := rig.publisher.publish()] = fresh
            await rig.replica.refit(version)
        return await generating

    samples = rig.run(refit_while_generating())
    assert any(len(set(sample.versions)) > 1 for sample in samples)
    for sample in samples:
        for version in set(sample.versions):
            assert gap(models[version], sample)[torch.tensor(sample.versions) == version].max() < 1e-3


def test_with_keep_running_requests_keep_their_cache_and_no_later_one_takes_it_up(rig, served, pytestconfig):
    if rig.setup not in ENGINES and not pytestconfig.getoption("--all"):
        pytest.skip("runs with `make test-all`")
    if rig.setup == Setup("megatron", 2, "deepseek_v3"):
        pytest.skip("it keeps keys and values, and the reference keeps latents, which new weights expand differently")
    models = [random_model(rig.setup.family, seed) for seed in range(3)]
    by_version, done = rig.run(keep_refitting(rig.replica, rig.publisher, served, models, ["keep"] * 2, lanes=2))
    assert any(switches(sample) for _, sample in done)
    assert not any(restarts(by_version, prompt, sample, 1e-3) for prompt, sample in done)


@pytest.mark.parametrize("rig", ENGINES, ids=label, indirect=True)
@pytest.mark.parametrize("event", ["torn", "release", "recompute"])
def test_a_kept_cache_outlasts_a_torn_commit_but_no_release_and_no_commit_that_recomputes(
    rig, event, monkeypatch, pytestconfig
):
    if rig.setup.backend != "builtin" and not pytestconfig.getoption("--all"):
        pytest.skip("runs with `make test-all`")
    models = {version: random_model(rig.setup.family, seed=version) for version in range(1, 5)}
    served = copy.deepcopy(models[1])

    async def refit(version, mode):
        served.load_state_dict(models[version].state_dict())
        with monkeypatch.context() as patch:
            patch.setattr(rig.replica, "in_flight", mode)
            await rig.replica.refit(publisher.publish(version))

    async def some_tokens():
        for _ in range(3):
            before = await rig.engine.progress()
            while await rig.engine.progress() == before:
                assert not generating.done()

    async def scenario():
        nonlocal generating
        await refit(1, "keep")
        generating = asyncio.ensure_future(rig.generate(samples=4, max_tokens=200, stop_tokens=()))
        await some_tokens()
        await refit(2, "keep")
        await some_tokens()
        if event == "torn":
            with monkeypatch.context() as patch, pytest.raises(WorkerError, match="only partly written"):
                patch.setattr(publisher._store, "fill", lambda *_: 1 / 0)
                await refit(3, "keep")
        elif event == "release":
            await rig.replica.release()
        await refit(4, "recompute" if event == "recompute" else "keep")
        return await generating

    generating = None
    with Publisher(served, mode="streamed") as publisher:
        rig.follow(publisher.address)
        sample = max(rig.run(scenario()), key=lambda each: len(each.tokens))  # SGLang always stops at EOS
    assert [span.version for span in sample.spans] == [1, 2, 4]
    assert restarts(models, PROMPT, sample, 1e-3) == ([] if event == "torn" else switches(sample)[1:])


@pytest.mark.parametrize("rig", ENGINES, ids=label, indirect=True)
def test_a_request_has_no_deadline_and_progress_shows_only_while_the_model_works(rig, served):
    hasty = type(rig.engine)(rig.cluster.clients[rig.replica.name], 1e-3)

    async def progress_during(request):
        seen, asking = [await hasty.progress()], asyncio.ensure_future(request)
        while not asking.done():
            seen.append(await hasty.progress())
        assert await asking
        return {*seen, await hasty.progress()}

    async def progress_while_paused():
        await rig.replica.release()
        before, waiting = await hasty.progress(), asyncio.ensure_future(rig.generate())
        assert not (await asyncio.wait([waiting], timeout=0.3))[0]
        after = await hasty.progress()
        await rig.replica.refit(rig.publisher.publish())
        await waiting
        return after - before

    assert len(rig.run(progress_during(hasty.generate(GenerateRequest(PROMPT, [0, 1], SamplingParams(60, 1.0)))))) > 2
    assert len(rig.run(progress_during(hasty.score(SCORED[0])))) > 1
    assert rig.run(progress_while_paused()) == 0


def test_a_commit_of_a_version_that_is_not_staged_leaves_the_old_one_serving(rig, served):
    with pytest.raises(WorkerError, match="version 2 is not staged"):
        rig.run(rig.engine.commit(2, 30))
    for sample in rig.run(rig.generate()):
        assert set(sample.versions) == {1} and gap(served, sample).max() < 1e-3


def test_after_a_failed_transfer_and_malformed_calls_the_replica_answers_bit_for_bit_as_before(rig, served):
    if rig.setup.layout.dp > 1:
        pytest.skip("each group has a prefix cache of its own")

    def answer():
        [sample] = rig.run(rig.generate(samples=1, temperature=0, stop_tokens=()))
        return sample.tokens.tolist(), sample.logprobs.tolist(), sample.spans

    cold, warm = answer(), answer()  # the prefix cache changes the last bits, and a failed call may empty it
    served.load_state_dict(random_model(rig.setup.family, seed=5).state_dict())
    version = rig.publisher.publish()
    rig.publisher._store._newest.region.data[::4096] ^= 1
    with pytest.raises(RefitError, match="wrong digest"):
        rig.run(rig.replica.refit(version))
    with pytest.raises(WorkerError):
        rig.run(rig.engine.commit({"not": "a version"}, 30))
    with pytest.raises(WorkerError):
        rig.follow("not an address")
    assert (answer(), answer()) in [(cold, warm), (warm, warm)]
    rig.follow(rig.publisher.address)
    rig.run(rig.replica.refit(rig.publisher.publish()))
    assert answer()[0] != warm[0]


def test_a_server_that_its_owner_has_paused_stays_paused_through_a_refit(rig, served):
    routes = {"sglang": ("/pause_generation", "/continue_generation"), "vllm": ("/pause?mode=keep", "/resume")}
    if rig.setup.backend not in routes:
        pytest.skip("it has no pause of its own")
    pause, resume = routes[rig.setup.backend]

    async def ask_and_then_resume():
        generating = asyncio.ensure_future(rig.generate(samples=1, max_tokens=1))
        waited = not (await asyncio.wait([generating], timeout=0.5))[0]
        await rig.cluster.clients[rig.replica.name].call_json(resume, {}, object, 30)
        return waited, (await generating)[0].versions.tolist()

    rig.post(pause, mode="retract")
    rig.run(rig.replica.refit(rig.publisher.publish()))
    assert rig.run(ask_and_then_resume()) == (True, [2])


def test_missing_and_surplus_tensors_are_refused_by_name(rig, served, model_folder):
    tensors = load_file(f"{model_folder(rig.setup.family)}/model.safetensors")
    refusal = r"(no place for the trainer's|loader failed at) model\.layers\.0\.surplus\.weight"
    with (
        Publisher(tensors | {"model.layers.0.surplus.weight": torch.ones(2)}) as publisher,
        pytest.raises((RefitError, WorkerError), match=refusal),
    ):
        rig.follow(publisher.address)  # a loader that is strict refuses here already
        rig.run(rig.replica.refit(publisher.publish()))

    del tensors[f"model.layers.1.self_attn.{'kv_b' if rig.setup.family == 'deepseek_v3' else 'k'}_proj.weight"]
    with (
        Publisher(tensors) as publisher,
        pytest.raises(WorkerError, match=r"layers\.1\.self_attn\.q?kv?_(b_)?proj"),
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
    for call in (stranger.release(30), stranger.generate(GenerateRequest(PROMPT, [0], SamplingParams(1, 1.0)))):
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


@pytest.mark.parametrize("rig", ENGINES, ids=label, indirect=True)
def test_tool_episodes_train_on_the_sampled_tokens_across_a_refit(rig, trainers):
    assert_tool_episodes_train_across_a_refit(rig, trainers(SOURCES[0], "llama"))


@pytest.mark.parametrize("rig", ENGINES[:3], ids=label, indirect=True)
def test_agents_on_the_real_clients_train_on_the_sampled_tokens_across_a_refit(rig, trainers):
    from tests.support.agents import assert_agents_train_across_a_refit  # the clients take seconds to import

    assert_agents_train_across_a_refit(rig, trainers(SOURCES[0], "llama"))


@pytest.mark.parametrize("rig", ENGINES, ids=label, indirect=True)
def test_a_react_episode_trains_on_nothing_after_a_stop_string(rig):
    assert_stop_strings_work(rig, react_model())
