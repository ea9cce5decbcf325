import functools
import itertools

import numpy as np
import pytest
import torch
import transformers.models.lfm2.modeling_lfm2
from torch.utils.checkpoint import checkpoint

from pitstop.trainers.fsdp.policy import Critic, Policy
from pitstop.trainers.fsdp.prefix_sharing import share_prefixes
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trajectory import TokenSpan, Trajectory
from tests.support.models import FAMILIES, VOCABULARY, logprobs_of, random_model

PROMPT = [5, 6, 7, 8, 9]
TURNS = [  # given and sampled tokens by turns
    [PROMPT, [10, 11, 12]],
    [PROMPT, [10, 13], [20, 21, 22], [14, 15]],
    [PROMPT, [16]],
    [[1], [2, 3, 4, 5, 6, 7, 8, 9, 10]],
    [PROMPT, [10, 11, 12]],
    [[5, 6], [7, 8, 9, 30]],
]
PADDED_ONLY = {"gemma2"}  # soft-capped scores
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "factor": 2.0}


def trajectory_of(turns):
    bounds = list(itertools.pairwise([0, *itertools.accumulate(map(len, turns))]))
    spans = [TokenSpan(start, stop, 0) for start, stop in bounds[1::2]]
    return Trajectory(np.concatenate(turns), spans, np.zeros(0))


TRAJECTORIES = [trajectory_of(turns) for turns in TURNS]


def batch_of(packing, trajectories=TRAJECTORIES, device="cpu", recompute=0.0):
    return MicroBatch.of(trajectories, torch.device(device), packing, 0.6, recompute)


def own_logprobs(model):
    return torch.cat(
        [logprobs_of(model, each.tokens[:1], each.tokens[1:], 0.6)[each.mask[1:]] for each in TRAJECTORIES]
    )


def with_gradients(model, outputs):
    weights = torch.linspace(-1, 2, len(outputs), device=outputs.device)
    return outputs, torch.autograd.grad(outputs, [each for each in model.parameters() if each.requires_grad], weights)


def assert_alike(actual, expected):
    torch.testing.assert_close(actual[0], expected[0], atol=1e-4, rtol=0)
    torch.testing.assert_close(actual[1], expected[1], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients_are_the_models_own_however_they_are_packed(family):
    model = random_model(family)
    expected = with_gradients(model, own_logprobs(model))
    shares = share_prefixes(model)
    assert shares == (family not in PADDED_ONLY)
    for packing in ["padded", "packed", "shared"] if shares else ["padded"]:
        for chunk in (3, 1000):
            assert_alike(with_gradients(model, Policy(model, chunk * VOCABULARY)(batch_of(packing))), expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "nemotron_h", "gpt_oss", "deepseek_v3"])
def test_hybrids_sinks_and_latent_attention_are_packed(family, device):
    model = random_model(family).to(device)
    getattr(model.model, "visual", torch.nn.Identity()).requires_grad_(False)
    expected = with_gradients(model, own_logprobs(model))
    assert share_prefixes(model)
    for packing in ["packed", "shared"]:
        assert_alike(with_gradients(model, Policy(model)(batch_of(packing, device=device))), expected)


def test_a_recurrent_layer_whose_kernel_is_not_known_takes_padded_batches(monkeypatch, caplog):
    kernels = transformers.models.lfm2.modeling_lfm2
    known = kernels.causal_conv1d_fn
    monkeypatch.setattr("pitstop.trainers.fsdp.recurrent._KERNELS", {})
    monkeypatch.setattr(kernels, "causal_conv1d_fn", getattr(known, "kernel", known))
    assert not share_prefixes(random_model("lfm2")) and "do not give the states" in caplog.text


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite"])
@pytest.mark.parametrize("recompute", [0.0, 0.5])
def test_the_fused_head_gives_the_same(family, recompute, monkeypatch):
    monkeypatch.setattr("pitstop.trainers.fsdp.policy.compiled", lambda function: function)
    model = random_model(family)
    outputs = Policy(model, fused_logits=7 * VOCABULARY)(batch_of("padded", recompute=recompute), fused=True)
    assert_alike(with_gradients(model, outputs), with_gradients(model, own_logprobs(model)))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_windows_hold_and_recomputed_layers_keep_the_layout_of_their_own_micro_batch(device):
    kinds = ["sliding_attention", "full_attention"]
    model = random_model("qwen3", use_sliding_window=True, sliding_window=8, layer_types=kinds).to(device)
    expected = with_gradients(model, own_logprobs(model))
    assert share_prefixes(model)
    for layer in model.model.layers:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    outputs = [Policy(model)(batch_of("shared", some, device)) for some in (TRAJECTORIES[:2], TRAJECTORIES[2:])]
    assert_alike(with_gradients(model, torch.cat(outputs)), expected)


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("gemma2", {}, "softcap"),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 64}, "place in the row"),
        (
            "llama4_text",
            {"num_local_experts": 2, "intermediate_size_mlp": 64, "attn_temperature_tuning": False},
            "mask",
        ),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "longest sequence"),
        ("llama", {"rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 1024}}, "longest sequence"),
    ],
)
def test_a_model_that_cannot_share_says_why_and_is_left_as_it_was(family, settings, reason, caplog, monkeypatch):
    monkeypatch.setitem(FAMILIES, family, FAMILIES.get(family, {}))
    model = random_model(family, **settings)
    monkeypatch.setattr(type(model), "base_model_prefix", "model")  # Llama 4 names a decoder that it does not have
    before = own_logprobs(model)
    assert not share_prefixes(model) and reason in caplog.text
    assert torch.equal(own_logprobs(model), before)


@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2"])
def test_a_checkpoint_in_half_precision_is_judged_alike(family):
    model = random_model(family).bfloat16()
    assert share_prefixes(model) == (family not in PADDED_ONLY)
    assert {parameter.dtype for parameter in model.parameters()} == {torch.bfloat16}


def test_values_are_the_same_padded_or_shared():
    critic = Critic(model := random_model())
    torch.nn.init.normal_(critic.head)
    expected = with_gradients(critic, critic(batch_of("padded")))
    assert share_prefixes(model)
    assert_alike(with_gradients(critic, critic(batch_of("shared"))), expected)


@pytest.mark.parametrize("packing", ["padded", "packed", "shared"])
def test_an_empty_micro_batch_gives_every_parameter_a_gradient_of_zero(packing):
    model = random_model()
    assert share_prefixes(model)
    outputs, gradients = with_gradients(model, Policy(model)(batch_of(packing, [])))
    assert len(outputs) == 0 and not any(gradient.any() for gradient in gradients)


def test_each_prefix_is_computed_once_and_logits_only_where_a_sampled_token_follows():
    model = random_model()
    assert share_prefixes(model)
    tokens, logits = [], []
    model.model.norm.register_forward_hook(lambda _, __, states: tokens.append(states.shape[:2]))
    model.lm_head.register_forward_hook(lambda _, __, output: logits.append(output.numel() // VOCABULARY))
    Policy(model, 8 * VOCABULARY)(batch_of("shared"))
    assert tokens == [(1, 21)] and logits == [0, 5, 8, 7]
