"""Routing replay in the trainers, against plain transformers whose routers are given the same experts."""

import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.utils import counters

from pitstop.messages import LossSpec, TrainerSpec
from pitstop.models.routing import chooses_by_top_k
from pitstop.trainers.compiled import compiled
from pitstop.trainers.fsdp.learner import FsdpLearner
from pitstop.trainers.layers import Layers
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.packing import computed_tokens
from pitstop.trainers.replay import RoutingReplay
from pitstop.trajectory import Sample, Trajectory
from tests.support.cluster import PYTHONS, Cluster, config_for
from tests.support.examples import TEMPERATURE, accumulate_share, episodes
from tests.support.models import FAMILIES, load, logprobs_of, random_model, save_model
from tests.support.ranks import run_cases, serve_cases
from tests.support.routing import experts_used, replayed_backward, routed_examples

CPU = torch.device("cpu")
MOE = ["qwen3_moe", "mixtral", "qwen3_next", "deepseek_v3", "glm4_moe", "gpt_oss", "nemotron_h", "deepseek_v2"]
# Its weights are read from scores that are zero outside the groups that it has chosen.
DEEPSEEK_V2 = {
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 32},
    **{"topk_method": "group_limited_greedy", "num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32},
}


@pytest.mark.parametrize("family", MOE)
def test_a_family_uses_the_given_experts_and_its_router_learns(family, monkeypatch):
    monkeypatch.setitem(FAMILIES, "deepseek_v2", DEEPSEEK_V2)
    model, tokens = random_model(family), torch.arange(24).view(2, 12)
    assert chooses_by_top_k(model.config)
    with experts_used(model) as own, torch.no_grad():
        expected = model(tokens, use_cache=False).logits
    layers = Layers(model.get_decoder().layers, RoutingReplay.in_transformers(model))
    layers.prepare(False, 0.0, torch.from_numpy(own[0]))
    torch.testing.assert_close(model(tokens, use_cache=False).logits, expected)

    others, weights = own[0][::-1].copy(), []
    assert (others != own[0]).any()
    last = [each.experts for each in model.modules() if hasattr(each, "experts")][-1]
    last.register_forward_pre_hook(lambda _, given: weights.append(given[2]))
    layers.prepare(False, 1.0, torch.from_numpy(others))
    with experts_used(model) as used:
        logits = model(tokens, use_cache=False).logits
    layers.prepare(False, 0.0, torch.from_numpy(own[0]))  # as a pipeline's next micro-batch does
    logits.square().sum().backward()
    assert np.array_equal(used[0], others) and weights[0].min() > 0 and weights[0].requires_grad
    assert torch.equal(*weights), "the recomputed layer has the experts that it had"


def test_padding_gets_different_experts():
    model = random_model("deepseek_v3")
    Layers(model.get_decoder().layers, RoutingReplay.in_transformers(model)).prepare(False, 0.0, torch.zeros(9, 2, 2))
    with experts_used(model) as used:
        model(torch.arange(9)[None])
    assert (np.diff(used[0][:, 1]) > 0).all()


@given(st.lists(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), min_size=2, max_size=6), min_size=1))
def test_samples_share_a_prefix_only_as_far_as_it_was_routed_alike(sequences):
    trajectories = []
    for tokens, experts in (np.array(pairs).T for pairs in sequences):
        sample = Sample.of(tokens[1:], np.zeros(len(tokens) - 1), [0] * (len(tokens) - 1))
        trajectories.append(Trajectory.of(tokens[:1], sample.with_routing(experts[:-1, None, None].astype(np.uint8))))
    batch = MicroBatch.of(trajectories, CPU, "shared")
    for path, pairs in zip(batch.layout.paths, sequences, strict=True):
        assert [*zip(batch.inputs[0, path].tolist(), batch.routing[0, path, 0, 0].tolist(), strict=True)] == pairs[:-1]
    prefixes = {tuple(pairs[:length]) for pairs in sequences for length in range(1, len(pairs))}
    assert batch.inputs.numel() == len(prefixes) == computed_tokens([each.keys for each in trajectories], "shared")


