"""Boxes of named tensors as a checkpoint of Megatron's dist_checkpointing, in its `torch_dist` format."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    TorchDistLoadShardedStrategy,
    mcore_to_pyt_state_dict,
)

from pitstop.refit.model.inventory import Inventory


def write(state: Inventory, folder: Path, group: dist.ProcessGroup) -> None:
    """The steps of `dist_checkpointing.save`, which itself runs its collectives on the group that trains."""
    common = ShardedObject("common_state", {}, global_shape=(1,), global_offset=(0,))
    dcp.save(
        mcore_to_pyt_state_dict(_sharded(state) | {common.unique_key: [common]}),
        storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),  # copying ahead would open a CUDA stream
        planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        process_group=group,
    )
    if group.rank() == 0:
        save_config(CheckpointingConfig("torch_dist"), str(folder))


def read(state: Inventory, folder: Path, group: dist.ProcessGroup) -> None:
    """`dist_checkpointing.load` would also unpickle the common state, which is empty."""
    pieces = {f"{name}/{number}": piece for name, some in _sharded(state).items() for number, piece in enumerate(some)}
    TorchDistLoadShardedStrategy().load(pieces, folder)


def _sharded(state: Inventory) -> dict[str, list[Any]]:
    pieces = defaultdict(list)
    for name, box, data in state.shards:
        piece = ShardedTensor(
            name, data, data.dtype, box.shape, state.shapes[name], box.start, axis_fragmentations=None
        )
        pieces[name].append(piece)
    return pieces
