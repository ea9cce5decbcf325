"""Turns a micro-batch of trajectories into tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import torch
import torch.distributed as dist

from pitstop.config.schema import Config
from pitstop.images import keyed
from pitstop.ragged import Ragged
from pitstop.trainers.context_parallel import gathered
from pitstop.trainers.packing import Packing
from pitstop.trainers.prefix_layout import PrefixLayout, has_flash_attention
from pitstop.trajectory import ROUTED_EXPERTS, SAMPLING_MASK, Trajectory

Entropy = Literal["off", "measured", "trained"]  # whether a policy's output has entropies, and they have a gradient

_PLACEHOLDER = Trajectory(np.zeros(2, np.int32), [], np.zeros(0))  # its one input predicts nothing


@dataclass(frozen=True)
class MicroBatch:
    """Holds a model's inputs and targets: one row with a layout, or a row for each trajectory, padded on the right.

    An extra with a row for each token is laid out as `inputs` is, and a shared prefix has the rows of the last
    trajectory that begins with it. An extra with a row for each sampled token is laid out as `targets` is, and a
    ragged one is padded with -1.

    Under context parallelism all these are a rank's own part: its tokens, and the targets that they predict.
    """

    inputs: torch.Tensor  # [rows, width]; negative at an image's placeholders
    layout: PrefixLayout | None
    trajectories: Sequence[Trajectory]
    paths: Sequence[np.ndarray]  # for each, the places of its inputs
    # One entry for each sampled token, in the order of the trajectories:
    targets: torch.Tensor
    predictors: torch.Tensor  # the place of the token before it, in `inputs` flattened
    temperature: float  # by which the logits are divided
    extras: dict[str, torch.Tensor]  # none without trajectories
    recompute: float  # the share of the layers that are computed again in the backward pass, to save memory
    entropy: Entropy = "off"
    is_own: torch.Tensor | None = None  # under context parallelism, whether this rank has each of the row's targets

    @classmethod
    def of(
        cls,
        trajectories: Sequence[Trajectory],
        device: torch.device,
        packing: Packing,
        temperature: float = 1.0,
        recompute: float = 0.0,
        entropy: Entropy = "off",
        context: dist.ProcessGroup | None = None,
    ) -> Self:
        """Builds one. Without trajectories it has a token that predicts nothing, so its rank can join collectives."""
        trajectories = trajectories or [_PLACEHOLDER]
        keys = [trajectory.keys[:-1] for trajectory in trajectories]
        layout = None if packing == "padded" else PrefixLayout(keys, device, packing == "shared", context)
        if layout:
            inputs, paths = layout.tokens[None], [path.numpy() for path in layout.paths]
        else:
            sequences = [keyed(trajectory.tokens, trajectory.images)[:-1] for trajectory in trajectories]
            width = max(map(len, sequences))
            paths = [np.arange(len(row)) + number * width for number, row in enumerate(sequences)]
            inputs = torch.from_numpy(_laid_out(sequences, paths, (len(sequences), width))).to(device, torch.long)
        targets = np.concatenate([trajectory.sampled_tokens for trajectory in trajectories], dtype=np.int64)
        predictors = np.concatenate([path[each.mask[1:]] for path, each in zip(paths, trajectories, strict=True)])
        rank, ranks = (context.rank(), context.size()) if context else (0, 1)
        own = predictors % ranks == rank
        is_own = torch.from_numpy(own).to(device) if context else None
        extras = {}
        for name, first in trajectories[0].extras.items():
            arrays = [trajectory.extras[name] for trajectory in trajectories]
            if isinstance(first, Ragged):
                padded = _padded(Ragged.concatenate(arrays), device)
                extras[name] = padded if is_own is None else padded[is_own]
            elif len(first) == len(trajectories[0].tokens):
                extras[name] = _by_token(arrays, paths, layout, inputs)
            else:
                extras[name] = torch.from_numpy(np.concatenate(arrays)[own]).to(device)
        on_device = torch.from_numpy(targets[own]).to(device), torch.from_numpy(predictors[own] // ranks).to(device)
        return cls(inputs, layout, trajectories, paths, *on_device, temperature, extras, recompute, entropy, is_own)

    def laid_out(self, arrays: Sequence[np.ndarray]) -> torch.Tensor:
        """Lays out, as `inputs` is, arrays that have a row for each token of a trajectory."""
        return _by_token(arrays, self.paths, self.layout, self.inputs)

    def whole(self, output: torch.Tensor) -> torch.Tensor:
        """Turns a model's output for this rank's targets into that for all the row's, which a loss needs."""
        if self.is_own is None:
            return output
        assert self.layout
        return gathered(output, self.is_own, self.layout.context)

    @property
    def routing(self) -> torch.Tensor | None:
        """Returns the engine's experts of each input, if the policy is to use them, as [rows, width, layers, ids]."""
        return self.extras.get(ROUTED_EXPERTS)

    @property
    def sampling_mask(self) -> torch.Tensor:
        """Returns for each target the ids over which its logprob is normalised. With no column, that is all ids."""
        return self.extras.get(SAMPLING_MASK, self.targets[:, None][:, :0])


@dataclass(frozen=True)
class MicroBatches(Sequence[MicroBatch]):
    """Builds each of a call's micro-batches when it is asked for, so that only those at work take device memory."""

    trajectories: Sequence[Sequence[Trajectory]]
    device: torch.device
    packing: Packing
    temperature: float
    recompute: Sequence[float]  # for each
    entropy: Entropy = "off"
    context: dist.ProcessGroup | None = None  # the ranks that share each one's tokens

    def __len__(self) -> int:
        return len(self.trajectories)

    def __getitem__(self, index: int) -> MicroBatch:  # type: ignore[override]
        settings = self.packing, self.temperature, self.recompute[index], self.entropy, self.context
        return MicroBatch.of(self.trajectories[index], self.device, *settings)


def packing_for(config: Config, device: torch.device) -> Packing:
    """Returns the packing for a model that takes any. Without fused attention, a GPU gains only by sharing prompts."""
    if config.trainer.share_prefix:
        return "shared"
    is_slow = device.type == "cuda" and (config.dtype == "float32" or not has_flash_attention(device))
    return "padded" if is_slow and config.trainer.cp == 1 else "packed"


def _padded(rows: Ragged, device: torch.device) -> torch.Tensor:
    """Pads on the device, since most rows are far shorter than the longest."""
    lengths, values = torch.from_numpy(rows.lengths).to(device), torch.from_numpy(rows.values).to(device)
    filled = torch.arange(rows.lengths.max(initial=0), device=device) < lengths[:, None]
    return values.new_full(filled.shape, -1).masked_scatter_(filled, values)


def _by_token(
    arrays: Sequence[np.ndarray], paths: Sequence[np.ndarray], layout: PrefixLayout | None, inputs: torch.Tensor
) -> torch.Tensor:
    shape = (1, layout.length) if layout else inputs.shape
    grid = torch.from_numpy(_laid_out([rows[:-1] for rows in arrays], paths, shape))
    return (layout.own(grid[0])[None] if layout else grid).to(inputs.device)


def _laid_out(arrays: Sequence[np.ndarray], paths: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray:
    """Puts each array's rows at its path's places in a grid of that shape, which is otherwise zero."""
    grid = np.zeros((*shape, *arrays[0].shape[1:]), arrays[0].dtype)
    for rows, path in zip(arrays, paths, strict=True):
        grid[np.divmod(path, shape[1])] = rows
    return grid
