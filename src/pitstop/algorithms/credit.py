"""Turns a batch's rewards into advantages."""

from collections.abc import Sequence

import numpy as np
import torch

from pitstop.algorithms.advantages import gae, overlong_penalty, whitened
from pitstop.algorithms.custom import custom_advantage
from pitstop.algorithms.losses import kl
from pitstop.algorithms.registry import algorithm_of
from pitstop.config.schema import Config
from pitstop.trajectory import Example


class AdvantageEstimator:
    """Computes a batch's advantages as the configured algorithm does: within each group, or by GAE for each token."""

    def __init__(self, config: Config) -> None:
        self._settings, self._algorithm = config.algorithm, algorithm_of(config)
        self._max_tokens, self._samples = config.rollout.max_tokens, config.rollout.samples
        self._kl = self._settings.kl if self._algorithm.kl_in_reward else 0
        custom = self._settings.advantage
        self._advantage = custom_advantage(custom) if custom else self._algorithm.advantage

    def __call__(self, groups: Sequence[Sequence[Example]]) -> None:
        """Sets each example's `advantages`, and its `returns` if it has `values`.

        It reads `reward`, `longest_turn` and, for a KL penalty in the reward, `reference`.
        """
        if self._advantage is None:
            self._by_token([example for group in groups for example in group])
            return
        for group in groups:
            rewards = [self._total_reward(example) for example in group]
            # An episode whose whole group has failed has nothing to be compared with.
            advantages = [0.0] if len(group) == 1 < self._samples else self._advantage(rewards)
            for example, advantage in zip(group, advantages, strict=True):
                example.advantages = advantage

    def _by_token(self, examples: Sequence[Example]) -> None:
        """Computes whitened GAE. Without a value model it uses lambda 1, which gives the discounted return."""
        lam, raw = self._settings.gae_lambda if self._algorithm.critic else 1, []
        for example in examples:
            rewards = self._token_rewards(example)
            values = np.zeros(len(rewards)) if example.values is None else example.values
            raw.append(gae(rewards, values, self._settings.gamma, lam))
            if example.values is not None:
                example.returns = raw[-1] + example.values
        for example, advantages in zip(examples, whitened(raw), strict=True):
            example.advantages = advantages

    def _total_reward(self, example: Example) -> float:
        return float(self._token_rewards(example).sum()) if self._kl else self._final_reward(example)

    def _token_rewards(self, example: Example) -> np.ndarray:
        """Returns a reward for each token: any KL penalty, and on the last token the episode's own reward."""
        if self._kl:
            assert example.reference is not None
            ours, theirs = (torch.tensor(each, dtype=torch.float64) for each in (example.logprobs, example.reference))
            rewards = -self._kl * kl(ours, theirs, self._settings.kl_estimator or "k1").numpy()
        else:
            rewards = np.zeros(example.sampled_count)
        rewards[-1] += self._final_reward(example)
        return rewards

    def _final_reward(self, example: Example) -> float:
        margin = round(self._algorithm.overlong_share * self._max_tokens)
        return example.reward + overlong_penalty(example.longest_turn, self._max_tokens, margin)
