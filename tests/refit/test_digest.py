import pytest
import torch

from pitstop.refit.digest import digests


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


@pytest.mark.parametrize("method", ["xxh3", "sums"])
@pytest.mark.parametrize("damage", [flip_bit, flip_in_the_tail, swap_neighbours, swap_rows, changes_that_cancel])
def test_damage_changes_the_digest_of_its_bucket_alone(method, damage):
    words = torch.randint(-(2**62), 2**62, (67 * 4096 + 6,))
    buckets = [torch.ones(16, dtype=torch.uint8), words.view(torch.uint8)]
    before = digests(buckets, method)
    damage(words)
    after = digests(buckets, method)
    assert before[0] == after[0] and before[1] != after[1]


@pytest.mark.gpu
def test_sums_agree_between_devices():
    bucket = torch.randint(256, (5 << 20 | 48,), dtype=torch.uint8)
    assert digests([bucket], "sums") == digests([bucket.cuda()], "sums")
