"""A head's logprobs over sampling masks, and its entropies, against plain torch."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from pitstop.ragged import Ragged
from pitstop.trainers.compiled import compiled
from pitstop.trainers.fsdp.policy import Policy
from pitstop.trainers.fsdp.prefix_sharing import share_prefixes
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.softmax import entropy_parts, masked_parts, pooled_entropy, softmax_parts
from tests.support.masks import outputs_of, with_random_mask
from tests.support.models import VOCABULARY, random_model
from tests.trainers.test_policy import TRAJECTORIES, assert_alike

TARGETS = torch.tensor([0, 3, 4, 6, 6])
IDS = torch.tensor([[0, -1, -1], [3, 1, 2], [6, 4, -1], [0, 5, 6], [6, -1, -1]], dtype=torch.int32)
FIRSTS = (0, 4, 8)  # of three ranks with 7 tokens between them, so the last has only padding


def some_logits():
    logits = torch.randn(5, 12, generator=torch.Generator().manual_seed(0))
    logits[0, 2] = -torch.inf  # as a model gives a token that it forbids
    return logits.requires_grad_()


def assert_same_with_gradient(logits, actual, expected):
    torch.testing.assert_close(actual, expected)
    weights = 2.0**16 * torch.arange(5.0)  # as large as a loss scale makes them
    gradients = [
        torch.autograd.grad(each, logits, weights, retain_graph=True)[0] / 2**16 for each in (actual, expected)
    ]
    torch.testing.assert_close(*gradients)


def test_the_softmax_of_a_vocabulary_in_padded_parts_is_that_of_the_whole():
    logits = some_logits()
    whole = (logits[:, :7] / 0.7).log_softmax(-1)
    entropy = -(whole.exp() * whole.clamp(min=-1e4)).sum(-1)
    for asked in ("off", "trained"):
        parts = [softmax_parts(logits[:, at : at + 4], TARGETS - at, 0.7, 7 - at, asked) for at in FIRSTS]
        picked, sums, entropies = zip(*parts, strict=True)
        assert_same_with_gradient(logits, sum(picked) - torch.stack(sums).logsumexp(0), whole[range(5), TARGETS])
    assert_same_with_gradient(logits, pooled_entropy(torch.stack(sums, 1), torch.stack(entropies, 1)), entropy)
    batch = MicroBatch.of([], logits.device, "padded", 0.7, entropy="trained")
    parts = [entropy_parts(logits[:, at : at + 4], batch, 7 - at) for at in FIRSTS]
    assert_same_with_gradient(
        logits, pooled_entropy(*(torch.stack(each, 1) for each in zip(*parts, strict=True))), entropy
    )


def test_a_mask_may_lie_on_any_ranks():
    logits = some_logits()
    parts = [masked_parts(logits[:, at : at + 4], TARGETS - at, IDS - at, 0.7) for at in FIRSTS]
    picked, sums = map(torch.stack, zip(*parts, strict=True))
    kept = (IDS[..., None] == torch.arange(12)).any(1)
    expected = (logits / 0.7).masked_fill(~kept, -torch.inf).log_softmax(-1)[range(5), TARGETS]
    assert_same_with_gradient(logits, picked.sum(0) - sums.logsumexp(0), expected)


def with_gradients(model, outputs, entropy):
    """Weighs the entropies too. Those that are only measured must pass nothing on."""
    weights = torch.linspace(-1, 2, outputs.numel(), device=outputs.device).view(outputs.shape)
    if entropy == "measured":
        outputs = torch.stack([outputs[:, 0], outputs[:, 1].detach()], 1)
    return outputs, torch.autograd.grad(outputs, list(model.parameters()), weights)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("entropy", ["measured", "trained"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_policy_gives_the_models_own_logprobs_and_entropies_on_every_path(masked, entropy, device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr("pitstop.trainers.fsdp.policy.compiled", lambda function: function)
    model, draws = random_model().to(device), np.random.default_rng(0)
    trajectories = [with_random_mask(each, draws) if masked else each for each in TRAJECTORIES]
    expected = with_gradients(model, torch.cat([outputs_of(model, each, 0.6) for each in trajectories]), entropy)
    assert share_prefixes(model)
    policy = Policy(model, 5 * VOCABULARY, 7 * VOCABULARY)
    for packing, fused, recompute in [
        ("padded", False, 0),
        ("shared", False, 0),
        ("packed", True, 0),
        ("shared", True, 1),
    ]:
        batch = MicroBatch.of(trajectories, torch.device(device), packing, 0.6, recompute, entropy)
        assert_alike(with_gradients(model, policy(batch, fused), "trained"), expected)


def test_a_large_eager_micro_batch_measures_only_some_entropies_unless_they_are_trained(monkeypatch):
    monkeypatch.setattr("pitstop.trainers.softmax.CHUNK_LOGITS", VOCABULARY)
    model = random_model()
    found = [
        Policy(model)(MicroBatch.of(TRAJECTORIES, model.device, "padded", entropy=each))
        for each in ("measured", "trained")
    ]
    (some, gradients), (every, expected) = (with_gradients(model, outputs, "measured") for outputs in found)
    measured = some[:, 1].isfinite()
    assert 0 < measured.sum() < len(measured) / 4 and every.isfinite().all()
    torch.testing.assert_close((some[measured], gradients), (every[measured], expected))


def test_a_token_that_was_the_only_one_kept_has_a_logprob_of_zero_and_no_gradient():
    model, [first, *_] = random_model().bfloat16(), TRAJECTORIES
    alone = replace(first, extras={"sampling_mask": Ragged(first.sampled_tokens, [1] * first.sampled_count)})
    logprobs, gradients = with_gradients(model, Policy(model)(MicroBatch.of([alone], model.device, "padded")), "off")
    assert not logprobs.any() and not any(gradient.any() for gradient in gradients)


@pytest.mark.slow
@pytest.mark.parametrize("entropy", ["measured", "trained"])
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.all), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_the_compiled_softmax_keeps_nothing_as_large_as_the_logits_but_them(device, entropy):
    logits = torch.randn(64, 5000, device=device, dtype=torch.bfloat16, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        compiled(softmax_parts)(logits, torch.arange(64, device=device), 0.7, 4990, entropy)
    assert [each.data_ptr() for each in saved if each.numel() >= logits.numel()] == [logits.data_ptr()]
