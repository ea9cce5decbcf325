"""A receiver maps a snapshot for its own GPU, and for the trainer's only where that fails."""

import os

import msgspec
import pytest
import torch

from pitstop.refit import Receiver, RefitError
from pitstop.refit.conformance import Subject
from pitstop.refit.net.hosts import host_id
from pitstop.refit.transports import cuda_ipc


@pytest.mark.parametrize(
    ("device", "owner", "peers", "opened"),
    [
        ("cuda:1", "GPU-0", True, [1]),
        ("cuda:1", "GPU-0", False, [1, 0]),
        ("cuda:1", "GPU-1", False, [1]),
        ("cuda:1", "unseen", True, [1]),
        ("cuda:1", "unseen", False, None),
        ("cpu", "GPU-0", False, [0]),
    ],
)
def test_the_context_in_which_a_handle_is_opened(device, owner, peers, opened, monkeypatch):
    def open_on(gpu, handle):
        tried.append(gpu)
        if not peers and handle.gpu != f"GPU-{gpu}":
            raise RefitError("peer access is not supported between these two devices")
        return torch.zeros(16, dtype=torch.uint8)

    tried = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(cuda_ipc, "_uuid", "GPU-{}".format)
    monkeypatch.setattr(cuda_ipc, "_open_on", open_on)
    handle = msgspec.msgpack.encode(cuda_ipc._CudaIpcHandle(host_id(), os.getppid(), owner, bytes(64), 16, b""))
    reader = cuda_ipc.CudaIpc(None).reader(torch.device(device))
    if opened:
        reader.map("the trainer", handle, [(0, 16)], {handle})
        assert tried == opened
    else:
        with pytest.raises(RefitError, match=r"the trainer: this process cannot see or reach its GPU, unseen"):
            reader.map("the trainer", handle, [(0, 16)], {handle})


@pytest.mark.gpu
@pytest.mark.parametrize("owner", ["seen", "unseen"])
def test_the_batched_kernel_pulls_a_snapshot_into_memory_that_has_slept(owner, monkeypatch):
    """With an owner that is not seen, one GPU takes the same calls as two with peer access."""
    from pitstop.refit.ops.kernels import BatchedCopy

    allocator = pytest.importorskip("vllm.device_allocator.cumem").CuMemAllocator.get_instance()
    subject, launches, launch = Subject("cuda_ipc", "cuda"), [], BatchedCopy.__call__
    with allocator.use_memory_pool(tag="weights"):
        target = subject.weights(99)
    if owner == "unseen":
        monkeypatch.setattr(cuda_ipc, "_uuid", lambda gpu: "another GPU")
    monkeypatch.setattr(BatchedCopy, "__call__", lambda self: launches.append(self) or launch(self))
    with subject.publisher() as publisher, Receiver(target, publisher.address) as receiver:
        for seed in (1, 2):
            allocator.sleep(offload_tags=())
            allocator.wake_up()
            publisher.publish(seed)
            receiver.stage()
            launches.clear()
            receiver.commit()
            receiver.verify()
            subject.expect(target, seed)
            assert len(launches) == 1
