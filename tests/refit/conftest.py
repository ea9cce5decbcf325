from typing import NamedTuple

import pytest


class Route(NamedTuple):
    transport: str
    device: str


@pytest.fixture(
    params=[
        Route("shm", "cpu"),
        Route("nixl", "cpu"),
        Route("collective", "cpu"),
        Route("disk", "cpu"),
        pytest.param(Route("disk", "cuda"), marks=pytest.mark.gpu),
        pytest.param(Route("cuda_ipc", "cuda"), marks=pytest.mark.gpu),
        pytest.param(Route("shm", "cuda"), marks=pytest.mark.gpu),
        pytest.param(Route("nixl", "cuda"), marks=pytest.mark.gpu),
    ],
    ids="-".join,
)
def route(request):
    return request.param
