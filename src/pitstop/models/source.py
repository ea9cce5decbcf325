"""Keeps what a saved model takes over from the folder that training started from."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

# A file with one of these among its suffixes holds the weights before training, in some format, or an index of them.
_WEIGHTS = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".gguf", ".onnx", ".onnx_data", ".h5"}
_WEIGHTS |= {".msgpack", ".ot", ".tflite", ".mlmodel", ".npz", ".nemo", ".llamafile"}
_SIDE_FILE_BYTES = 1 << 27  # several times the largest tokenizer


def is_quantised(folder: Path) -> bool:
    return any(part.get("quantization_config") for part in _parts(json.loads((folder / "config.json").read_bytes())))


class SourceModel:
    """Holds a folder's config, its side files and some of its tensors, as they are when the trainer starts.

    They are copies in host memory, so a model is saved whole though the folder has since been changed or removed.
    """

    def __init__(self, folder: Path, stored: Mapping[str, torch.Tensor], untrained: Iterable[str]) -> None:
        self.untrained = {name: stored[name].clone(memory_format=torch.contiguous_format) for name in untrained}
        self._dtypes = {tensor.dtype for tensor in stored.values() if tensor.is_floating_point()}
        paths = filter(_is_side_file, [*folder.iterdir(), *folder.glob("additional_chat_templates/*")])
        self._files = {path.relative_to(folder): path.read_bytes() for path in paths}

    def write_files(self, folder: Path, dtype: torch.dtype) -> None:
        """Writes all but the weights. The config changes only where it says how the weights are stored."""
        for name, content in self._files.items():
            if name == Path("config.json"):
                content = _config_for(content, dtype, self._dtypes != {dtype})
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)


def _is_side_file(path: Path) -> bool:
    # Given an adapter's config, transformers would look for its weights.
    if not path.is_file() or path.name.startswith(".") or path.name == "adapter_config.json":
        return False
    return _WEIGHTS.isdisjoint(path.suffixes) and path.stat().st_size <= _SIDE_FILE_BYTES


def _parts(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a config and those within it, such as its text model's."""
    return [config, *(part for part in config.values() if isinstance(part, dict))]


def _config_for(content: bytes, dtype: torch.dtype, cast: bool) -> bytes:
    config = json.loads(content)
    parts = _parts(config)
    stated = [(part, key) for part in parts for key in ("dtype", "torch_dtype") if part.get(key)]
    if cast and not stated:
        stated = [(config, "dtype")]
    for part, key in stated:
        part[key] = str(dtype).removeprefix("torch.")
    config.pop("transformers_weights", None)
    for part in parts:
        if part.get("quantization_config"):
            del part["quantization_config"]
    return content if config == json.loads(content) else json.dumps(config, indent=2).encode() + b"\n"
