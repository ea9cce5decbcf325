import pytest
import torch

from pitstop.protocols import Example, Sample, Trajectory
from pitstop.trainers.fsdp.policy import Policy
from pitstop.trainers.micro_batch import MicroBatch
from tests.support.models import FAMILIES, VOCABULARY, logprobs_of, random_model

PAIRS = [([5, 6, 7, 8, 9], [10, 11, 12]), ([1], [2, 3, 4, 5, 6, 7, 8, 9, 10]), ([4, 4], [9])]


def logprobs(policy):
    examples = [Example(Trajectory.of(p, Sample(t, [0.0] * len(t), [0] * len(t))), 1.0) for p, t in PAIRS]
    batch = MicroBatch.of(examples, torch.device("cpu"))
    return policy(batch.inputs, batch.predicts, batch.targets)


@pytest.mark.parametrize("chunk", [3, 1000])
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients_are_the_models_own(family, chunk):
    model = random_model(family)
    expected = torch.cat([logprobs_of(model, prompt, tokens, 0.6) for prompt, tokens in PAIRS])
    actual = logprobs(Policy(model, 0.6, chunk * VOCABULARY))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(values.sum(), list(model.parameters())) for values in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


def test_logits_are_made_only_for_sampled_tokens_and_a_chunk_at_a_time():
    model, positions = random_model(), []
    model.lm_head.register_forward_hook(lambda _, __, logits: positions.append(logits.numel() // VOCABULARY))
    logprobs(Policy(model, 1.0, 5 * VOCABULARY))
    assert positions == [0, 5, 5, 3]
