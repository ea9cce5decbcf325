"""Identifies a model by what its files hold, wherever they are."""

import json
import math
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
import xxhash

from pitstop.errors import InputError
from pitstop.models.huggingface import download_model, weight_files

WHOLE_BYTES = 2 << 30  # larger weights are sampled, so that about this much is read
BLOCK_BYTES = 64 << 10
_TOKENIZER = ("tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.*", "*.model", "*.tiktoken")
_PROVENANCE = ("transformers_version", "_name_or_path")


class ModelDigest(msgspec.Struct, frozen=True):
    """Identifies the model that a run started from, so that resuming can tell whether it has changed."""

    name: str  # only for messages
    revision: str | None  # of a hub name
    parts: dict[str, str]  # a digest of the weights, and one of each other file; empty if it was not downloaded

    def __str__(self) -> str:
        return f"{self.name} at revision {self.revision}" if self.revision else self.name

    def differences(self, other: "ModelDigest") -> list[str]:
        if not (self.parts and other.parts):
            return [] if self.revision == other.revision else ["revision"]
        return sorted({part for part, _ in self.parts.items() ^ other.parts.items()})


class _Span(NamedTuple):
    """Locates one tensor's bytes in a file."""

    label: str
    start: int
    stop: int


def model_digest(name: str, download: bool = True) -> ModelDigest:
    """Without `download`, a hub name is known by its revision alone."""
    if Path(name).is_absolute():
        return ModelDigest(name, None, folder_digests(Path(name)))
    if download:
        snapshot = Path(download_model(name))
        return ModelDigest(name, snapshot.name, folder_digests(snapshot))
    from huggingface_hub import hf_hub_download

    return ModelDigest(name, Path(hf_hub_download(name, "config.json")).parent.name, {})


def folder_digests(folder: Path) -> dict[str, str]:
    """Digests the files that decide what the model computes. Others, such as its README, may change."""
    try:
        parts = {"weights": weights_digest(weight_files(folder))}
        for path in (folder / "config.json", *folder.glob("generation_config.json")):
            settings = {key: value for key, value in json.loads(path.read_bytes()).items() if key not in _PROVENANCE}
            parts[path.name] = xxhash.xxh3_128_hexdigest(json.dumps(settings, sort_keys=True).encode())
        for path in {path for pattern in _TOKENIZER for path in folder.glob(pattern) if path.is_file()}:
            parts[path.name] = xxhash.xxh3_128_hexdigest(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"the model in {folder} cannot be read: {error}") from None
    return dict(sorted(parts.items()))


def weights_digest(files: list[Path], whole_bytes: int = WHOLE_BYTES) -> str:
    """Digests every tensor, however the tensors are divided into files.

    Past `whole_bytes` in all, it reads evenly spaced blocks of each tensor, with the first and the last.
    """
    spans = {path: list(_spans(path)) for path in files}
    stride = math.ceil(sum(span.stop - span.start for each in spans.values() for span in each) / whole_bytes) or 1
    with ThreadPoolExecutor(8) as threads:
        digests = threads.map(lambda path: list(_sampled(path, spans[path], stride)), files)
        return xxhash.xxh3_128_hexdigest("\n".join(sorted(line for each in digests for line in each)).encode())


def _spans(path: Path) -> Iterator[_Span]:
    """Lists where a safetensors file has each tensor, which its library does not say. Another format is one span."""
    size = path.stat().st_size
    if path.suffix != ".safetensors":
        yield _Span(path.name, 0, size)
        return
    with path.open("rb") as file:
        data = 8 + int.from_bytes(file.read(8), "little")
        if data > size:
            raise ValueError(f"{path.name} is cut short")
        header = json.loads(file.read(data - 8))
    for name, tensor in header.items():
        if name != "__metadata__":
            start, stop = tensor["data_offsets"]
            yield _Span(f"{name} {tensor['dtype']} {tensor['shape']}", data + start, data + stop)


def _sampled(path: Path, spans: list[_Span], stride: int) -> Iterator[str]:
    with path.open("rb", buffering=0) as file:
        for label, start, stop in spans:
            digest = xxhash.xxh3_128()
            for offset in sorted({*range(start, stop, stride * BLOCK_BYTES), max(start, stop - BLOCK_BYTES)}):
                digest.update(os.pread(file.fileno(), min(BLOCK_BYTES, stop - offset), offset))
            yield f"{label} {digest.hexdigest()}"
