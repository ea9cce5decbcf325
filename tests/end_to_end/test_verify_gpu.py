"""`pitstop verify` on a GPU, where digests have another method and released weights are really gone."""

import sys

import pytest

from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.models.tensors import read_checkpoint
from pitstop.refit import Publisher
from tests.support.cluster import Cluster
from tests.support.fp8 import ALIGNED_EXPERTS
from tests.support.models import save_model
from tests.support.planted import nudge, verify, with_tensors
from tests.support.rig import PROMPT

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
WEIGHT = "model.layers.1.self_attn.k_proj.weight"
ARGS = {
    "vllm": {"enforce_eager": True, "gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 28},
    "sglang": {"max_total_tokens": 8192, "disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True},
}


@pytest.mark.parametrize(("backend", "family"), [("vllm", "qwen3_moe"), ("sglang", "qwen3")])
def test_a_sound_server_passes_and_a_changed_bit_and_a_stale_cache_are_found(backend, family, tmp_path):
    text = backend == "vllm"  # the offline archives lack a package that SGLang's chat routes import
    assert_found(backend, family, tmp_path, sys.executable, gpus=[0], args=ARGS[backend], text=text)


def assert_found(backend, family, folder, python, **spec):
    sound, other = (
        save_model(folder / str(seed), family, seed, **ALIGNED_EXPERTS, initializer_range=0.05) for seed in (0, 1)
    )

    def flip(tensors):
        tensors[WEIGHT] = tensors[WEIGHT].bfloat16()
        nudge(tensors[WEIGHT], 5, 60)

    with Cluster(folder) as cluster, Publisher(read_checkpoint(other), "shm") as publisher:
        replica = cluster.run(cluster.replica(backend, sound, python, "bfloat16", colocated=True, **spec))

        def verdict(checkpoint, *options):
            return verify(checkpoint, "--at", replica.url, *options, token=cluster.token)

        def post(route, **body):
            cluster.run(cluster.clients[replica.name].call_json(route, body, object, 120))

        codes = [verdict(sound, "--logprobs").code]
        changed = verdict(with_tensors(sound, folder / "nudged", flip))
        cluster.run(replica.attach(publisher.address))
        cluster.run(replica.release())
        codes.append(verdict(sound, "--timeout=1").code)
        cluster.run(replica.refit(publisher.publish()))
        cluster.run(replica.engine.generate(GenerateRequest(PROMPT, [0], SamplingParams(4))))
        codes.append(verdict(other).code)
        if backend == "sglang":
            post("/update_weights_from_disk", model_path=sound, flush_cache=False)
        else:
            post("/collective_rpc", method="reload_weights", kwargs={"weights_path": sound})
        assert verdict(sound).differing == ["cache"]
    assert codes == [0, 3, 0]
    assert changed.differing == ["weights"] and f"{WEIGHT}: one weight differs: [5,60]" in changed.said
