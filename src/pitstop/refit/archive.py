"""Writes and reads a published version on disk: a folder with a safetensors file and a manifest for each rank.

A rank's file is its snapshot, byte for byte, so a receiver can map it. The manifest is renamed into place last: a
version is whole when every rank's is there.
"""

import json
import os
import secrets
from pathlib import Path

import msgspec
import torch

from pitstop.refit.errors import RefitError, listing
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.buckets import Bucket
from pitstop.refit.layout.shards import Shard, by_name, dtype_named, unpack
from pitstop.refit.ops.copies import Copies
from pitstop.refit.ops.digest import Method, digests

FORMAT = 1
_SAFETENSORS_DTYPES = {
    "float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2",
    "int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8", "bool": "BOOL",
}  # fmt: skip


class Manifest(msgspec.Struct, kw_only=True):
    """Describes one rank's file of a stored version. Its fields are a stored format."""

    format: int = FORMAT
    version: int
    rank: int
    ranks: int
    tensors: dict[str, tuple[tuple[int, ...], str]]  # the whole tensor's shape, and its dtype
    aliases: dict[str, str]
    buckets: list[Bucket]  # offsets count from the end of the file's safetensors header
    method: Method
    digests: list[int]
    file: str = ""


def manifest_path(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05}.json"


def write(folder: Path, data: torch.Tensor, manifest: Manifest) -> Path:
    """Stores a snapshot's bytes under a name that no reader has open, and returns that file."""
    folder.mkdir(parents=True, exist_ok=True)
    manifest.file = f"rank-{manifest.rank:05}-{secrets.token_hex(4)}.safetensors"
    write_bytes(folder / manifest.file, data, json.dumps(_header(manifest, len(data))).encode())
    _put(manifest_path(folder, manifest.rank), msgspec.json.encode(manifest))
    return folder / manifest.file


def write_bytes(path: Path, data: torch.Tensor, header: bytes = b"") -> None:
    """Writes `data` atomically, after a header that is framed as in safetensors and padded to 64 bytes."""
    header += b" " * (-(8 + len(header)) % 64)
    _put(path, len(header).to_bytes(8, "little") + header, data.numpy().data)


def map_file(path: Path) -> torch.Tensor:
    """Maps a file privately and returns the bytes after its header."""
    size = path.stat().st_size
    contents = torch.from_file(str(path), shared=False, size=size, dtype=torch.uint8)
    return contents[min(size, 8 + int.from_bytes(contents[:8].numpy().tobytes(), "little")) :]


def load_published(folder: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """Verifies a version that the `disk` transport stored and returns its whole tensors. Tied names share one."""
    first = _read_manifest(manifest_path(Path(folder), 0))
    manifests = [first, *(_read_manifest(manifest_path(Path(folder), rank)) for rank in range(1, first.ranks))]
    whole = {
        name: torch.empty(shape, dtype=dtype_named(dtype))
        for manifest in manifests
        for name, (shape, dtype) in manifest.tensors.items()
    }
    destinations = [Shard(name, Box.whole(tensor.shape), tensor) for name, tensor in whole.items()]
    for manifest in manifests:
        path = Path(folder, Path(manifest.file).name)
        try:
            data = map_file(path)
            contents = [data.narrow(0, bucket.offset, bucket.nbytes) for bucket in manifest.buckets]
        except (OSError, RuntimeError, IndexError) as error:
            raise RefitError(f"cannot read {path}: {error}") from error
        if digests(contents, manifest.method) != manifest.digests:
            raise RefitError(f"wrong digest: {path} is damaged; it holds {listing(manifest.tensors)}")
        Copies(destinations, by_name(unpack(manifest.buckets, contents))).run()
    return whole | {alias: whole[name] for manifest in manifests for alias, name in manifest.aliases.items()}


def _read_manifest(path: Path) -> Manifest:
    try:
        fields = json.loads(path.read_bytes())
        if fields["format"] != FORMAT:
            raise RefitError(f"{path} has format {fields['format']}, and this Pitstop reads {FORMAT}; upgrade it")
        return msgspec.convert(fields, Manifest)
    except (OSError, ValueError, LookupError, TypeError, msgspec.ValidationError) as error:
        raise RefitError(f"{path.parent} is not a whole published version: {error}") from error


def _header(manifest: Manifest, nbytes: int) -> dict[str, object]:
    """Names each piece, with its box unless it is a whole tensor. The format allows no gaps, so they get names too."""
    header: dict[str, object] = {}
    end = 0

    def add(key: str, dtype: str, shape: tuple[int, ...], stop: int) -> int:
        if stop > end:
            header[key] = {"dtype": dtype, "shape": shape, "data_offsets": [end, stop]}
        return stop

    for bucket in manifest.buckets:
        for piece in bucket.pieces:
            start, size = bucket.offset + piece.offset, piece.box.numel * dtype_named(piece.dtype).itemsize
            end = add(f"__gap_{end}", "U8", (start - end,), start)
            key = piece.name if piece.box.shape == manifest.tensors[piece.name][0] else f"{piece.name}{piece.box}"
            dtype = _SAFETENSORS_DTYPES.get(piece.dtype)
            end = add(key, dtype or "U8", piece.box.shape if dtype else (size,), start + size)
    add(f"__gap_{end}", "U8", (nbytes - end,), nbytes)
    return header


def _put(path: Path, *parts: bytes | memoryview) -> None:
    partial = path.with_suffix(".partial")
    try:
        with partial.open("wb") as file:
            file.writelines(parts)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
