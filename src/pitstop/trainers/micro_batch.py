"""Turns a micro-batch of trajectories into tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch

from pitstop.protocols import Trajectory
from pitstop.trainers.prefix_layout import PrefixLayout


@dataclass(frozen=True)
class MicroBatch:
    """Holds a model's inputs and targets: one row with a layout, or a row for each trajectory, padded on the right."""

    inputs: torch.Tensor  # [rows, width]
    layout: PrefixLayout | None
    # One entry for each sampled token, in the order of the trajectories:
    targets: torch.Tensor
    predictors: torch.Tensor  # the place of the token before it, in `inputs` flattened

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], device: torch.device, shared: bool) -> Self:
        """Builds one. Without trajectories it has a token that predicts nothing, so its rank can join collectives."""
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
