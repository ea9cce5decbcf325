import os
import signal
import sys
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

from tests.support.cluster import PYTHONS
from tests.support.models import save_model
from tests.support.table import Recorder
from tests.support.warm import fork_servers

LONGEST = (
    "test_contract.py",
    "test_install.py",
    "test_megatron.py",
    "test_recovery.py",
    "test_serve.py",
    "test_train.py",
)

# Started in the background or under nohup, the tests would pass on signals that are ignored to the runs they stop.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the cells that a covering subset leaves out")
    parser.addoption("--ray", action="store_true", help="also run the tests on a Ray cluster; see docs/testing.md")
    parser.addoption("--support", type=Path, help="a file to which to add the results of the manual's tables")


def pytest_configure(config):
    if (path := config.getoption("--support")) and "PYTEST_XDIST_WORKER" not in os.environ:
        device = torch.cuda.get_device_name().split()[1] if torch.cuda.is_available() else "CPU"
        config.pluginmanager.register(Recorder(path, device))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Long files first and quick ones last, so that xdist's workers end together."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: (item.path.name not in LONGEST, item.path not in slow))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("all") and not item.config.getoption("--all"):
        pytest.skip("runs with `make test-all`")


@pytest.fixture(autouse=True)
def one_thread_beside_another_worker(request):
    """Torch's threads spin while they wait for a core, which makes a small test ten times as slow."""
    threads = torch.get_num_threads()
    if "PYTEST_XDIST_WORKER" in os.environ and not request.node.get_closest_marker("slow"):
        torch.set_num_threads(1)
    yield
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@pytest.fixture(scope="session", autouse=True)
def warm_starts():
    """Not beside a GPU: an import may start CUDA, which does not survive a fork."""
    with fork_servers({} if torch.cuda.is_available() else {"pitstop": sys.executable} | PYTHONS):
        yield


@pytest.fixture(scope="session", autouse=True)
def no_token_of_the_user(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """Gives the folder of a tiny random model of some family. Another seed is the same model, scrambled."""
    folders = {}

    def folder(family="llama", seed=0):
        if (family, seed) not in folders:
            folders[family, seed] = save_model(tmp_path_factory.mktemp(family), family, seed)
        return folders[family, seed]

    return folder
