"""Writes and reads every trainer's state as a torch distributed checkpoint. Each rank handles only its own boxes.

A checkpoint's index is a pickle. It is loaded here alone, by an unpickler that allows only the records of an index.
"""

import pickle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from pitstop.refit.layout.shards import Shard, by_name
from pitstop.refit.model.inventory import Inventory

# What an index refers to, besides dtypes and the classes of torch's `metadata` module.
_ALLOWED = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


def write_state(state: Inventory, folder: Path, group: dist.ProcessGroup) -> None:
    """Writes this rank's shards. It is a collective of `group` alone, so it can run while training goes on."""
    writer = dcp.FileSystemWriter(folder, per_thread_copy_ahead=0)  # copying ahead would open a CUDA stream
    dcp.save({}, storage_writer=writer, planner=_SavePlanner(state), process_group=group)


def read_state(state: Inventory, folder: Path, group: dist.ProcessGroup) -> None:
    """Fills this rank's shards in place, whatever layout wrote them. It is a collective of `group`."""
    dcp.load({}, storage_reader=_SafeReader(folder), planner=_LoadPlanner(state), process_group=group)


def stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each stored tensor. Any other entry is a pickle, and is never read."""
    entries = _read_index(folder).state_dict_metadata
    return {name: tuple(entry.size) for name, entry in entries.items() if type(entry) is metadata.TensorStorageMetadata}


class _SavePlanner(dcp.DefaultSavePlanner):
    """Writes each shard as one chunk. torch picks one writer for a box that several ranks list."""

    def __init__(self, state: Inventory) -> None:
        super().__init__(flatten_state_dict=False)
        self._shapes, self._shards = state.shapes, _by_index(state)

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for index, shard in self._shards.items():
            whole = torch.Size(self._shapes[shard.name])
            data = TensorWriteData(_chunk(shard), TensorProperties(shard.data.dtype), whole)
            items.append(WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        return dcp.SavePlan(items)

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self._shards[index].data


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Asks for the stored chunks that overlap this rank's shards."""

    def __init__(self, state: Inventory) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = _by_index(state)

    def create_local_plan(self) -> dcp.LoadPlan:
        assert self.metadata
        items = []
        for name, shards in by_name(self._shards.values()).items():
            stored = self.metadata.state_dict_metadata[name]
            assert isinstance(stored, dcp.TensorStorageMetadata)
            items += create_read_items_for_chunk_list(name, stored, [_chunk(shard) for shard in shards])
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return self._shards[index].data


class _SafeReader(dcp.FileSystemReader):
    """Reads a checkpoint as torch does, except that its index cannot run code. Tensors load as data only."""

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return _read_index(Path(self.path))


class _IndexUnpickler(pickle.Unpickler):
    """Refuses a pickle that refers to anything but the records of an index."""

    def find_class(self, module: str, name: str) -> Any:
        record = vars(metadata).get(name)
        is_record = module == metadata.__name__ and isinstance(record, type) and record.__module__ == module
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_record or is_dtype or (module, name) in _ALLOWED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which no checkpoint does")


def _read_index(folder: Path) -> dcp.Metadata:
    with (folder / ".metadata").open("rb") as file:
        return _IndexUnpickler(file).load()


def _by_index(state: Inventory) -> dict[MetadataIndex, Shard]:
    return {MetadataIndex(shard.name, shard.box.start): shard for shard in state.shards}


def _chunk(shard: Shard) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(shard.box.start), torch.Size(shard.box.shape))
