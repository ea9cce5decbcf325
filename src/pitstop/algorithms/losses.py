"""Defines the losses. Each gives a value for every sampled token, which depends on no episode but the token's own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pitstop.config.schema import Importance, KlCorrection, KlEstimator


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
IMPORTANCE_REDUCTIONS = {"sequence": "sum", "sequence_mask": "mean"}  # likewise for importance weights


def episode_log_ratio(logprobs: np.ndarray, old_logprobs: np.ndarray, reduction: str) -> float:
    """Computes for all segments of an episode what those losses compute for a sequence that is a whole episode."""
    log_ratios = torch.tensor(logprobs - old_logprobs)
    return torch.segment_reduce(log_ratios, reduction, lengths=torch.tensor([len(log_ratios)])).item()


def cispo(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns CISPO's loss, which clips the weight of a token's gradient where PPO drops the gradient."""
    return -inputs.log_ratios.exp().clamp(1 - low, 1 + high).detach() * inputs.advantages * inputs.logprobs


def dppo_tv(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns DPPO's loss, which drops a token once its probability has fallen by `low` or risen by `high`."""
    return _dppo(inputs, (inputs.logprobs.exp() - inputs.old_logprobs.exp()).abs(), low, high)


def dppo_kl(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns DPPO's loss with another divergence: the KL of the choice between the token and all others."""
    now, old = inputs.logprobs.exp(), inputs.old_logprobs.exp()
    of_others = (1 - old) * ((1 - old + 1e-8) / (1 - now + 1e-8)).log()
    return _dppo(inputs, old * (inputs.old_logprobs - inputs.logprobs) + of_others, low, high)


def sapo(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns SAPO's loss, which has a sigmoid in place of the clip. Its temperatures are 1 / `low` and 1 / `high`."""
    widths = torch.full_like(inputs.advantages, low).masked_fill(inputs.advantages > 0, high)
    return -inputs.advantages * 4 * widths * ((inputs.log_ratios.exp() - 1) / widths).sigmoid()


def taught(inputs: LossInputs, limit: float | None = None) -> LossInputs:
    """Adds to each advantage how much likelier the teacher finds the token. A surrogate then lowers the reverse KL."""
    assert inputs.reference_logprobs is not None
    penalties = kl(inputs.logprobs.detach(), inputs.reference_logprobs, "k1", limit)
    return replace(inputs, advantages=inputs.advantages - penalties)


def cross_entropy(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns the loss of supervised fine-tuning: each token's negative logprob, weighted by its advantage."""
    return -inputs.advantages * inputs.logprobs


def linear(inputs: LossInputs, low: float, high: float) -> Tensor:
    """Returns each logprob times its advantage, which stands for a gradient that was computed elsewhere."""
    return inputs.advantages * inputs.logprobs


Loss = Callable[[LossInputs, float, float], Tensor]
LOSSES: dict[str, Loss] = {
    **{loss.__name__: loss for loss in (clipped, gspo, rloo, cispo, dppo_tv, dppo_kl, sapo, cross_entropy, linear)},
    "distill": clipped,  # of inputs that are `taught`
}
# `algorithm.dual_clip` applies `dual_clipped` to the surrogates, and `ratio_capped` to the divergences.
SURROGATES = ("clipped", "gspo", "rloo", "distill")
DIVERGENCES = ("dppo_tv", "dppo_kl")


def dual_clipped(loss: Tensor, advantages: Tensor, bound: float) -> Tensor:
    """Limits the ratio of a surrogate loss where the advantage is negative, on which side PPO leaves it unbounded."""
    return torch.where(advantages < 0, torch.minimum(loss, -bound * advantages), loss)


def ratio_capped(loss: Tensor, inputs: LossInputs, bound: float) -> Tensor:
    """Limits the ratio by which DPPO's loss weights a token's gradient, whatever the advantage."""
    return loss * (bound / inputs.log_ratios.detach().exp()).clamp(max=1)


def kl(
    logprobs: Tensor,
    reference_logprobs: Tensor,
    estimator: KlEstimator = "k3",
    limit: float | None = None,
    weights: Tensor | float = 1.0,
) -> Tensor:
    """Returns each token's estimate of the KL from the policy to the reference, weighted and then clamped to `limit`.

    `k1` and `k3` estimate the KL without bias, but only `k2` does so for its gradient, which `k1+` and `k3+` borrow.
    """
    log_ratios = logprobs - reference_logprobs
    match estimator:
        case "k1":
            estimates = log_ratios
        case "abs":
            estimates = log_ratios.abs()
        case "k2":
            estimates = log_ratios.square() / 2
        case "k3":
            inverse = (-log_ratios).clamp(max=20)
            estimates = inverse.exp() - inverse - 1
        case "k1+" | "k3+":
            values = kl(logprobs.detach(), reference_logprobs, "k1" if estimator == "k1+" else "k3", limit, weights)
            k2 = kl(logprobs, reference_logprobs, "k2", None, weights)
            return values + (k2 - k2.detach())
    return (weights * estimates).clamp(-limit, limit) if limit else weights * estimates


def kl_weights(inputs: LossInputs, correction: KlCorrection | None) -> Tensor | float:
    """Returns the ratios through which a KL's gradient takes into account that the policy chooses the tokens."""
    if correction is None:
        return 1.0
    base = inputs.sampling_logprobs if correction == "sampling" else inputs.logprobs.detach()
    return _log_ratios(inputs.logprobs, base).exp()


def importance(inputs: LossInputs, level: Importance, cap: float, floor: float | None = None) -> Tensor:
    """Returns the old policy's probabilities over the engine's, truncated at `cap` or masked outside the two bounds."""
    log_ratios = judged = inputs.old_logprobs - inputs.sampling_logprobs
    if level in IMPORTANCE_REDUCTIONS:
        known = inputs.episode_sampling_log_ratios
        judged = _of_episodes(log_ratios, inputs.lengths, IMPORTANCE_REDUCTIONS[level], known)
    weights = (judged if level == "sequence" else log_ratios).clamp(max=20).exp()
    if floor is None and level != "sequence_mask":
        return weights.clamp(max=cap)
    return torch.where((judged.exp() < (floor or 0)) | (judged.exp() > cap), 0, weights)


def mismatch(old_logprobs: np.ndarray, sampling_logprobs: np.ndarray) -> float:
    """Returns the mean factor between the trainer's and the engine's probability of an episode's tokens."""
    return float(np.exp(np.abs(old_logprobs - sampling_logprobs).clip(max=20)).mean())


def value_error(values: Tensor, returns: Tensor) -> Tensor:
    return (values - returns).square() / 2


def clipped_value_error(values: Tensor, returns: Tensor, old_values: Tensor, bound: float) -> Tensor:
    """Returns PPO's clipped value loss, which does not fall once a value is further than `bound` from its old one."""
    near = values.clamp(old_values - bound, old_values + bound)
    return torch.maximum(value_error(values, returns), value_error(near, returns))


def _dppo(inputs: LossInputs, divergences: Tensor, low: float, high: float) -> Tensor:
    """Drops the tokens that have moved too far in the direction in which their advantage pushes them."""
    log_ratios = inputs.log_ratios.detach()
    risen, fallen = (log_ratios > 0) & (divergences > high), (log_ratios < 0) & (divergences > low)
    dropped = torch.where(inputs.advantages > 0, risen, fallen)
    return -log_ratios.exp().masked_fill(dropped, 0) * inputs.advantages * inputs.logprobs


def _surrogate(ratios: Tensor, advantages: Tensor, low: float, high: float) -> Tensor:
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - low, 1 + high) * advantages)


def _log_ratios(logprobs: Tensor, old_logprobs: Tensor) -> Tensor:
    return (logprobs - old_logprobs).clamp(max=20)  # an infinite ratio has a NaN gradient, even clipped


def _episode_ratios(inputs: LossInputs, reduction: str) -> Tensor:
    """Returns for each token its episode's ratio, with the gradient of the token's own logprob."""
    logprobs = inputs.logprobs.detach()
    log_ratios = _of_episodes(logprobs - inputs.old_logprobs, inputs.lengths, reduction, inputs.episode_log_ratios)
    return (log_ratios + (inputs.logprobs - logprobs)).clamp(max=10).exp()  # past that, one episode would be the batch


def _of_episodes(values: Tensor, lengths: list[int], reduction: str, known: Sequence[float | None]) -> Tensor:
    """Gives each token the reduction over its sequence, or the `known` one of an episode that has other segments."""
    counts = torch.tensor(lengths, device=values.device)
    of_sequences = torch.segment_reduce(values, reduction, lengths=counts)
    if given := {place: value for place, value in enumerate(known) if value is not None}:
        of_sequences[list(given)] = of_sequences.new_tensor(list(given.values()))
    return of_sequences.repeat_interleave(counts)
