"""Reads and writes the weight files of a Hugging Face folder."""

import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from pitstop.errors import InputError
from pitstop.models.huggingface import weight_files

FILE_BYTES = 5 * 10**9


def stored_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Maps the folder's tensors into memory. Only the parts that the caller touches are read from disk."""
    return {name: tensor for path in weight_files(folder) for name, tensor in map_file(path).items()}


def map_file(path: Path) -> dict[str, torch.Tensor]:
    """Maps a safetensors or a PyTorch file. Only torch's format from before 1.6 cannot be mapped, and is read whole."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path}; is it still being written? ({error})") from None


def write_weights(
    folder: Path, sizes: Mapping[str, int], tensor_of: Callable[[str], Any], file_bytes: int = FILE_BYTES
) -> None:
    """Writes safetensors files. It asks for the tensors in the order of `sizes`, and holds one file's at a time."""
    folder.mkdir(parents=True, exist_ok=True)
    files = _files(sizes, file_bytes)
    for file, names in files.items():
        tensors, seen = {}, set()
        for name in names:
            tensor = tensor_of(name).contiguous()
            tensors[name] = tensor.clone() if tensor.data_ptr() in seen else tensor  # safetensors refuses tied ones
            seen.add(tensor.data_ptr())
        save_file(tensors, folder / file, {"format": "pt"})
    if len(files) > 1:
        where = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _files(sizes: Mapping[str, int], limit: int) -> dict[str, list[str]]:
    """Returns each file's tensors, in the order given."""
    contents: list[list[str]] = []
    room = -1
    for name, size in sizes.items():
        if size > room:
            contents.append([])
            room = limit
        contents[-1].append(name)
        room -= size
    if len(contents) == 1:
        return {"model.safetensors": contents[0]}
    return {f"model-{n:05}-of-{len(contents):05}.safetensors": names for n, names in enumerate(contents, 1)}
