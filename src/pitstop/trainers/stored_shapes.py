"""Reads the index of a torch distributed checkpoint. It is a pickle, so it is let name only what an index is made of.

torch and Megatron load it with no such limit, and so must be given only a folder that has passed through here.
"""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import metadata

_OTHERS = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


def stored_shapes(folder: Path) -> dict[str, tuple[int, ...]]:
    """Of its tensors, which torch loads as data only. Any other entry is a pickle, and must not be asked for."""
    with (folder / ".metadata").open("rb") as file:
        entries = _Unpickler(file).load().state_dict_metadata
    return {name: tuple(entry.size) for name, entry in entries.items() if type(entry) is metadata.TensorStorageMetadata}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        record = vars(metadata).get(name)
        is_record = module == metadata.__name__ and isinstance(record, type) and record.__module__ == module
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_record or is_dtype or (module, name) in _OTHERS:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which no checkpoint does")
