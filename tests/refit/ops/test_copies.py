import pytest
import torch

from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard, by_name
from pitstop.refit.ops.copies import Copies, _copier
from tests.support.tensors import bits


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("source_dtype", "dtype"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
        (torch.float32, torch.float32),
        (torch.bfloat16, torch.float32),
    ],
)
def test_batched_copies_give_torchs_bits_and_touch_nothing_else(device, source_dtype, dtype):
    source = torch.randn(3_000_000, device=device).to(source_dtype)
    source[:8] = torch.tensor([torch.inf, -0.0, 1e-40, 3.4e38, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e-6])
    target = torch.ones_like(source, dtype=dtype)
    expected = target.clone()
    cuts = [slice(0, 8), slice(16, 32784), slice(32800, 32803), slice(32809, 32825), slice(40_000, 2_700_008)]
    cuts.append(slice(2_800_000, None, 2))

    def shards(tensor):
        return [Shard(str(cut), Box.whole(tensor[cut].shape), tensor[cut]) for cut in cuts]

    copies = Copies(shards(target), by_name(shards(source)))
    assert torch.equal(target, expected)
    for _ in range(2):
        copies.run()
        for cut in cuts:
            expected[cut] = source[cut]
        assert torch.equal(bits(target), bits(expected))
        source.neg_()


def test_a_copy_between_gpus_without_peer_access_writes_the_target_only_from_its_own_gpu():
    class OnGpu:  # few machines that run tests have two
        is_cuda = True

        def __init__(self, device):
            self.device = device

        def to(self, device):
            return OnGpu(device)

        def copy_(self, source):
            writes.append((self.device, source.device))

    writes, pair = [], (OnGpu("cuda:1"), OnGpu("cuda:0"))
    _copier(*pair)([pair])()
    assert writes == [("cuda:1", "cuda:1")]
