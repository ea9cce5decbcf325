"""Gives trajectories sampling masks, and says what plain transformers makes of those."""

import numpy as np
import torch
from msgspec.structs import replace

from pitstop.ragged import Ragged
from pitstop.trajectory import SAMPLING_MASK
from tests.support.models import VOCABULARY


def with_random_mask(trajectory, draws):
    rows = [
        np.union1d(draws.integers(VOCABULARY, size=draws.integers(9)), token) for token in trajectory.sampled_tokens
    ]
    return replace(trajectory, extras={SAMPLING_MASK: Ragged.of(rows)})


def sets_of(holder):
    """Returns the ids that were kept for each sampled token of a sample or a trajectory."""
    mask = holder.extras[SAMPLING_MASK]
    return [mask[row : row + 1].values.tolist() for row in range(len(mask))]


def logits_of(model, trajectory, temperature):
    """Returns the tempered logits from which each sampled token was drawn."""
    tokens = torch.tensor(trajectory.tokens[None, :-1], dtype=torch.long, device=model.device)
    return model(tokens).logits[0, np.flatnonzero(trajectory.mask[1:])].float() / temperature


def outputs_of(model, trajectory, temperature):
    """Returns for each sampled token its logprob over any mask, and beside it the entropy of the whole vocabulary."""
    logits = logits_of(model, trajectory, temperature)
    dropped = torch.zeros_like(logits)
    for row, ids in enumerate(sets_of(trajectory) if trajectory.extras else ()):
        dropped[row], dropped[row, ids] = -torch.inf, 0
    logprobs = (logits + dropped).log_softmax(-1)[range(len(logits)), trajectory.sampled_tokens.tolist()]
    return torch.stack([logprobs, torch.distributions.Categorical(logits=logits).entropy()], 1)


@torch.no_grad()
def assert_truncated(model, trajectory, params, judged=slice(None)):
    """Checks the masks of the `judged` tokens against top-k and top-p, and their logprobs against the masks."""
    probs = logits_of(model, trajectory, params.temperature).softmax(-1)
    for row, ids in list(enumerate(sets_of(trajectory)))[judged]:
        likeliest, kept = probs[row].topk(min(params.top_k, VOCABULARY)).values, probs[row, ids]
        assert len(ids) <= params.top_k and kept.sum() > likeliest[: len(ids)].sum() - 1e-4, "they are the likeliest"
        assert kept.sum() > params.top_p * likeliest.sum() - 1e-4 and kept.sum() - kept.min() < params.top_p + 1e-4
    expected = outputs_of(model, trajectory, params.temperature)[:, 0]
    assert (expected - torch.tensor(trajectory.logprobs))[judged].abs().max() < 1e-3
