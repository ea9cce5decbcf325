"""Digests of buckets. They catch damage and torn reads; they are not a defence against an attacker."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
import xxhash

from pitstop.refit.gpu import kernels_for
from pitstop.refit.threads import spread

Method = Literal["xxh3", "mix"]
_KEYS = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)  # odd, with bits that look random
_STRETCH = 1 << 20  # words


def method_for(device: torch.device) -> Method:
    return "xxh3" if device.type == "cpu" else "mix"


def digest(bucket: torch.Tensor, method: Method = "xxh3") -> int:
    """64 bits, of bytes that are aligned and padded to 16.

    `xxh3` hashes the bytes. `mix` suits a GPU: it scrambles each 64-bit word with its position and adds them up.
    The scrambling can be undone, so a change to one word always changes the sum.
    """
    return xxhash.xxh3_64_intdigest(bucket.cpu().numpy().data) if method == "xxh3" else digests([bucket], method)[0]


def digests(buckets: Sequence[torch.Tensor], method: Method) -> list[int]:
    return digester(buckets, method)()


def digester(buckets: Sequence[torch.Tensor], method: Method) -> Callable[[], list[int]]:
    """Gives the digests of buckets on one device, all at once, as often as it is called."""
    if not buckets or method == "xxh3":
        return lambda: spread(digest, buckets, buckets[0].device) if buckets else []
    kernels = kernels_for(buckets[0].device)
    sums = kernels.MixedSums(buckets, _KEYS) if kernels else lambda: map(_mixed_sum, buckets)
    return lambda: [total % 2**64 for total in sums()]


def _mixed_sum(bucket: torch.Tensor) -> int:
    total = 0
    for number, words in enumerate(bucket.view(torch.int64).split(_STRETCH)):
        x = words + (torch.arange(len(words), device=words.device) + number * _STRETCH) * _KEYS[0]
        for key in _KEYS[1:]:
            x = (x ^ (x >> 33 & 0x7FFFFFFF)) * key
        total += int((x ^ (x >> 33 & 0x7FFFFFFF)).sum())
    return total
