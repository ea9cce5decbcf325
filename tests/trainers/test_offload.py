"""Offloaded tensors keep their values in host buffers of their own size, which are used again."""

import gc
import weakref

import psutil
import pytest
import torch

from pitstop.trainers.offload import HostCopies

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_a_storage_keeps_its_buffer_for_as_long_as_it_lives(device):
    flat, copies, addresses = torch.arange(12.0, device=device), HostCopies(), set()
    views, gradient = [flat[:4], flat[4:].view(2, 4), flat.new_empty(0)], torch.zeros(3, device=device)
    for step in range(3):
        copies.offload(views, zeros=[gradient])
        assert flat.untyped_storage().nbytes() == gradient.untyped_storage().nbytes() == 0
        held = copies.view(views[1])
        assert torch.equal(held, torch.arange(4.0, 12).view(2, 4) + step) and held.is_pinned() == (device == "cuda")
        addresses.add(held.data_ptr())
        copies.onload()
        assert gradient.tolist() == [0, 0, 0]
        flat += 1
    assert len(addresses) == 1 and flat.tolist() == list(range(3, 15))

    [buffer] = map(weakref.ref, copies._buffers.values())
    del flat, views, held
    gc.collect()
    assert buffer() is None
    assert torch.ones(2, device=device).sum() == 2  # a failure to unpin would show here


@pytest.mark.parametrize("device", DEVICES)
def test_a_buffer_takes_its_own_size(device):
    tensor, copies = torch.ones(65 << 20, dtype=torch.uint8, device=device), HostCopies()
    tensor[:8].cpu()
    before = psutil.Process().memory_info().rss
    copies.offload([tensor])
    copies.onload()
    assert psutil.Process().memory_info().rss - before < 1.3 * tensor.nbytes


def test_a_frozen_tensor_goes_to_the_host_once():
    frozen, trained, copies = torch.ones(4), torch.ones(4), HostCopies()
    for _ in range(2):
        copies.offload([frozen, trained], frozen=[frozen])
        assert frozen.untyped_storage().nbytes() == 0
        copies.onload()
        frozen += 1  # which shows whether it is copied again
        trained += 1
    assert (frozen.tolist(), trained.tolist()) == ([2] * 4, [3] * 4)
