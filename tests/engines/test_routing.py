"""The experts that each real engine returns, against those of plain transformers, while refits go on."""

import copy
import sys

import numpy as np
import pytest
import torch

from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher
from pitstop.trajectory import ROUTED_EXPERTS
from tests.engines.test_in_flight import CHUNKED, ON_GPU
from tests.support.cluster import PYTHONS, Cluster
from tests.support.in_flight import keep_refitting, kept_logprobs, switches
from tests.support.models import random_model
from tests.support.rig import SMALL_ON_GPU
from tests.support.routing import experts_used

pytestmark = pytest.mark.slow
ALL, GPU = pytest.mark.all, pytest.mark.gpu
CASES = [
    pytest.param("cpu", "builtin", "glm4_moe", 1),
    pytest.param("cpu", "builtin", "qwen3_next", 1, marks=ALL),  # on a cache that grows
    *(pytest.param("cpu", backend, "glm4_moe", ep, marks=ALL) for backend in ("vllm", "sglang") for ep in (1, 2)),
    *(pytest.param("cuda", backend, "qwen3_moe", 1, marks=GPU) for backend in ON_GPU),
    pytest.param("cuda", "vllm", "qwen3_next", 1, marks=GPU),
]
WIDER = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05, "moe_intermediate_size": 128, "num_experts": 8}


@torch.no_grad()
def as_sampled(models, prompt, sample, mode):
    """Returns each token's experts under the weights that first read it in this request."""
    context, parts, read = torch.tensor([[*prompt, *sample.tokens]]), [], 0
    for number, span in enumerate(sample.spans):
        model, end = models[span.version], len(prompt) + span.stop - 1
        with experts_used(model) as passes:
            if mode == "keep":
                kept_logprobs(models, prompt, sample.stopped_after(span.stop))
            else:
                model(context[:, :end], use_cache=False)
        parts.append(passes[-1][read - end :] if number else passes[0])
        read = end
    return np.concatenate(parts)


@pytest.mark.parametrize(("device", "backend", "family", "ep"), CASES)
def test_every_token_has_the_experts_that_it_was_read_with(device, backend, family, ep, tmp_path, monkeypatch):
    """Prompts take several passes, most come from the prefix cache, and many samples span a refit."""
    monkeypatch.setenv(f"{backend.upper()}_RIG_OVERLAP", "1")
    if device == "cuda":  # rounding flips a few choices, and other weights would flip most
        models = [random_model(family, seed, **WIDER).bfloat16().float() for seed in range(3)]
        args = SMALL_ON_GPU[backend] if family == "qwen3_next" else ON_GPU[backend]
        if backend == "sglang":  # its rig's experts wait for the GPU, which a graph cannot
            args = args | {"disable_decode_cuda_graph": True}
        python, spec, tolerance = sys.executable, {"dtype": "bfloat16", "gpus": [0], "args": args}, 0.1
    else:
        models = [random_model(family, seed, num_hidden_layers=2) for seed in range(3)]
        python, spec, tolerance = PYTHONS.get(backend), {"args": CHUNKED.get(backend, {})}, 0.001
    models[0].save_pretrained(tmp_path)
    served = copy.deepcopy(models[0]).to(device)
    with Cluster(tmp_path) as cluster, Publisher(served) as publisher:
        replica = cluster.run(cluster.replica(backend, str(tmp_path), python, routing=True, dp=ep, ep=ep, **spec))
        cluster.run(replica.attach(publisher.address))
        for mode in ["recompute"] if backend == "vllm" or family == "qwen3_next" else ["recompute", "keep"]:
            refitting = keep_refitting(replica, publisher, served, models, [mode] * 6, max_tokens=24, routing=True)
            by_version, done = cluster.run(refitting)
            assert sum(len(switches(sample)) for _, sample in done) > 2
            wrong = []
            for prompt, sample in done:
                actual = sample.extras[ROUTED_EXPERTS]
                assert actual.dtype == np.uint8 and len(actual) == len(prompt) + len(sample.tokens)
                wrong.append((actual[:-1] != as_sampled(by_version, prompt, sample, mode)).any((1, 2)))
            print(f"{backend}, {mode}: {np.concatenate(wrong).mean():.2%} of the tokens of {len(done)} samples differ")
            assert np.concatenate(wrong).mean() <= tolerance
        [plain] = cluster.run(replica.engine.generate(GenerateRequest([1, 2], [0], SamplingParams(2))))
        assert not plain.extras
