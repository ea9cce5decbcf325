"""The memory plan, for Qwen3's real shapes. benchmarks/memory.py compares its figures with a GPU's."""

import functools
import re

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.workloads import WORKLOADS, model_config
from pitstop.backends import find_backend
from pitstop.controller.preflight.lora import choose_lora
from pitstop.controller.preflight.memory import Workload, plan_memory
from pitstop.controller.preflight.memory.arrangement import changed
from pitstop.controller.preflight.memory.lines import memory_lines, passes_line
from pitstop.engines.common.memory import GIB
from pitstop.errors import InputError
from pitstop.launch.placement import this_machine
from pitstop.models.size import ModelSize
from pitstop.protocols import Node
from pitstop.tasks.rewards.model import RewardModelInfo
from pitstop.trainers.activations import Activations, Budget
from pitstop.trainers.fsdp import prefix_sharing
from tests.support.cluster import config_for
from tests.support.models import FAMILIES, byte_tokenizer, random_model

TOOLS = {"tools": ["tools.py:search"], "max_turns": 2}
REAL = {
    "windows": {"model_type": "gemma3_text", "num_hidden_layers": 30, "sliding_window": 1024},
    "30B experts": {"model_type": "qwen3_moe", "num_hidden_layers": 48},
    "recurrent": {"model_type": "qwen3_5_text"},
    "14 heads": {"model_type": "qwen2", "hidden_size": 3584, "num_attention_heads": 14, "num_key_value_heads": 2},
    "quantised": {"model_type": "llama", "num_hidden_layers": 80, "quantization_config": {"quant_method": "fp8"}},
}


@pytest.fixture(scope="module")
def planned(tmp_path_factory):
    @functools.cache
    def folder(name):
        if name in REAL:
            config = transformers.AutoConfig.for_model(**REAL[name])
        else:
            config = model_config(name) if name.startswith("Qwen3") else random_model(name).config
        config.save_pretrained(made := tmp_path_factory.mktemp("m"))
        return str(made)

    def planned(
        name="W", gpus=1, gib=79, model=None, dtype="bfloat16", length=None, nodes=None, scorer=None, **sections
    ):
        work = WORKLOADS[name]
        given = {
            "rollout": {"prompts": work.prompts, "samples": work.samples, "max_tokens": work.new_tokens},
            "trainer": {"lora_rank": work.lora_rank},
            "engine": {"backend": "vllm"},
            "refit": {"transport": "cuda_ipc"},
        }
        given |= {section: given.get(section, {}) | values for section, values in sections.items()}
        if "teacher" in given:
            given["teacher"] |= {"model": folder(given["teacher"]["model"])}
        evaluates = given["trainer"].get("ranks") == 0 and given.pop("trainer")
        config = config_for(folder(model or work.model), device="cuda", dtype=dtype, **given)
        config = changed(config, trainer={"ranks": 0}) if evaluates else config
        backends = {kind: find_backend(kind, getattr(config, kind).backend) for kind in ("trainer", "engine")}
        backends["teacher"] = backends["engine"]
        lengths = Workload.of(config, work.prompt_tokens, length or work.length)
        described = transformers.AutoConfig.from_pretrained(config.model)
        adapter = choose_lora(config, backends["trainer"], backends["engine"], described).adapter
        scorers = [RewardModelInfo.of(scorer, config, gpus)] if scorer else []
        measured = [(int(gib * GIB),) * 2]
        return plan_memory(config, nodes or [this_machine(gpus)], measured, backends, lengths, adapter, scorers)

    with pytest.MonkeyPatch.context() as patch:  # each model is built once
        sizes, reasons, size_of, why_padded = {}, {}, ModelSize.of, prefix_sharing.why_padded

        def once(known, function, *arguments):
            if (key := repr(arguments)) not in known:
                known[key] = function(*arguments)
            return known[key]

        patch.setattr(ModelSize, "of", functools.partial(once, sizes, size_of))
        patch.setattr(prefix_sharing, "why_padded", functools.partial(once, reasons, why_padded))
        yield planned


