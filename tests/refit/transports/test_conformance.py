import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from pitstop.refit import conformance
from tests.support.cluster import ROOT

pytestmark = pytest.mark.slow
BROKEN = """
from socket_transport import SocketReader, Sockets

class Stale(SocketReader):
    def copy(self, reads, into, live, deadline):
        if not into.data.any():
            super().copy(reads, into, live, deadline)

class Broken(Sockets):
    def reader(self, device):
        return Stale(self.settings.host)
"""


@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
def test_every_transport_conforms(via, check):
    check(conformance.Subject(*via))


def run(transport, *arguments, **env):
    command = [sys.executable, "-m", "pitstop.refit.conformance", transport, *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.gpu
def test_nccl_conforms():
    result = run("collective", "--device=cuda", NCCL_HOSTID="test", NCCL_IB_DISABLE="1")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("transport", ["cuda_ipc", "nixl"])
def test_gpu_snapshots_conform_under_expandable_segments(transport):
    result = run(transport, "--device=cuda", PYTORCH_CUDA_ALLOC_CONF="expandable_segments:True")
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.all
def test_a_plugins_author_can_run_the_suite_and_it_fails_a_broken_transport(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    path = f"{ROOT}/examples:{tmp_path}"
    with ThreadPoolExecutor() as threads:
        good, bad = threads.map(lambda name: run(name, PYTHONPATH=path), ["socket_transport:Sockets", "broken:Broken"])
    assert good.returncode == 0 and "5 passed, 0 failed" in good.stdout, good.stdout
    assert bad.returncode == 1 and "FAILED  receivers_of_different_parts" in bad.stdout