LAYOUTS = [
    pytest.param("fsdp", "glm4_moe", {"ep": 2, "cp": 2}),
    pytest.param("fsdp", "qwen3_moe", {"ranks": 2, "lora_rank": 4, "share_prefix": False}, marks=pytest.mark.all),
    pytest.param("megatron", "glm4_moe", {"tp": 2, "pp": 2}),
    pytest.param("megatron", "qwen3_moe", {"ep": 2, "cp": 2}, marks=pytest.mark.all),
]


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "family", "layout"), LAYOUTS, ids=str)
def test_the_policy_replays_in_any_layout_and_the_reference_does_not(backend, family, layout, tmp_path):
    model = load(folder := save_model(tmp_path / "model", family, num_hidden_layers=4))
    examples = routed_examples(model.config)
    expected = replayed_backward(model, examples)
    norm = torch.nn.utils.get_total_norm([each.grad for each in model.parameters()]).item()
    with torch.no_grad():
        own = torch.cat([logprobs_of(model, prompt, tokens, TEMPERATURE) for prompt, tokens, _ in episodes()]).numpy()
    assert np.abs(own - expected).mean() > 0.01

    trainer = {"backend": backend, "python": PYTHONS.get(backend), "routing_replay": True}
    trainer |= {"micro_batch_tokens": 25, "gradient_checkpointing": True} | layout
    with Cluster(tmp_path) as cluster:
        ranks = cluster.run(cluster.trainer(config_for(folder, trainer=trainer, algorithm={"kl": 0.1})))
        actual = cluster.run(ranks.forward_backward(examples, LossSpec(temperature=TEMPERATURE)))
        reference = cluster.run(ranks.forward(examples, "reference", TEMPERATURE))
        actual_norm = cluster.run(ranks.optim_step(0.0))
    np.testing.assert_allclose(np.concatenate(actual), expected, atol=1e-4)
    np.testing.assert_allclose(np.concatenate(reference), own, atol=1e-4)
    assert "lora_rank" in layout or actual_norm == pytest.approx(norm, rel=1e-4)


def check(out, device, model, dtype):
    """In half precision, the error may be little more than that of transformers itself."""
    config = config_for(model, dtype=dtype, trainer={"compile": True, "micro_batch_tokens": 8, "routing_replay": True})
    learner = FsdpLearner(TrainerSpec(config=config, model=model, rank=0, gpu=None, rendezvous="", host=""), device)
    plain, gradients, graphs = load(model).to(device, getattr(torch, dtype)), [], []
    examples = routed_examples(plain.config)
    for each in (getattr(torch, dtype), torch.float32):
        replayed_backward(plain.to(each), examples)
        gradients.append(torch.cat([each.grad.flatten().float() for each in plain.parameters()]))
    own, expected = gradients
    compiled(print)
    torch._dynamo.config.suppress_errors = False  # which that has set, so that nothing falls back to eager code
    for budget, recompute in [(60, 0.0), (45, 0.5), (10_000, 1.0)]:
        learner._network.zero_grad()
        accumulate_share(learner, examples, 0, 1, budget, device, recompute=recompute)
        actual = torch.cat([each.grad.full_tensor().flatten() for each in learner._network.parameters()])
        errors = [((each - expected).norm() / expected.norm()).item() for each in (actual, own)]
        graphs.append(counters["stats"]["unique_graphs"])
        print(f"errors {errors[0]:.2g} and {errors[1]:.2g}, {graphs[-1]} graphs, {dict(counters['graph_break'])}")
        assert errors[0] < 1e-4 + 1.5 * errors[1]
    assert 0 < graphs[-1] < plain.config.num_hidden_layers, "layers and numbers of tokens share their compiled code"
    assert device.type == "cpu" or not counters["graph_break"]


@pytest.mark.slow
@pytest.mark.gpu
def test_compiled_layers_replay_with_no_break_in_their_graph(tmp_path):
    cases = {
        "compiled": {"model": save_model(tmp_path / "model", "qwen3_moe", num_hidden_layers=6), "dtype": "bfloat16"}
    }
    failures = run_cases(sys.executable, __name__, 1, "cuda", cases, tmp_path)
    print((tmp_path / "log").read_text()[-2000:])
    assert not failures["compiled"], failures["compiled"]


if __name__ == "__main__":
    serve_cases(check)