def share(plan, section="engine"):
    return plan.share(section, (plan.placement.replicas if section == "engine" else plan.placement.teachers)[0][0])


def cached_tokens(plan):
    return next(iter(plan.gpus.values())).caches["engine"] * plan.setting.work.longest // plan.servers["engine"].episode


def test_w_on_one_card_takes_turns_with_whole_groups_in_a_compiled_row_and_all_its_samples_in_the_cache(planned):
    plan = planned()
    trainer = plan.config.trainer
    assert (plan.config.cluster.colocate, trainer.offload, plan.config.refit.mode) == (True, False, "staged")
    assert trainer.compile and trainer.micro_batch_tokens == plan.budget.tokens
    assert trainer.micro_batch_tokens % (256 + 8 * 1024) == 0
    assert not plan.budget.recompute(plan.budget.tokens, plan.budget.tokens - 256)
    assert cached_tokens(plan) >= 256 * 1280 and plan.peak <= 79 * GIB


def test_a_small_run_is_left_side_by_side_and_takes_little(planned):
    plan = planned(model="qwen3", rollout={"prompts": 1, "samples": 2, "max_tokens": 16}, length=272)
    assert not (plan.config.cluster.colocate or plan.config.trainer.offload or plan.config.trainer.compile)
    assert share(plan) < 0.05


def test_an_engine_with_a_gpu_of_its_own_sizes_itself_and_a_colocated_one_gets_nearly_all(planned):
    apart = planned(gpus=2)
    assert share(apart) == 1 and not apart.config.cluster.colocate and apart.config.refit.mode == "auto"
    assert share(planned(gpus=2, cluster={"colocate": True}, trainer={"offload": True})) > 0.9


@pytest.mark.parametrize("name", ["4b-lora-16k", "1.7b-32k"])
def test_a_long_sequence_recomputes_some_layers_and_a_short_one_none(name, planned):
    budget, work = planned(name).budget, WORKLOADS[name]
    assert 0 < budget.recompute(work.length, work.new_tokens) < 0.6 and not budget.recompute(4096, 4096)


def test_an_engine_that_serves_an_adapter_keeps_its_base_unless_only_merged_weights_fit(planned):
    plan = planned("8b-lora", engine={"backend": "builtin"}, cluster={"colocate": True})
    parts = plan.phases(next(iter(plan.gpus.values())))["training"]
    assert plan.config.refit.lora == "adapter" and parts["snapshot"] < GIB / 10
    assert 15 * GIB < parts["weights"] < 16 * GIB and parts["sleeping engine"] > 15 * GIB
    assert 64 * 1280 < cached_tokens(plan) <= 1.5 * 64 * 1280
    tight = {"gpus": 4, "gib": 26, "trainer": {"ranks": 4}, "cluster": {"colocate": True}, "length": 4096}
    assert planned("8b-lora", engine={"backend": "builtin"}, **tight).config.refit.lora == "merged"


def test_short_replies_are_not_packed_up_to_a_limit_that_they_seldom_reach(planned):
    budget = planned(rollout={"max_tokens": 32_000}, length=32_256).budget
    assert 8192 < budget.tokens < 32_000 and not budget.recompute(budget.tokens, budget.tokens)


def test_a_tight_card_offloads_and_streams(planned):
    config = planned(gib=39).config
    assert (config.cluster.colocate, config.trainer.offload, config.refit.mode) == (True, True, "streamed")


def test_what_the_user_sets_is_kept_and_planned_around(planned):
    trainer = {"micro_batch_tokens": 3000, "gradient_checkpointing": True, "offload": False, "compile": False}
    plan = planned(trainer=trainer, cluster={"colocate": False}, engine={"args": ["--kv-cache-memory-bytes=8G"]})
    assert plan.config.trainer.model_dump(include=set(trainer)) == trainer and not plan.config.cluster.colocate
    assert plan.budget.recompute(10, 10) == 1 and cached_tokens(plan) == 8 * GIB // 114_688
    assert share(planned(engine={"args": {"gpu_memory_utilization": 0.3}})) == pytest.approx(0.3)
    assert planned(cluster={"gpu_memory_gib": 50}).peak <= 50 * GIB


