"""Boxes of named tensors as a torch distributed checkpoint."""

from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory


def write(state: Inventory, folder: Path, group: dist.ProcessGroup) -> None:
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # copying ahead would open a CUDA stream
    dcp.save(_tensors(state), storage_writer=writer, planner=_Saving(state), process_group=group)


def read(state: Inventory, folder: Path, group: dist.ProcessGroup) -> None:
    dcp.load(_tensors(state), checkpoint_id=folder, planner=_Loading(state), process_group=group)


class _Saving(dcp.DefaultSavePlanner):
    def __init__(self, state: Inventory) -> None:
        super().__init__(flatten_state_dict=False)
        self._state = state

    def create_local_plan(self) -> dcp.SavePlan:
        return dcp.SavePlan([self._item(shard) for shard in self._state.shards])

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self.state_dict[index.fqn]

    def _item(self, shard: Shard) -> WriteItem:
        whole = torch.Size(self._state.shapes[shard.name])
        data = TensorWriteData(_chunk(shard), TensorProperties(shard.data.dtype), whole)
        return WriteItem(MetadataIndex(shard.name, shard.box.start), WriteItemType.SHARD, tensor_data=data)


class _Loading(dcp.DefaultLoadPlanner):
    def __init__(self, state: Inventory) -> None:
        super().__init__(flatten_state_dict=False)
        self._state = state

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        items = []
        for shard in self._state.shards:
            stored = self.metadata.state_dict_metadata[shard.name]
            assert isinstance(stored, dcp.TensorStorageMetadata)
            items += create_read_items_for_chunk_list(shard.name, stored, [_chunk(shard)])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self.state_dict[index.fqn]


def _tensors(state: Inventory) -> dict[str, torch.Tensor]:
    """FSDP leaves a rank one box of a tensor at most."""
    return {shard.name: shard.data for shard in state.shards}


def _chunk(shard: Shard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(shard.box.start), torch.Size(shard.box.shape))
