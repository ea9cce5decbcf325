"""Digests of buckets. They catch damage and torn reads; they are not a defence against an attacker."""

from collections.abc import Sequence
from typing import Literal

import torch
import xxhash

Method = Literal["xxh3", "sums"]
_ROW = 4096  # 64-bit words
_FOLD = 64  # rows


def method_for(device: torch.device) -> Method:
    return "xxh3" if device.type == "cpu" else "sums"


def digests(buckets: Sequence[torch.Tensor], method: Method) -> list[int]:
    """One 64-bit digest for each bucket of bytes.

    `xxh3` hashes the bytes. `sums` leaves them on their device: it reads a bucket as a matrix of 64-bit words and
    hashes the sums of its rows and of its columns, which any change to three words or fewer alters.
    """
    if method == "sums" and buckets:
        sums = [_sums(bucket) for bucket in buckets]
        buckets = torch.cat(sums).cpu().split([len(part) for part in sums])
    return [xxhash.xxh3_64_intdigest(bucket.numpy().data) for bucket in buckets]


def _sums(bucket: torch.Tensor) -> torch.Tensor:
    words = bucket.view(torch.int64)
    whole = len(words) // _ROW * _ROW
    matrix = words[:whole].view(-1, _ROW)
    # Summed in one go, the columns of a tall matrix take as much scratch memory on a GPU as the matrix itself.
    tall = len(matrix) // _FOLD * _FOLD
    folded = matrix[:tall].view(-1, _FOLD, _ROW).sum(0)
    return torch.cat([matrix.sum(1), folded.sum(0) + matrix[tall:].sum(0), words[whole:]])
