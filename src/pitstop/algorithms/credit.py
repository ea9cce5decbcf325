"""Turns a batch's rewards into advantages."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from pitstop.algorithms.advantages import gae, overlong_penalty, stretched, whitened
from pitstop.algorithms.custom import custom_advantage
from pitstop.algorithms.losses import kl
from pitstop.algorithms.registry import STANDARDISED, Advantage, algorithm_of, is_own
from pitstop.config.schema import AlgorithmConfig, Config
from pitstop.trajectory import Example


def shaped(reward: float, stopped: bool, settings: AlgorithmConfig) -> float:
    """Returns the reward that an episode's advantage starts from, before any penalty for its length or its KL."""
    if settings.truncated_reward is not None and not stopped:
        return settings.truncated_reward
    return stretched(reward, *settings.reward_range) if settings.reward_range else reward


class AdvantageEstimator:
    """Computes a batch's advantages as the configured algorithm does: within each group, or by GAE for each token."""

    def __init__(self, config: Config) -> None:
        self._settings, self._algorithm = config.algorithm, algorithm_of(config)
        self._max_tokens, self._samples = config.rollout.max_tokens, config.rollout.samples
        self._kl = self._settings.kl if self._algorithm.kl_in_reward else 0
        self._advantage = self._algorithm.advantage
        if is_own(self._settings.advantage):
            self._advantage = custom_advantage(self._settings.advantage)
        elif self._advantage in STANDARDISED:
            self._advantage = partial(self._advantage, eps=self._settings.advantage_eps)

    def __call__(self, groups: Sequence[Sequence[Example]]) -> None:
        """Sets each example's `advantages`, and its `returns` if it has `values`.

        It reads `reward`, `longest_turn` and, for a KL penalty in the reward, `reference` and `old`.
        """
        examples = [example for group in groups for example in group]
        if self._advantage is None:
            self._by_token(examples)
        else:
            for group in groups:
                self._within(group, self._advantage)
        if self._algorithm.whitens:
            raw = [np.broadcast_to(example.advantages, example.sampled_count) for example in examples]
            for example, advantages in zip(examples, whitened(raw), strict=True):
                example.advantages = advantages

    def _within(self, group: Sequence[Example], advantage: Advantage) -> None:
        rewards = [self._total_reward(example) for example in group]
        # An episode whose whole group has failed has nothing to be compared with.
        advantages = [0.0] if len(group) == 1 < self._samples else advantage(rewards)
        for example, value in zip(group, advantages, strict=True):
            example.advantages = value

    def _by_token(self, examples: Sequence[Example]) -> None:
        """Computes GAE. Without a value model it uses lambda 1, which gives the discounted return."""
        lam = self._settings.gae_lambda if self._algorithm.critic else 1
        for example in examples:
            rewards = self._token_rewards(example)
            values = np.zeros(len(rewards)) if example.values is None else example.values
            example.advantages = gae(rewards, values, self._settings.gamma, lam)
            if example.values is not None:
                example.returns = example.advantages + example.values

    def _total_reward(self, example: Example) -> float:
        return float(self._token_rewards(example).sum()) if self._kl else self._final_reward(example)

    def _token_rewards(self, example: Example) -> np.ndarray:
        """Returns a reward for each token: any KL penalty, and on the last token the episode's own reward."""
        if self._kl:
            assert example.reference is not None
            policy = example.logprobs if example.old is None else example.old
            ours, theirs = (torch.tensor(each, dtype=torch.float64) for each in (policy, example.reference))
            rewards = -self._kl * kl(ours, theirs, self._settings.kl_estimator or "k1", self._settings.kl_clamp).numpy()
        else:
            rewards = np.zeros(example.sampled_count)
        rewards[-1] += self._final_reward(example)
        return rewards

    def _final_reward(self, example: Example) -> float:
        margin = round(self._algorithm.overlong_share * self._max_tokens)
        return example.reward + self._settings.overlong_penalty * overlong_penalty(
            example.longest_turn, self._max_tokens, margin
        )
