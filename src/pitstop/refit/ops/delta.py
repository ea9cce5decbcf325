"""Encodes and applies the difference between two versions of a bucket, without loss.

A bucket is read as 16-bit words, whatever its dtypes, one stretch at a time. The words that changed are found on the
bucket's device, and only they leave it. Each is kept as its gap from the last and its difference from the old word.
Both are mostly small, so they are split into planes of bytes, which zstd codes apart.
"""

import msgspec
import numpy as np
import torch
import zstandard

from pitstop.refit.errors import RefitError

_MOSTLY_CHANGED = 0.98  # past this share a stretch is not worth coding


class _Sparse(msgspec.Struct, array_like=True, tag=0):
    """Holds the changed words of a stretch, as compressed planes of gaps and differences."""

    start: int  # in words
    gaps: list[bytes]
    differences: list[bytes]


class _Dense(msgspec.Struct, array_like=True, tag=1):
    """Holds all the new words of a stretch in which too many changed."""

    start: int
    words: bytes


_DECODER = msgspec.msgpack.Decoder(list[_Sparse | _Dense])


def stretch_bytes(device: torch.device) -> int:
    """Returns a stretch's size: small enough for a CPU's cache, or large enough to be worth waiting for a GPU."""
    return 2 << 20 if device.type == "cpu" else 32 << 20


def encode(old: torch.Tensor, new: torch.Tensor) -> bytes | None:
    """Returns the patch that turns the bytes `old` into `new`, or None if `new` itself is no larger."""
    length = stretch_bytes(new.device) // 2
    pairs = zip(old.view(torch.int16).split(length), new.view(torch.int16).split(length), strict=True)
    compressor = zstandard.ZstdCompressor(level=1)
    stretches = (_encode(number * length, *pair, compressor) for number, pair in enumerate(pairs))
    patch = msgspec.msgpack.encode([stretch for stretch in stretches if stretch])
    return patch if len(patch) < new.nbytes else None


def apply(patch: bytes | memoryview, data: torch.Tensor) -> None:
    """Changes the bytes `data` in place. On the wrong base it gives wrong bytes, which only a digest can tell."""
    words, decompressor = data.view(torch.int16), zstandard.ZstdDecompressor()
    try:
        for stretch in _DECODER.decode(patch):
            if isinstance(stretch, _Dense):
                dense = torch.frombuffer(bytearray(stretch.words), dtype=torch.int16)
                words.narrow(0, stretch.start, len(dense)).copy_(dense)
                continue
            places = _joined(stretch.gaps, np.uint32, decompressor).cumsum(dtype=np.int64) + stretch.start
            folded = _joined(stretch.differences, np.uint16, decompressor)
            if len(places) != len(folded) or not 0 <= places[0] <= places[-1] < len(words):
                raise ValueError("it does not fit the bucket")  # on a GPU this would end the process
            _add(words, places, ((folded >> 1) ^ -(folded & 1)).view(np.int16))
    except (msgspec.DecodeError, zstandard.ZstdError, ValueError, IndexError, RuntimeError) as error:
        raise RefitError(f"cannot apply a delta: {error}") from error


def _encode(
    start: int, old: torch.Tensor, new: torch.Tensor, compressor: zstandard.ZstdCompressor
) -> _Sparse | _Dense | None:
    if (changes := _changes(old, new)) is not None:
        places, differences = changes
        if not len(places):
            return None
        gaps = np.diff(places, prepend=0).astype(np.uint32)
        folded = ((differences << 1) ^ (differences >> 15)).view(np.uint16)  # 0, -1, 1, -2 become 0, 1, 2, 3
        sparse = _Sparse(start, _planes(gaps, compressor), _planes(folded, compressor))
        if sum(map(len, sparse.gaps + sparse.differences)) < new.nbytes:
            return sparse
    return _Dense(start, new.cpu().numpy().tobytes())


def _changes(old: torch.Tensor, new: torch.Tensor) -> tuple[np.ndarray, np.ndarray] | None:
    """Returns where the words differ and by how much, or None if nearly all do."""
    if new.is_cuda:
        places = (new != old).nonzero()[:, 0]
        if len(places) > _MOSTLY_CHANGED * len(new):
            return None
        return places.int().cpu().numpy(), (new[places] - old[places]).cpu().numpy()
    before, after = old.numpy(), new.numpy()  # NumPy finds sparse changes several times faster than torch
    changed = after != before
    if np.count_nonzero(changed) > _MOSTLY_CHANGED * len(new):
        return None
    found = np.flatnonzero(changed)
    return found, after[found] - before[found]


def _add(words: torch.Tensor, places: np.ndarray, differences: np.ndarray) -> None:
    if words.is_cuda:
        words[torch.from_numpy(places).to(words.device)] += torch.from_numpy(differences).to(words.device)
    else:
        words.numpy()[places] += differences


def _planes(values: np.ndarray, compressor: zstandard.ZstdCompressor) -> list[bytes]:
    """Compresses each byte of the values apart, from the lowest up to the highest that any value uses."""
    used = max(1, -(-int(values.max()).bit_length() // 8))
    return [compressor.compress((values >> 8 * plane).astype(np.uint8).data) for plane in range(used)]


def _joined(
    planes: list[bytes], dtype: type[np.unsignedinteger], decompressor: zstandard.ZstdDecompressor
) -> np.ndarray:
    low, *higher = (np.frombuffer(decompressor.decompress(plane), np.uint8).astype(dtype) for plane in planes)
    for number, plane in enumerate(higher, 1):
        low |= plane << 8 * number
    return low
