"""A few of benchmarks/chaos.py's faults."""

import subprocess
import sys

import pytest

from benchmarks.chaos import UNSHARE
from tests.support.cluster import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.all]


def test_seeded_faults_give_no_hang_no_wrong_token_and_no_lost_prompt():
    if subprocess.run([*UNSHARE, "ip", "link", "set", "lo", "up"]).returncode:
        pytest.skip("needs user namespaces and iproute2")
    chaos = [sys.executable, "-m", "benchmarks.chaos", "nixl-delta", "sglang", "--faults", "6", "--seed", "284"]
    result = subprocess.run(chaos, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0 and "\nfaults: 6\n" in result.stdout, result.stdout + result.stderr
    assert "kill rollout at rollout: whole" in result.stdout and "stop rollout" in result.stdout
