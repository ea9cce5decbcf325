"""Reads and writes the weight files of a Hugging Face folder."""

import functools
import json
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save

from pitstop.errors import InputError
from pitstop.models.huggingface import weight_files

FILE_BYTES = 5 * 10**9


def stored_tensors(folder: Path) -> dict[str, torch.Tensor]:
    """Maps the folder's tensors into memory. Only the parts that the caller touches are read from disk."""
    return {name: tensor for path in weight_files(folder) for name, tensor in map_file(path).items()}


def stored_shapes(folder: str) -> dict[str, list[int]]:
    """Reads the shapes from the headers of the folder's safetensors files. It may have none, or be a hub name."""
    shapes: dict[str, list[int]] = {}
    for path in Path(folder).glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes |= {name: file.get_slice(name).get_shape() for name in file.offset_keys()}
    return shapes


def map_file(path: Path) -> dict[str, torch.Tensor]:
    """Maps a safetensors or a PyTorch file. Only torch's format from before 1.6 cannot be mapped, and is read whole."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (SafetensorError, OSError) as error:
        raise InputError(f"cannot read {path}; is it still being written? ({error})") from None


def write_weights(
    folder: Path,
    like: Mapping[str, torch.Tensor],
    tensor_of: Callable[[str], torch.Tensor],
    file_bytes: int = FILE_BYTES,
) -> None:
    """Writes safetensors files. It asks for the tensors in the order of `like`, and holds one at a time.

    `like` gives their shapes and dtypes, and may be on `meta`.
    """
    folder.mkdir(parents=True, exist_ok=True)
    sizes = {name: tensor.nbytes for name, tensor in like.items()}
    files = _files(sizes, file_bytes)
    for file, names in files.items():
        _write_file(folder / file, {name: like[name] for name in names}, tensor_of)
    if len(files) > 1:
        where = {name: file for file, names in files.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": where}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _write_file(path: Path, like: Mapping[str, torch.Tensor], tensor_of: Callable[[str], torch.Tensor]) -> None:
    """Writes one file, and renames it into place. The safetensors library would need all its tensors at once."""
    entries, starts, end = {}, {}, 0
    for name, tensor in sorted(like.items(), key=lambda item: -item[1].itemsize):  # so that each is aligned
        starts[name], end = end, end + tensor.nbytes
        entries[name] = {"dtype": _code_of(tensor.dtype), "shape": tensor.shape, "data_offsets": [starts[name], end]}
    header = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            for name in like:
                file.seek(8 + len(header) + starts[name])
                data = tensor_of(name).detach().contiguous()
                file.write(data.as_strided([data.numel()], [1]).view(torch.uint8).numpy().data)
                del data
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@functools.cache
def _code_of(dtype: torch.dtype) -> str:
    """Returns what safetensors calls the dtype."""
    return json.loads(save({"empty": torch.empty(0, dtype=dtype)})[8:])["empty"]["dtype"]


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
