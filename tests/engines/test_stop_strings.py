"""Stops at strings on engines that schedule a pass before they have the last one's tokens. See test_contract.py too."""

import copy
import sys

import pytest

from tests.engines.test_in_flight import CHUNKED, ON_GPU
from tests.support.cluster import PYTHONS, Cluster
from tests.support.models import byte_tokenizer
from tests.support.react import assert_stop_strings_work, react_model
from tests.support.rig import Rig, Setup

pytestmark = pytest.mark.slow

SIZES = {"family": "qwen3", "hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}


def check(folder, backend, python, tolerance, **spec):
    model = copy.deepcopy(react_model(**SIZES)).bfloat16().float()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    with Cluster(folder) as cluster:
        replica = cluster.run(cluster.replica(backend, str(folder), python, **spec))
        rig = Rig(Setup(backend, 1, "qwen3"), cluster, replica)
        assert_stop_strings_work(rig, model.to("cuda" if spec.get("gpus") else "cpu"), tolerance)


@pytest.mark.all
@pytest.mark.parametrize("backend", CHUNKED)
def test_overlapped_scheduling_samples_nothing_past_a_stop_string(backend, tmp_path, monkeypatch):
    monkeypatch.setenv(f"{backend.upper()}_RIG_OVERLAP", "1")
    check(tmp_path, backend, PYTHONS[backend], 1e-3, args=CHUNKED[backend])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ON_GPU)
def test_a_react_episode_trains_on_nothing_after_a_stop_string_under_cuda_graphs(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_RIG_OVERLAP", "1")
    check(tmp_path, backend, sys.executable, 0.3, dtype="bfloat16", gpus=[0], args=ON_GPU[backend])