def test_an_asynchronous_run_is_never_colocated(planned):
    assert not planned(algorithm={"max_staleness": 1}).config.cluster.colocate


def test_an_asynchronous_run_streams_its_refits_only_if_it_must(planned):
    def mode(gib):
        return planned("8b", model="Qwen3-1.7B", gib=gib, algorithm={"max_staleness": 1}).config.refit.mode

    assert (mode(50), mode(44)) == ("staged", "streamed")


def test_an_engine_that_cannot_release_its_memory_is_not_colocated(planned):
    engine = {"backend": "sglang", "env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}}
    assert planned(engine={"backend": "sglang"}).config.cluster.colocate
    assert not planned(engine=engine).config.cluster.colocate


def test_a_server_with_its_own_gpu_is_refused_only_if_it_surely_cannot_start(planned):
    assert share(planned(gpus=2, engine={"args": {"gpu_memory_utilization": 0.95}})) == 1
    evaluation = {"trainer": {"ranks": 0}, "gib": 22, "refit": {"transport": "nixl"}}
    assert planned("8b", **evaluation, environment=TOOLS, length=40_000).peak <= 22 * GIB
    assert planned(model="quantised", **evaluation, engine={"backend": "sglang"})
    with pytest.raises(InputError, match=r"2 such GPUs, with engine\.tp = 2"):
        planned("8b", **evaluation | {"gib": 16})


@pytest.mark.parametrize(
    ("model", "gib", "engine"),
    [
        ("windows", 31, {}),
        ("Qwen3-4B", 39, {"args": {"max_model_len": 8192}}),
        ("Qwen3-4B", 39, {"backend": "sglang", "args": {"context_length": 8192}}),
    ],
)
def test_a_long_context_counts_only_what_the_engine_keeps_of_it(model, gib, engine, planned):
    run = {"model": model, "gib": gib, "trainer": {"lora_rank": 16}, "environment": TOOLS, "length": 262_144}
    assert planned(**run, engine=engine).peak <= gib * GIB
    with pytest.raises(InputError, match="does not fit"):
        planned(**run, engine={"backend": "builtin"})


def test_a_refusal_advises_only_what_the_cluster_and_the_model_can_take(planned):
    with pytest.raises(InputError, match="does not fit in GPU memory"):
        planned("8b", nodes=[Node("10.0.0.1", 8, 1)], cluster={"colocate": True})
    with pytest.raises(InputError, match="No single change"):
        planned(model="14 heads", trainer={"ranks": 0}, gib=12)


def test_a_run_that_cannot_fit_is_refused_with_changes_that_do_fit(planned):
    with pytest.raises(InputError, match="does not fit in GPU memory") as refusal:
        planned("8b")
    gpus, ranks = map(int, re.search(r"(\d+) such GPUs, with trainer.ranks = (\d+)", str(refusal.value)).groups())
    assert "trainer.lora_rank = 16" in str(refusal.value) and "sequences of up to 256" not in str(refusal.value)
    assert planned("8b", trainer={"lora_rank": 16}).peak < 79 * GIB
    assert planned("8b", gpus=gpus, trainer={"ranks": ranks}).peak < 79 * GIB
    with pytest.raises(InputError, match=r"(?s)no trainer\.gradient_checkpointing\n.*sequences of up to 16,384 tokens"):
        planned("1.7b-32k", trainer={"gradient_checkpointing": False})


@pytest.mark.parametrize(
    ("family", "dtype", "said"),
    [
        ("qwen3", "bfloat16", "packed, each prompt once; compiled"),
        ("qwen3", "float32", "packed, each prompt once; not compiled"),
        ("gemma2", "bfloat16", "padded, because its attention takes softcap; not compiled"),
    ],
)
def test_the_plan_says_which_path_runs(family, dtype, said, planned):
    assert said in passes_line(planned(model=family, dtype=dtype))


@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "dory"},
        {"model_type": "dbrx", "attn_config": {"kv_n_heads": 8, "clip_qkv": 8.0, "rope_theta": 5e5}},
    ],
)
def test_a_model_whose_sizes_have_names_of_their_own_is_packed(settings):
    assert prefix_sharing.why_padded(transformers.AutoConfig.for_model(**settings)) == ""


