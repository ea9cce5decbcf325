"""From rewards to a loss, by the parts that a run uses."""

import torch

from pitstop.algorithms.credit import AdvantageEstimator
from pitstop.algorithms.objective import Objective, token_weights
from pitstop.algorithms.registry import algorithm_of
from pitstop.protocols import Example, Sample, Trajectory


def examples_for(config, groups, old):
    """`groups` are of outcomes, and `old` has the old logprobs of each."""
    outcomes, credits = [outcome for group in groups for outcome in group], AdvantageEstimator(config)(groups)
    lengths = [len(outcome.logprobs) for outcome in outcomes]
    weights = token_weights(lengths, algorithm_of(config).average, config.rollout.max_tokens)
    return [
        Example(
            Trajectory.of([0], Sample([0] * length, list(outcome.logprobs), [0] * length)),
            weight,
            credit.advantages,
            before,
            list(outcome.reference),
            credit.returns,
        )
        for outcome, length, weight, credit, before in zip(outcomes, lengths, weights, credits, old, strict=True)
    ]


def loss_of(config, examples, logprobs):
    return Objective(config).policy(examples, torch.cat(list(logprobs)))
