"""Keeps the cache of running requests on engines that are set up to make that hard. test_contract.py has the rest."""

import asyncio
import copy
import itertools
import re
import sys

import pytest

from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher
from tests.support.cluster import PYTHONS, Cluster
from tests.support.in_flight import keep_refitting, restarts, switches
from tests.support.models import random_model

pytestmark = pytest.mark.slow

# Prompts take several passes, and a pass is in flight during every commit.
CHUNKED = {
    "vllm": {"max_num_batched_tokens": 32, "max_num_seqs": 16, "max_model_len": 512},
    "sglang": {"chunked_prefill_size": 32, "context_length": 512},
}
CRAMPED = {"vllm": {"num_gpu_blocks_override": 17}, "sglang": {"max_total_tokens": 520}}
ON_GPU = {
    "builtin": {},
    "vllm": CHUNKED["vllm"] | {"kv_cache_memory_bytes": 1 << 28, "gpu_memory_utilization": 0.05},
    "sglang": CHUNKED["sglang"] | {"max_total_tokens": 16384, "max_running_requests": 16, "mem_fraction_static": 0.5},
}


def restarts_under_load(folder, backend, models, modes, tolerance, lanes, python, **spec):
    """Returns how often a sample kept its cache, and how often one computed it anew though no commit asked for that."""
    models[0].save_pretrained(folder)
    served = copy.deepcopy(models[0]).to("cuda" if spec.get("gpus") else "cpu")
    with Cluster(folder) as cluster, Publisher(served) as publisher:
        replica = cluster.run(cluster.replica(backend, str(folder), python, **spec))
        cluster.run(replica.attach(publisher.address))
        by_version, done = cluster.run(keep_refitting(replica, publisher, served, models, modes, lanes))
    recomputed = [version for version, mode in enumerate(modes, 2) if mode == "recompute"]
    kept = unasked = 0
    for prompt, sample in done:
        found, spans = set(restarts(by_version, prompt, sample, tolerance)), itertools.pairwise(sample.spans)
        asked = {new.start for old, new in spans if any(old.version < each <= new.version for each in recomputed)}
        assert asked <= found
        kept, unasked = kept + len(set(switches(sample)) - found), unasked + len(found - asked)
    return kept, unasked


@pytest.mark.parametrize("cramped", [False, True], ids=["roomy", "cramped"])
@pytest.mark.parametrize("backend", CHUNKED)
@pytest.mark.all
def test_chunked_prompts_passes_in_flight_and_preemption_take_up_no_stale_cache(
    backend, cramped, tmp_path, monkeypatch
):
    """A cramped cache is filled many times over, so it also shows that stale blocks are freed."""
    monkeypatch.setenv(f"{backend.upper()}_RIG_OVERLAP", "1")
    if cramped:  # SGLang admits so cautiously that it would hardly ever preempt
        monkeypatch.setenv("SGLANG_TEST_RETRACT", "1")
        monkeypatch.setenv("SGLANG_TEST_RETRACT_INTERVAL", "11")
    models, args = (
        [random_model(seed=seed) for seed in range(3)],
        CHUNKED[backend] | (CRAMPED[backend] if cramped else {}),
    )
    modes = (["keep"] * 7 + ["recompute"]) * 3
    kept, preempted = restarts_under_load(tmp_path, backend, models, modes, 1e-3, 6, PYTHONS[backend], args=args)
    assert kept > 10 and bool(preempted) == cramped


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.all
def test_sglang_recomputes_a_groups_prompt_once(overlap, tmp_path, model_folder, monkeypatch):
    """vLLM does that by itself, since it enters a block in its prefix cache as soon as it is scheduled."""
    if overlap:
        monkeypatch.setenv("SGLANG_RIG_OVERLAP", "1")

    async def tokens_recomputed():
        groups = [GenerateRequest([first] * 1000, [0] * 4, SamplingParams(60, 0.0)) for first in (5, 6)]
        generating = asyncio.gather(*map(replica.engine.generate, groups))
        while await replica.engine.progress() < 6:
            pass
        earlier = len(log.read_text())
        await replica.refit(publisher.publish())
        assert all(switches(sample) for group in await generating for sample in group)
        return sum(map(int, re.findall(r"#new-token: (\d+)", log.read_text()[earlier:])))

    with Cluster(tmp_path) as cluster, Publisher(random_model()) as publisher:
        replica = cluster.run(cluster.replica("sglang", model_folder(), PYTHONS["sglang"], args={"log_level": "info"}))
        log = tmp_path / f"{replica.name}.log"
        assert re.search(f"disable_overlap_schedule\\W+{not overlap}", log.read_text())
        cluster.run(replica.attach(publisher.address))
        cluster.run(replica.refit(publisher.publish()))
        assert 2000 < cluster.run(tokens_recomputed()) < 2000 + 8 * 60


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ON_GPU)
def test_requests_keep_their_cache_under_cuda_graphs_and_overlapped_scheduling(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("SGLANG_RIG_OVERLAP", "1")
    sizes = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}
    models = [random_model("qwen3", seed, **sizes).bfloat16().float() for seed in range(3)]
    spec = {"dtype": "bfloat16", "gpus": [0], "args": ON_GPU[backend]}
    kept, preempted = restarts_under_load(tmp_path, backend, models, ["keep"] * 30, 0.2, 6, sys.executable, **spec)
    assert kept > 10 and not preempted