def test_a_reference_a_critic_a_teacher_and_a_staged_copy_are_counted(planned):
    def weights(**sections):
        return planned(gpus=2, **sections).passes.footprint.weights

    assert weights(algorithm={"kl": 0.1}) == 1.5 * weights() and weights(algorithm={"name": "ppo"}) == 2 * weights()
    taught = planned(
        "8b", model="Qwen3-1.7B", teacher={"model": "Qwen3-4B"}, refit={"transport": "nixl", "mode": "staged"}
    )
    assert "teacher's weights 7.5" in (lines := "\n".join(memory_lines(taught))) and "staged copy 3.2" in lines
    assert share(taught) + share(taught, "teacher") < 1


def test_an_engine_on_its_own_gpu_leaves_room_to_stage_or_else_stages_on_the_host(planned):
    def plan(transport="nixl", max_tokens=256, **refit):
        cluster = {"gpus": 9, "trainer": {"ranks": 8}, "rollout": {"max_tokens": max_tokens}}
        return planned("8b", length=1024 + max_tokens, refit={"transport": transport} | refit, **cluster)

    roomy, tight = plan(), plan(max_tokens=16384)
    assert share(plan("cuda_ipc")) == 1
    assert not roomy.config.refit.stage_on_host and "staged copy 15.3" in "\n".join(memory_lines(roomy))
    assert share(roomy) == pytest.approx(0.9, abs=0.03)  # from which the server subtracts the copy
    assert (tight.config.refit.stage_on_host, tight.config.refit.mode, share(tight)) == (True, "auto", 1)
    assert plan(max_tokens=16384, stage_on_host=False, mode="staged").servers["engine"].staged
    assert not plan("collective", 16384).config.refit.stage_on_host


@settings(max_examples=60, deadline=None)
@given(
    name=st.sampled_from(list(WORKLOADS)),
    gib=st.integers(20, 180),
    gpus=st.integers(2, 4),
    backend=st.sampled_from(["fsdp", "megatron"]),
    ranks=st.integers(1, 2),
    replicas=st.integers(1, 3),
    colocate=st.sampled_from([None, False, True]),
)
def test_a_plan_that_is_accepted_keeps_within_each_gpu(planned, name, gib, gpus, backend, ranks, replicas, colocate):
    trainer, cluster = {"backend": backend, "ranks": ranks}, {"colocate": colocate}
    try:
        plan = planned(name, gpus, gib, trainer=trainer, engine={"replicas": replicas}, cluster=cluster)
    except InputError as error:
        assert "does not fit" in str(error)
        return
    assert plan.peak <= gib * GIB and colocate in (None, plan.config.cluster.colocate)
    assert all(each.caches.get("engine", GIB) >= plan.setting.work.context for each in plan.gpus.values())


@given(st.integers(1, 40_000), st.floats(0, 1), st.integers(0, 80 * GIB))
def test_a_micro_batch_recomputes_the_fewest_layers_with_which_it_fits(tokens, sampled, room):
    activations, targets = Activations(28, 70_000, 4096, 35_000, 300_000, 3000, 300_000), int(tokens * sampled)
    count = round(28 * Budget(1, None, activations, room).recompute(tokens, targets))
    assert count == 28 or activations.nbytes(tokens, targets, count) <= room
    assert all(activations.nbytes(tokens, targets, fewer) > room for fewer in range(count))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_models_size_is_read_from_its_config(family):
    model = random_model(family)
    size = ModelSize.of(model.config)
    assert size.parameters == model.num_parameters() and bool(size.experts) == (family in ("qwen3_moe", "mixtral"))


