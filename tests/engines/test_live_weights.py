"""Every engine proves each commit by its live weights, where logprobs in bfloat16 could not."""

import asyncio

import pytest
import torch

from pitstop.errors import WorkerError
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher
from tests.support.cluster import PYTHONS, ROOT, Cluster
from tests.support.models import random_model

pytestmark = pytest.mark.slow
SKIPPED = "model.layers.1.self_attn.k_proj.weight"  # a part of a fused parameter, on all engines but the built-in one
REQUEST = GenerateRequest([5, 6, 7], [0], SamplingParams(2, 1.0))
ENGINES = ["builtin", "megatron", "sglang", "vllm"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("backend", ENGINES)
def test_a_commit_that_writes_nothing_or_skips_a_tensor_is_caught_at_once_by_name(
    backend, device, model_folder, tmp_path, monkeypatch
):
    (sabotage := tmp_path / "sabotage").write_text("")
    monkeypatch.setenv("PITSTOP_TEST_SABOTAGE", str(sabotage))
    monkeypatch.syspath_prepend(ROOT / "tests/support/startup")
    model = random_model().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, weight_decay=0)
    if device == "cuda":
        transport, spec = "saboteur:OnGpu", {"gpus": [0], "gpu_share": 0.1, "context": 64}
    else:
        transport, spec = "saboteur:OnHost", {"python": PYTHONS.get(backend), "tp": 1 + (backend == "megatron")}

    def step_and_refit(fault):
        tokens = torch.randint(256, (4, 32), device=device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        sabotage.write_text(fault)
        return replica.refit(publisher.publish())

    async def ask_and_then_mend():
        generating = asyncio.ensure_future(replica.engine.generate(REQUEST))
        assert not (await asyncio.wait([generating], timeout=0.5))[0]
        await step_and_refit("")
        return (await generating)[0].versions.tolist()

    with Cluster(tmp_path) as cluster, Publisher(model, transport, dtype=torch.bfloat16) as publisher:
        replica = cluster.run(cluster.replica(backend, model_folder(), dtype="bfloat16", **spec))
        cluster.run(replica.attach(publisher.address))
        cluster.run(step_and_refit(""))
        for fault, named in [("everything", r"embed_tokens\.weight.* more"), (SKIPPED, rf" in {SKIPPED}(;|$)")]:
            cluster.run(step_and_refit(""))
            with pytest.raises(WorkerError, match=f"live weights differ from version {publisher.version + 1}.*{named}"):
                cluster.run(step_and_refit(fault))
            assert cluster.run(ask_and_then_mend()) == [publisher.version] * 2
