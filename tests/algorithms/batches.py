"""From rewards to a loss, by the parts that a run uses."""

import numpy as np
import torch

from pitstop.algorithms.credit import AdvantageEstimator
from pitstop.algorithms.objective import Objective, token_weights
from pitstop.algorithms.registry import algorithm_of, loss_of
from pitstop.trajectory import Example, Sample, Trajectory


def scored(reward, longest_turn, logprobs, reference=None, values=None):
    """Returns an example that has what its advantages are computed from."""
    segment = Trajectory.of([0], Sample.of([0] * len(logprobs), logprobs, [0] * len(logprobs)))
    return Example([segment], reference=reference, reward=reward, longest_turn=longest_turn, values=values)


def examples_for(config, groups, old=()):
    """Gives the groups' examples their advantages, their weights and any old logprobs."""
    AdvantageEstimator(config)(groups)
    examples = [example for group in groups for example in group]
    lengths = [example.sampled_count for example in examples]
    weights = token_weights(lengths, algorithm_of(config).average, config.rollout.max_tokens)
    for index, example in enumerate(examples):
        example.weight, example.old = weights[index], np.array(old[index]) if old else None
    return examples


def policy_loss(config, examples, logprobs):
    return Objective(loss_of(config)).policy(examples, torch.cat(list(logprobs)))