def test_a_rank_that_shares_the_experts_gathers_only_its_own_and_may_get_more_tokens():
    size = ModelSize.of(transformers.AutoConfig.for_model("qwen3_moe", num_hidden_layers=2))
    configs = (config_for("m", dtype="bfloat16", trainer={"ranks": 8, "ep": ep}) for ep in (1, 8))
    whole, shared = (find_backend("trainer", "fsdp").footprint(config, size, 0) for config in configs)
    assert (shared.weights, shared.optimizer) == (whole.weights, whole.optimizer)
    assert whole.gradients - shared.gradients == 10 * size.experts // 2 * 7 // 8  # 2 layers gathered, 1 unreduced
    assert shared.activations.kept > whole.activations.kept


def test_a_run_that_fits_only_without_adapters_on_its_experts_is_told_so(planned):
    with pytest.raises(InputError, match=r"trainer\.lora_experts = false"):
        planned(model="30B experts", gpus=2, trainer={"lora_rank": 16, "lora_experts": True})


def test_a_hybrid_takes_cache_for_its_attention_layers_and_for_each_copy_of_its_states(planned):
    vllm, sglang = (
        planned(model="recurrent", gpus=8, trainer={"ranks": 4}, engine={"backend": name}).servers["engine"].episode
        for name in ("vllm", "sglang")
    )
    states = 24 * (32 * 128 * 128 * 4 + 4 * 8192 * 2)
    assert sglang - 5 * states == vllm - 2 * states == WORKLOADS["W"].length * 8 * 2 * 4 * 256 * 2


def test_an_moe_counts_the_experts_that_a_token_goes_to():
    size = ModelSize.of(transformers.AutoConfig.for_model("qwen3_moe", num_hidden_layers=2))
    assert (size.routed, size.mlp, size.experts) == (8, 8 * 768, 2 * 128 * 3 * 768 * 2048)


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_fp8_shrinks_the_engines_weights_their_staged_copy_and_the_snapshot(planned, backend):
    def sizes(**engine):
        trainer = {"backend": backend, "ranks": 4, "tp": 4 if backend == "megatron" else 1}
        plan = planned("8b", gpus=8, trainer=trainer, engine=engine, refit={"transport": "nixl"})
        return plan.servers["engine"].weights, plan.servers["engine"].staged, plan.passes.footprint.snapshot

    ratios = [small / large for small, large in zip(sizes(quantization="fp8"), sizes(), strict=True)]
    assert ratios == pytest.approx([0.576] * 3, abs=0.001)  # the embeddings and the head stay as they are


def test_a_reward_model_takes_its_part_of_the_gpu_that_it_is_on(planned, tmp_path):
    config = model_config("Qwen3-8B")
    config.update({"architectures": ["Qwen3ForSequenceClassification"], "num_labels": 1, "dtype": "bfloat16"})
    config.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    scorer = str(tmp_path)

    one = planned(scorer=scorer)
    taken = [parts["reward model"] for parts in one.phases(*one.gpus.values()).values()]
    assert len(taken) == 2 and all(15 * GIB < each < 20 * GIB for each in taken) and one.peak <= 79 * GIB
    # An engine that had its GPU to itself must now leave room, and a GPU that the run leaves free costs it nothing.
    assert share(planned(gpus=2)) == 1 == share(planned(gpus=3, scorer=scorer))
    assert share(planned(gpus=2, scorer=scorer)) <= 1 - taken[0] / (79 * GIB)
    assert "GPU 2: peak" in "".join(memory_lines(planned(gpus=3, scorer=scorer)))
    with pytest.raises(InputError, match=r'reward_model\.device = "cpu"'):
        planned(gib=45, scorer=scorer)
    assert planned(gib=45, scorer=scorer, reward_model={"device": "cpu"}).peak == planned(gib=45).peak


def test_an_agent_may_fill_the_context_in_few_turns():
    config = config_for("model", environment={"agent": "agent.py:run", "max_turns": 2})
    assert Workload.of(config, 10, 100_000).longest == 100_000
