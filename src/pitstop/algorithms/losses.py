"""Losses. Each gives a value for every sampled token, which depends on no sequence but the token's own."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Tokens:
    """Every tensor has an entry for each sampled token, one sequence after another."""

    logprobs: Tensor  # under the policy as it is now; only these have a gradient
    old_logprobs: Tensor  # under the policy before this batch's first update
    sampling_logprobs: Tensor  # the engine's, perhaps under an earlier version
    reference_logprobs: Tensor | None  # under the reference model, or the teacher
    advantages: Tensor
    lengths: list[int]  # of the sequences

    @property
    def log_ratios(self) -> Tensor:
        return (self.logprobs - self.old_logprobs).clamp(max=20)  # an infinite ratio has a NaN gradient, even clipped


def clipped(tokens: Tokens, low: float, high: float) -> Tensor:
    """PPO's surrogate."""
    return _surrogate(tokens.log_ratios.exp(), tokens.advantages, low, high)


def gspo(tokens: Tokens, low: float, high: float) -> Tensor:
    """A sequence is weighted and clipped as one, by the geometric mean of its tokens' ratios."""
    return _surrogate(_sequence_ratios(tokens, "mean"), tokens.advantages, low, high)


def rloo(tokens: Tokens, low: float, high: float) -> Tensor:
    """A sequence is one action, so its ratio is the product of its tokens'."""
    return _surrogate(_sequence_ratios(tokens, "sum"), tokens.advantages, low, high)


def cispo(tokens: Tokens, low: float, high: float) -> Tensor:
    """It clips the weight of a token's gradient, where PPO drops the gradient."""
    return -tokens.log_ratios.exp().clamp(1 - low, 1 + high).detach() * tokens.advantages * tokens.logprobs


def distill(tokens: Tokens, low: float, high: float) -> Tensor:
    """The reverse KL to the teacher: a token's advantage is how much likelier the teacher finds it."""
    assert tokens.reference_logprobs is not None
    advantages = tokens.advantages + tokens.reference_logprobs - tokens.old_logprobs
    return _surrogate(tokens.log_ratios.exp(), advantages, low, high)


def kl(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """GRPO's estimate of the KL from the policy to the reference, which is never negative."""
    log_ratios = (reference_logprobs - logprobs).clamp(max=20)
    return log_ratios.exp() - log_ratios - 1


def importance(tokens: Tokens, cap: float) -> Tensor:
    """Truncated weights that correct for tokens having been sampled by another policy than the old one."""
    return (tokens.old_logprobs - tokens.sampling_logprobs).exp().clamp(max=cap)


def value_error(values: Tensor, returns: Tensor) -> Tensor:
    return (values - returns).square() / 2


def _surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def _sequence_ratios(tokens: Tokens, reduction: str) -> Tensor:
    """Each token has its sequence's ratio as its value, and its own logprob's gradient."""
    lengths = torch.tensor(tokens.lengths, device=tokens.logprobs.device)
    of_sequences = torch.segment_reduce(tokens.log_ratios.detach(), reduction, lengths=lengths).clamp(max=20)
    return (of_sequences.repeat_interleave(lengths) + (tokens.logprobs - tokens.logprobs.detach())).exp()
