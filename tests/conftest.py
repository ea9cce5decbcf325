import os
from pathlib import Path

# Keeps every test, and every process a test starts, on loopback.
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "UCX_NET_DEVICES": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each engine compiles itself again at every start
os.environ["PYTHONPATH"] = f"{os.environ.get('PYTHONPATH', '')}:{Path(__file__).parent}/support/startup".lstrip(":")

import hypothesis
import pytest
import torch

from tests.support.models import save_model
from tests.support.table import SupportTable

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--support-table", type=Path, help="a page in which to write which combinations passed")


def pytest_configure(config):
    if page := config.getoption("--support-table"):
        config.pluginmanager.register(SupportTable(page))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny random model of some family. Another seed is the same model, scrambled."""
    folders = {}

    def folder(family="llama", seed=0):
        if (family, seed) not in folders:
            folders[family, seed] = save_model(tmp_path_factory.mktemp(family), family, seed)
        return folders[family, seed]

    return folder
