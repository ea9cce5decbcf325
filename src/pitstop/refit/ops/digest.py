"""Computes digests of buckets and tensors. They catch damage and torn reads, and are no defence against an attacker."""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Literal

import torch
import torch.nn.functional as F
import xxhash

from pitstop.refit.ops.gpu import kernels_for
from pitstop.refit.ops.memory import bytes_of
from pitstop.refit.ops.threads import THREADS, spread

Method = Literal["xxh3", "mix"]
_KEYS = (0x1E3779B97F4A7C15, 0x3F58476D1CE4E5B9, 0x14D049BB133111EB)  # odd, with bits that look random
_STRETCH, _HOST_STRETCH = 1 << 20, 1 << 16  # words
_one_upload = threading.Lock()  # so that threads do not each hold a bucket in GPU memory


def method_for(device: torch.device) -> Method:
    return "xxh3" if device.type == "cpu" else "mix"


def digest(bucket: torch.Tensor, method: Method = "xxh3") -> int:
    """Returns a 64-bit digest of bytes that are aligned and padded to 16.

    `xxh3` hashes the bytes. `mix` suits a GPU: it scrambles each 64-bit word with its position and adds them up. The
    scrambling can be undone, so a change to one word always changes the sum.
    """
    return xxhash.xxh3_64_intdigest(bucket.cpu().numpy().data) if method == "xxh3" else digests([bucket], method)[0]


def digests(buckets: Sequence[torch.Tensor], method: Method) -> list[int]:
    return digester(buckets, method)()


def digester(buckets: Sequence[torch.Tensor], method: Method, origins: Sequence[int] = ()) -> Callable[[], list[int]]:
    """Returns a function that digests these buckets, which are on one device, all at once.

    With `origins`, `mix` digests each as if it began that many bytes into a larger one. The digests of a bucket's
    parts then add up to the bucket's.
    """
    if not buckets or method == "xxh3":
        return lambda: spread(digest, buckets, buckets[0].device) if buckets else []
    origins = origins or [0] * len(buckets)
    if buckets[0].is_pinned():
        pairs = list(zip(buckets, origins, strict=True))
        return lambda: [_digest_of_a_copy(bucket, bucket.dtype, method, origin) for bucket, origin in pairs]
    kernels = kernels_for(buckets[0].device)
    sums = kernels.MixedSums(buckets, origins, _KEYS) if kernels else lambda: map(_mixed_sum, buckets, origins)
    return lambda: [total % 2**64 for total in sums()]


def tensor_digester(
    tensors: Sequence[torch.Tensor],
    dtypes: Sequence[torch.dtype],
    methods: Sequence[Method],
    origins: Sequence[int] = (),
) -> Callable[[], list[int]]:
    """Returns a function that digests each tensor as if it were dense and of that dtype.

    It goes by addresses, so the tensors must stay where they are for as long as it is used.
    """
    origins = origins or [0] * len(tensors)
    groups: dict[tuple[Method, torch.device] | None, list[int]] = defaultdict(list)
    for index, (tensor, dtype, method) in enumerate(zip(tensors, dtypes, methods, strict=True)):
        groups[(method, tensor.device) if _digestible(tensor, dtype, method) else None].append(index)

    def through_copies(indices: list[int]) -> list[int]:
        return [_digest_of_a_copy(tensors[index], dtypes[index], methods[index], origins[index]) for index in indices]

    calls = [
        _in_place([tensors[index] for index in indices], key[0], [origins[index] for index in indices])
        if key
        else functools.partial(through_copies, indices)
        for key, indices in groups.items()
    ]

    def run() -> list[int]:
        found: dict[int, int] = {}
        for indices, call in zip(groups.values(), calls, strict=True):
            found.update(zip(indices, call(), strict=True))
        return [found[index] for index in range(len(tensors))]

    return run


def _digestible(tensor: torch.Tensor, dtype: torch.dtype, method: Method) -> bool:
    """Says whether the tensor can be digested where it lies."""
    suits = tensor.is_cpu if method == "xxh3" else not (tensor.data_ptr() | tensor.nbytes) % 16
    return suits and tensor.dtype == dtype and tensor.is_contiguous()


def _in_place(tensors: Sequence[torch.Tensor], method: Method, origins: Sequence[int]) -> Callable[[], list[int]]:
    if method == "mix":
        return digester([_flat(tensor) for tensor in tensors], method, origins)
    size = -(-len(tensors) // (4 * THREADS))  # a thread's turn for each tensor would cost more than a small one's hash
    shares = [list(map(bytes_of, tensors[start : start + size])) for start in range(0, len(tensors), size)]

    def hashes(share: list[memoryview]) -> list[int]:
        return list(map(xxhash.xxh3_64_intdigest, share))

    return lambda: [value for values in spread(hashes, shares, tensors[0].device) for value in values]


def _digest_of_a_copy(tensor: torch.Tensor, dtype: torch.dtype, method: Method, origin: int) -> int:
    """Digests a dense copy. For `mix`, that of pinned memory is made on the GPU, which is faster than the host."""
    uploads = method == "mix" and tensor.is_pinned()
    device = "cpu" if method == "xxh3" else "cuda" if uploads else tensor.device
    with _one_upload if uploads else nullcontext():
        dense = _flat(
            torch.empty(tensor.shape, dtype=dtype, device=device).copy_(tensor.detach(), non_blocking=uploads)
        )
        if method == "xxh3":
            return digest(dense)
        return digester([F.pad(dense, (0, -len(dense) % 16)) if len(dense) % 16 else dense], method, [origin])()[0]


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided([tensor.numel()], [1]).view(torch.uint8)


def _mixed_sum(bucket: torch.Tensor, origin: int) -> int:
    """Works in place on stretches that, on a CPU, stay in its cache."""
    total, length = 0, _HOST_STRETCH if bucket.is_cpu else _STRETCH
    every = bucket.view(torch.int64)
    positions = torch.arange(min(length, len(every)), device=bucket.device) * _KEYS[0]
    mixed, shifted = torch.empty_like(positions), torch.empty_like(positions)
    for number, words in enumerate(every.split(length)):
        x, high = mixed[: len(words)], shifted[: len(words)]
        first = origin // 8 + number * length
        torch.add(words, positions[: len(words)], out=x).add_((first * _KEYS[0] + 2**63) % 2**64 - 2**63)
        for key in (*_KEYS[1:], None):
            x ^= torch.bitwise_right_shift(x, 33, out=high).bitwise_and_(0x7FFFFFFF)
            if key:
                x *= key
        total += int(x.sum())
    return total
