"""Every real engine serves a LoRA adapter beside the weights that it has loaded."""

import asyncio
import copy
import sys
from dataclasses import asdict

import pytest
import torch

from benchmarks.lora_update import Share
from pitstop.config.schema import TrainerConfig
from pitstop.engines.common.lora import adapt_by_tracing
from pitstop.errors import InputError, WorkerError
from pitstop.messages import LoraSpec, ScoreRequest
from pitstop.models.lora import factor_names
from pitstop.refit import Publisher
from pitstop.trainers.fsdp.adapter import Fsdp
from tests.support.cluster import PYTHONS, Cluster
from tests.support.models import VOCABULARY, load, logprobs_of, save_model
from tests.support.rig import PROMPT, Rig, Setup, gap

pytestmark = pytest.mark.slow
SOME = ["q_proj", "v_proj", "o_proj", "1.mlp.up_proj", "down_proj"]  # parts of fused layers, and of the model
CASES = [  # `make test` runs the first three
    (Setup("vllm", 2, "qwen2"), SOME),
    (Setup("sglang", 2, "qwen3"), []),
    (Setup("megatron", 2, "qwen2"), SOME),
    (Setup("builtin", 1, "qwen2"), SOME),
    *((Setup(backend, 2, "qwen3_moe"), []) for backend in ("vllm", "sglang", "megatron")),
    *((Setup(backend, 1, "qwen3_moe", ep=2), []) for backend in ("vllm", "sglang")),
    *((Setup(backend, 1, family), []) for backend in ("vllm", "sglang") for family in ("llama", "qwen3", "mixtral")),
]


def random_factors(spec, size, dtype=torch.float32):
    factors = {}
    for layer, (outputs, inputs) in spec.layers.items():
        down, up = torch.randn(spec.rank, inputs) * inputs**-0.5, torch.randn(outputs, spec.rank) * size
        factors |= zip(factor_names(layer), (down.to(dtype), up.to(dtype)), strict=True)
    return factors


@torch.no_grad()
def merged(base, spec, factors):
    model = copy.deepcopy(base)
    for layer in spec.layers:
        down, up = (factors[name].float() for name in factor_names(layer))
        model.get_submodule(layer).weight += (spec.scale * up @ down).to(model.device)
    return model


def start(cluster, setup, folder, spec, python, **settings):
    replica = cluster.replica(setup.backend, folder, python, lora=spec, **asdict(setup.layout), **settings)
    return Rig(setup, cluster, cluster.run(replica))


@pytest.mark.parametrize(
    ("setup", "targets"), CASES, ids=["-".join(map(str, filter(None, setup))) for setup, _ in CASES]
)
def test_only_the_adapter_travels_and_every_request_uses_it(setup, targets, model_folder, tmp_path, pytestconfig):
    if (setup, targets) not in CASES[:3] and not pytestconfig.getoption("--all"):
        pytest.skip("runs with `make test-all`")
    base = load(folder := model_folder(setup.family))
    settings = TrainerConfig(lora_rank=3, lora_alpha=5.0, lora_targets=targets, lora_experts=False)
    spec = Fsdp.adapter_of(settings, base.config)
    factors, earlier = random_factors(spec, 0.1), base
    with Cluster(tmp_path) as cluster, Publisher(factors) as publisher, Publisher(base) as whole:
        rig = start(cluster, setup, folder, spec, PYTHONS.get(setup.backend))
        with pytest.raises(WorkerError, match=r"the publisher has no \S+lora_A"):
            rig.follow(whole.address)
        rig.follow(publisher.address)

        async def refit_under_load():
            generating = asyncio.ensure_future(rig.generate(samples=2, max_tokens=20))
            await asyncio.sleep(0.02)
            return await rig.replica.refit(publisher.publish()), await generating

        for rig.replica.in_flight, releases in (("recompute", False), ("keep", False), ("recompute", True)):
            factors |= random_factors(spec, 0.1)
            if releases:
                rig.run(rig.replica.release())
            refit, in_flight = rig.run(refit_under_load())
            assert 4 * spec.parameters <= refit.bytes < 4.1 * spec.parameters * setup.layout.ranks
            model = merged(base, spec, factors)
            for sample in rig.run(rig.generate(stop_tokens=())) + (in_flight if releases else []):
                assert set(sample.versions) == {publisher.version}
                assert gap(model, sample).max() < 1e-3 and gap(earlier, sample).max() > 0.01
            [scores] = rig.run(rig.engine.score(ScoreRequest(PROMPT, [[5, 6, 7]])))
            assert scores == pytest.approx(logprobs_of(model, PROMPT, [5, 6, 7]).tolist(), abs=1e-3)
            earlier = model


def test_a_weight_that_the_loader_pads_is_refused_since_its_adapter_would_be_lost():
    model, spec = torch.nn.Linear(4, 4, bias=False), LoraSpec(rank=2, scale=1, layers={"up": (3, 4)})

    def loader(tensors):
        for _, tensor in tensors:
            model.weight.copy_(torch.cat([tensor, tensor.new_zeros(1, 4)]))

    with pytest.raises(InputError, match=r'pads or changes up\.weight.*"merged"'):
        adapt_by_tracing(spec, model, loader, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["builtin", "vllm", "sglang", "megatron"])
def test_on_a_gpu_a_small_update_is_not_rounded_away_and_the_base_outlasts_a_release(backend, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1536, "head_dim": 128, "initializer_range": 0.02}
    base = load(folder := save_model(tmp_path / "model", "qwen3", **sizes)).bfloat16().float().cuda()
    spec = Fsdp.adapter_of(TrainerConfig(lora_rank=16), base.config)
    factors = {name: factor.cuda() for name, factor in random_factors(spec, 0, torch.bfloat16).items()}
    scored = ScoreRequest([1], list(torch.randint(VOCABULARY, (512, 255)).numpy()))
    with Cluster(tmp_path) as cluster, Publisher(factors) as publisher:
        settings = {"dtype": "bfloat16", "gpus": [0], "gpu_share": 0.03, "context": 256, "colocated": True}
        rig = start(cluster, Setup(backend, 1, "qwen3"), folder, spec, sys.executable, **settings)
        rig.follow(publisher.address)

        def refit(size):
            """Returns the float32 model of a new adapter, and its logprobs and the engine's."""
            for name, factor in random_factors(spec, size).items():
                factors[name].copy_(factor)
            rig.run(rig.replica.release())
            rig.run(rig.replica.refit(publisher.publish()))
            model = merged(base, spec, factors).requires_grad_(False)
            exact = torch.cat([logprobs_of(model, [1], tokens.tolist()) for tokens in scored.continuations]).cpu()
            return model, exact, torch.cat(list(map(torch.tensor, rig.run(rig.engine.score(scored)))))

        (_, *before), (_, *after) = refit(0), refit(4e-5)
        exact, served = (new - old for new, old in zip(after, before, strict=True))
        print(share := Share.of([served], [exact]))
        assert share.held == pytest.approx(1, abs=0.1)

        model, unadapted = refit(0.01)[0].cpu(), base.cpu()
        for sample in rig.run(rig.generate(max_tokens=32, stop_tokens=())):  # decoding replays CUDA graphs
            assert gap(model, sample).mean() < 0.2 * gap(unadapted, sample).mean()
