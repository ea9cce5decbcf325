from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from pitstop.refit.errors import RefitError
from pitstop.refit.ops.nccl import nccl_version
from pitstop.refit.transports import Deadline, Read, Settings, collective


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a torch with NCCL; runs with `make test-newer-torch`")
def test_the_loaded_nccl_is_the_one_that_came_with_torch():
    assert nccl_version() == ".".join(map(str, torch.cuda.nccl.version()[:3]))


def test_a_receiver_on_a_gpu_refuses_a_publisher_with_another_nccl(monkeypatch):
    transport = collective.Collective(Settings("127.0.0.1"))
    with monkeypatch.context() as publisher:
        publisher.setattr(collective, "nccl_version", lambda: "2.0.1")
        region = transport.allocate(16, torch.device("cpu"))
    read = Read("rank 0", region.handle, [], pytest.fail, {})
    on_a_gpu = SimpleNamespace(data=SimpleNamespace(is_cuda=True))
    with pytest.raises(RefitError, match=rf"rank 0 has NCCL 2\.0\.1 and this process has {nccl_version()}"):
        transport.reader(torch.device("cuda")).copy([read], on_a_gpu, set(), Deadline(1))
    transport.close()
