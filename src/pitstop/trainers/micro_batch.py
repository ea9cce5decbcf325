"""A micro-batch as tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from pitstop.protocols import Trajectory
from pitstop.trainers.prefix_layout import PrefixLayout


@dataclass(frozen=True)
class MicroBatch:
    """One row with a layout, or else a row for each trajectory, padded on the right where no token looks."""

    inputs: torch.Tensor  # [rows, width]
    layout: PrefixLayout | None
    # One entry for each sampled token, in the order of the trajectories:
    targets: torch.Tensor
    predictors: torch.Tensor  # the place of the token before it, in `inputs` flattened

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], device: torch.device, shared: bool) -> Self:
        """Without trajectories it is one token that predicts nothing, for a rank that only joins the collectives."""
        sequences = [trajectory.tokens[:-1] for trajectory in trajectories] or [[0]]
        layout = PrefixLayout(sequences, device) if shared else None
        if layout:
            inputs, paths = layout.tokens[None], layout.paths
        else:
            width = max(map(len, sequences))
            inputs = torch.tensor([row + [0] * (width - len(row)) for row in sequences], device=device)
            paths = [torch.arange(len(row)) + number * width for number, row in enumerate(sequences)]
        sampled = [flag for trajectory in trajectories for flag in trajectory.sampled[1:]] or [False]
        following = [token for trajectory in trajectories for token in trajectory.tokens[1:]] or [0]
        chosen = torch.tensor(sampled, dtype=torch.bool)
        return cls(inputs, layout, torch.tensor(following)[chosen].to(device), torch.cat(paths)[chosen].to(device))
