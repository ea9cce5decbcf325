import os
import subprocess
import sys

import pytest

from pitstop.refit import conformance
from tests.support.cluster import ROOT

pytestmark = pytest.mark.slow
BROKEN = """
from socket_transport import SocketReader, Sockets

class Stale(SocketReader):
    def fetch(self, reads, live, deadline):
        self.first = getattr(self, "first", None) or super().fetch(reads, live, deadline)
        return self.first

class Broken(Sockets):
    def reader(self, device):
        return Stale(self.settings.host)
"""


@pytest.mark.parametrize("check", conformance.CHECKS, ids=lambda check: check.__name__)
def test_every_transport_conforms(route, check):
    check(conformance.Subject(*route))


def run(transport, *arguments, **env):
    command = [sys.executable, "-m", "pitstop.refit.conformance", transport, *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


@pytest.mark.gpu
def test_nccl_conforms():
    result = run("collective", "--device=cuda", NCCL_HOSTID="test", NCCL_IB_DISABLE="1")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_plugins_author_can_run_the_suite_and_it_fails_a_broken_transport(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    path = f"{ROOT}/examples:{tmp_path}"
    good, bad = run("socket_transport:Sockets", PYTHONPATH=path), run("broken:Broken", PYTHONPATH=path)
    assert good.returncode == 0 and "4 passed, 0 failed" in good.stdout, good.stdout
    assert bad.returncode == 1 and "FAILED  receivers_of_different_parts" in bad.stdout
