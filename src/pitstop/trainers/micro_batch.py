"""A micro-batch as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from pitstop.protocols import Example


@dataclass(frozen=True)
class MicroBatch:
    """Rows are padded on the right, where a causal model never looks."""

    inputs: torch.Tensor  # [rows, width]
    predicts: torch.Tensor  # [rows, width]: whether the next token was sampled
    # One entry for each such position, in row order:
    targets: torch.Tensor
    advantages: torch.Tensor
    sampling_logprobs: torch.Tensor
    versions: torch.Tensor

    @classmethod
    def of(cls, examples: Sequence[Example], device: torch.device) -> Self:
        """Without examples it is one token that predicts nothing, for a rank that only joins the collectives."""
        trajectories = [example.trajectory for example in examples]
        width = max((len(trajectory.tokens) - 1 for trajectory in trajectories), default=1)

        def padded(rows: list[list], dtype: torch.dtype) -> torch.Tensor:
            return torch.tensor([row + [0] * (width - len(row)) for row in rows or [[]]], dtype=dtype, device=device)

        predicts = padded([trajectory.sampled[1:] for trajectory in trajectories], torch.bool)
        advantages = [[example.advantage] * width for example in examples]
        return cls(
            inputs=padded([trajectory.tokens[:-1] for trajectory in trajectories], torch.long),
            predicts=predicts,
            targets=padded([trajectory.tokens[1:] for trajectory in trajectories], torch.long)[predicts],
            advantages=padded(advantages, torch.float32)[predicts],
            sampling_logprobs=padded([trajectory.logprobs[1:] for trajectory in trajectories], torch.float32)[predicts],
            versions=padded([trajectory.versions[1:] for trajectory in trajectories], torch.long)[predicts],
        )
