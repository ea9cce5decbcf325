"""Losses, from one value for each sampled token."""

import torch


def policy_loss(logprobs: torch.Tensor, advantages: torch.Tensor, batch_tokens: int) -> torch.Tensor:
    """This micro-batch's share of GRPO's loss, averaged over the `batch_tokens` sampled tokens of the whole batch.

    The shares add up to the same gradient however the batch is cut. With one update for each batch, the policy is
    still the one that sampled: the ratio is 1 and there is nothing to clip.
    """
    ratio = (logprobs - logprobs.detach()).exp()
    return -(ratio * advantages).sum() / batch_tokens
