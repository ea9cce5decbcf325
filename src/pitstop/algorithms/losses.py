"""Defines the losses. Each gives a value for every sampled token, which depends on no episode but the token's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pitstop.config.schema import KlEstimator


@dataclass(frozen=True)
class LossInputs:
    """Holds a loss's inputs. Every tensor has an entry for each sampled token, one sequence after another."""

    logprobs: Tensor  # under the policy as it is now; only these have a gradient
    old_logprobs: Tensor  # under the policy before this batch's first update
    sampling_logprobs: Tensor  # the engine's, perhaps under an earlier version; empty unless the loss reads them
    reference_logprobs: Tensor | None  # under the reference model, or the teacher
    advantages: Tensor
    lengths: list[int]  # of the sequences
    episode_log_ratios: Sequence[float | None] = ()  # for each sequence that is only one segment of its episode
    episode_sampling_log_ratios: Sequence[float | None] = ()  # likewise, of the old policy to the engine

    @property
    def log_ratios(self) -> Tensor:
        return _log_ratios(self.logprobs, self.old_logprobs)


def clipped(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns PPO's clipped surrogate loss."""
    return _surrogate(inputs.log_ratios.exp(), inputs.advantages, low, high)


def gspo(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns GSPO's loss, which weights and clips an episode as one, by the geometric mean of its tokens' ratios."""
    return _surrogate(_episode_ratios(inputs, EPISODE_REDUCTIONS["gspo"]), inputs.advantages, low, high)


def rloo(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns RLOO's loss. An episode is one action, so its ratio is the product of its tokens' ratios."""
    return _surrogate(_episode_ratios(inputs, EPISODE_REDUCTIONS["rloo"]), inputs.advantages, low, high)


# The losses that take one ratio for an episode, and how each makes its logarithm from those of the tokens' ratios.
EPISODE_REDUCTIONS = {"gspo": "mean", "rloo": "sum"}


def episode_log_ratio(logprobs: np.ndarray, old_logprobs: np.ndarray, reduction: str) -> float:
    """Computes for all segments of an episode what those losses compute for a sequence that is a whole episode."""
    log_ratios = _log_ratios(torch.tensor(logprobs), torch.tensor(old_logprobs))
    return torch.segment_reduce(log_ratios, reduction, lengths=torch.tensor([len(log_ratios)])).item()


def cispo(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns CISPO's loss, which clips the weight of a token's gradient where PPO drops the gradient."""
    return -inputs.log_ratios.exp().clamp(1 - low, 1 + high).detach() * inputs.advantages * inputs.logprobs


def distill(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns the reverse KL loss to the teacher: a token's advantage is how much likelier the teacher finds it."""
    assert inputs.reference_logprobs is not None
    advantages = inputs.advantages + inputs.reference_logprobs - inputs.old_logprobs
    return _surrogate(inputs.log_ratios.exp(), advantages, low, high)


def cross_entropy(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns the loss of supervised fine-tuning: each token's negative logprob, weighted by its advantage."""
    return -inputs.advantages * inputs.logprobs


def linear(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns each logprob times its advantage, which stands for a gradient that was computed elsewhere."""
    return inputs.advantages * inputs.logprobs


Loss = Callable[[LossInputs, float, float], Tensor]
LOSSES: dict[str, Loss] = {loss.__name__: loss for loss in (clipped, gspo, rloo, cispo, distill, cross_entropy, linear)}
SURROGATES = ("clipped", "gspo", "rloo")  # the losses to which a dual clip applies


def dual_clipped(loss: Tensor, advantages: Tensor, bound: float) -> Tensor:
    """Limits the ratio of a surrogate loss where the advantage is negative, on which side PPO leaves it unbounded."""
    return torch.where(advantages < 0, torch.minimum(loss, -bound * advantages), loss)


def kl(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator = "k3") -> Tensor:
    """Returns each token's estimate of the KL from the policy to the reference. GRPO's is `k3`.

    `k1` and `k3` estimate the KL without bias, but only `k2` does so for its gradient.
    """
    log_ratios = logprobs - reference_logprobs
    match estimator:
        case "k1":
            return log_ratios
        case "abs":
            return log_ratios.abs()
        case "k2":
            return log_ratios.square() / 2
        case "k3":
            inverse = (-log_ratios).clamp(max=20)
            return inverse.exp() - inverse - 1


def sampling_ratios(inputs: LossInputs, by_episode: bool) -> Tensor:
    """Returns the old policy's probability over the engine's: of each token, or for each token of its whole episode."""
    log_ratios = inputs.old_logprobs - inputs.sampling_logprobs
    if by_episode:
        log_ratios = _of_episodes(log_ratios, inputs.lengths, "sum", inputs.episode_sampling_log_ratios)
    return log_ratios.exp()


def importance(ratios: Tensor, cap: float, floor: float | None = None) -> Tensor:
    """Returns importance weights: the ratios truncated at `cap` or, with a `floor`, zero outside those two bounds."""
    return ratios.clamp(max=cap) if floor is None else torch.where((ratios < floor) | (ratios > cap), 0, ratios)


def value_error(values: Tensor, returns: Tensor) -> Tensor:
    return (values - returns).square() / 2


def _surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def _log_ratios(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(max=20)  # an infinite ratio has a NaN gradient, even clipped


def _episode_ratios(inputs: LossInputs, reduction: str) -> Tensor:
    """Returns for each token its episode's ratio, with the gradient of the token's own logprob."""
    log_ratios = _of_episodes(inputs.log_ratios.detach(), inputs.lengths, reduction, inputs.episode_log_ratios)
    return (log_ratios.clamp(max=20) + (inputs.logprobs - inputs.logprobs.detach())).exp()


def _of_episodes(values: Tensor, lengths: list[int], reduction: str, known: Sequence[float | None]) -> Tensor:
    """Gives each token the reduction over its sequence, or the `known` one of an episode that has other segments."""
    counts = torch.tensor(lengths, device=values.device)
    of_sequences = torch.segment_reduce(values, reduction, lengths=counts)
    if given := {place: value for place, value in enumerate(known) if value is not None}:
        of_sequences[list(given)] = of_sequences.new_tensor(list(given.values()))
    return of_sequences.repeat_interleave(counts)
