import pytest
import torch

from pitstop.refit.ops.digest import digester, digests, tensor_digester
from pitstop.refit.ops.gpu import kernels_for


def flip_bit(words):
    words[5000] ^= 1 << 40


def flip_in_the_tail(words):
    words[-1] ^= 1


def swap_neighbours(words):
    words[[7, 8]] = words[[8, 7]]


def swap_rows(words):
    words[:8192] = words[:8192].roll(4096)


def changes_that_cancel(words):
    words[10] += 1
    words[11] -= 1


def flip_two_top_bits(words):
    words[[3, 9000]] ^= -(2**63)


@pytest.mark.parametrize("method", ["xxh3", "mix"])
@pytest.mark.parametrize(
    "damage", [flip_bit, flip_in_the_tail, swap_neighbours, swap_rows, changes_that_cancel, flip_two_top_bits]
)
def test_damage_changes_the_digest_of_its_bucket_alone(method, damage):
    words = torch.randint(-(2**62), 2**62, (67 * 4096 + 6,))
    buckets = [torch.ones(16, dtype=torch.uint8), words.view(torch.uint8)]
    before = digests(buckets, method)
    damage(words)
    after = digests(buckets, method)
    assert before[0] == after[0] and before[1] != after[1]


def test_the_digests_of_a_buckets_parts_add_up_to_its_own():
    bucket = torch.randint(256, (1 << 20,), dtype=torch.uint8)
    bucket[42:48] = 0  # padding
    parts, origins = [bucket[:42], bucket[48:4096], bucket[4096:]], [0, 48, 4096]
    found = tensor_digester(parts, [torch.uint8] * 3, ["mix"] * 3, origins)()
    assert [sum(found) % 2**64] == digests([bucket], "mix")


@pytest.mark.gpu
def test_the_kernel_gives_the_references_digests():
    buckets = [torch.randint(256, (nbytes,), dtype=torch.uint8) for nbytes in (16, 16400, 9 << 20 | 48)]
    assert kernels_for(torch.device("cuda", 0))
    on_gpu, origins = [bucket.cuda() for bucket in buckets], [0, 32, 5 << 30]
    assert digester(buckets, "mix", origins)() == digester(on_gpu, "mix", origins)()
