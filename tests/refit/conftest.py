from typing import NamedTuple

import pytest


class TransportOnDevice(NamedTuple):
    """Names a transport, and the device that the weights are on."""

    transport: str
    device: str


@pytest.fixture(
    params=[
        TransportOnDevice("shm", "cpu"),
        TransportOnDevice("nixl", "cpu"),
        TransportOnDevice("collective", "cpu"),
        TransportOnDevice("disk", "cpu"),
        pytest.param(TransportOnDevice("disk", "cuda"), marks=pytest.mark.gpu),
        pytest.param(TransportOnDevice("cuda_ipc", "cuda"), marks=pytest.mark.gpu),
        pytest.param(TransportOnDevice("shm", "cuda"), marks=pytest.mark.gpu),
        pytest.param(TransportOnDevice("nixl", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def via(request):
    """Runs a test over every transport, on each device that it supports."""
    return request.param
