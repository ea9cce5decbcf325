import collections
import random

import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from pitstop.engines.serving.sampling import sample
from pitstop.messages import SamplingParams


def truncated(logits, params):
    """Returns the probabilities from which transformers would sample."""
    scores = logits[None] / params.temperature
    scores = TopKLogitsWarper(params.top_k or len(logits))(None, scores)
    return TopPLogitsWarper(params.top_p)(None, scores)[0].softmax(0)


def test_each_row_of_a_batch_follows_its_own_top_p_and_top_k():
    logits, draws, repeats = 2 * torch.randn(200, generator=torch.Generator().manual_seed(0)), random.Random(0), 4000
    kinds = [
        SamplingParams(1, 0.7, top_p=0.8),
        SamplingParams(1, 1.0, top_k=3),
        SamplingParams(1, 1.5, top_p=0.8, top_k=20),
        SamplingParams(1, 1.0, top_p=1e-9),
        SamplingParams(1, 1.0, top_k=10_000),
        SamplingParams(1, 1.0),
    ]
    settings = kinds * repeats
    tokens, logprobs, _ = sample(logits.expand(len(settings), -1), settings, [draws.random() for _ in settings])
    for first, params in enumerate(kinds):
        probs, own = truncated(logits, params), tokens[first :: len(kinds)]
        assert logprobs[first :: len(kinds)] == pytest.approx(probs[own].log().tolist(), abs=1e-5)
        counts = collections.Counter(own)
        assert [counts[token] / repeats for token in range(200)] == pytest.approx(probs.tolist(), abs=0.03)
