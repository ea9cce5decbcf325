"""With top-p and an unchanged policy, a real run's ratio is 1 within the dtype's rounding. `-s` prints the figures."""

import asyncio
import dataclasses
import json

import numpy as np
import pytest
import torch
from msgspec.structs import replace

import pitstop
from pitstop.trajectory import SAMPLING_MASK
from tests.engines.test_in_flight import ON_GPU
from tests.support.cluster import PYTHONS
from tests.support.masks import outputs_of
from tests.support.models import load, random_model, save_model
from tests.support.runs import rows, write_project
from tests.support.warm import WARM

pytestmark = pytest.mark.slow
TEMPERATURE = 0.7  # as in the project's config
# A real vocabulary takes the engines' real kernels, and in bfloat16 its logits have ties.
LARGE = {"vocab_size": 151_936, "hidden_size": 256, "head_dim": 64, "initializer_range": 0.06}
COMPILED = "trainer.compile=true trainer.micro_batch_tokens=512"
RUNS = [
    pytest.param("cpu", "fsdp", "builtin", "algorithm.kl=0.01"),
    pytest.param("cpu", "fsdp", "vllm", "dtype=bfloat16", marks=pytest.mark.all),
    pytest.param("cpu", "megatron", "sglang", "trainer.tp=2 algorithm.entropy=0.01", marks=pytest.mark.all),
    pytest.param("cuda", "fsdp", "builtin", f"{COMPILED} algorithm.entropy=0.01", marks=pytest.mark.gpu),
    pytest.param("cuda", "fsdp", "vllm", "trainer.compile=false", marks=pytest.mark.gpu),
    pytest.param("cuda", "fsdp", "vllm", "rollout.top_p=1 rollout.top_k=200", marks=pytest.mark.gpu),  # with ties
    pytest.param("cuda", "megatron", "sglang", "trainer.compile=false algorithm.entropy=0.01", marks=pytest.mark.gpu),
]


async def one_step(run):
    """Returns the episodes, and the trainer's logprobs of them with their masks and without."""
    episodes = [episode for group in await run.rollout() for episode in group]
    bare = [dataclasses.replace(each, segments=[replace(each.segments[0], extras={})]) for each in episodes]
    found = episodes, np.concatenate(await run.forward(episodes)), np.concatenate(await run.forward(bare))
    await run.forward_backward(episodes, np.linspace(-1, 1, len(episodes)))
    assert await run.optim_step() > 0
    await run.refit()
    return found


@torch.no_grad()
def plain_outputs(model, episodes):
    return torch.cat([outputs_of(model, episode.segments[0], TEMPERATURE) for episode in episodes]).numpy().T


@pytest.mark.parametrize(("device", "trainer", "engine", "settings"), RUNS)
def test_an_unchanged_policy_has_a_ratio_of_one(device, trainer, engine, settings, tmp_path, monkeypatch):
    model = save_model(tmp_path / "model", "qwen3")
    backends = {"trainer": trainer, "engine": engine}
    overrides = [f"device={device}", "rollout.top_p=0.8", "steps=2", "checkpoint_every=0", *settings.split()]
    overrides += [f"{role}.backend={name}" for role, name in backends.items()]
    if device == "cuda":
        sharp = random_model("qwen3", **LARGE)
        sharp.lm_head.weight.data *= 3  # so that top-p, and not its default top-k, ends most sets
        sharp.save_pretrained(model)
        overrides += ["rollout.max_tokens=32", "trainer.lr=1e-4", "cluster.colocate=false"]
        overrides += [f"engine.args.{key}={json.dumps(value)}" for key, value in ON_GPU[engine].items()]
        overrides += ["engine.args.cache_mb=256"] if engine == "builtin" else []
        monkeypatch.setenv("SGLANG_RIG_OVERLAP", "1")
    else:
        overrides += [f"{role}.python={PYTHONS[name]}" for role, name in backends.items() if name in PYTHONS]
    monkeypatch.setenv(*WARM.copy().popitem())
    monkeypatch.chdir(write_project(tmp_path, model))

    async def two_steps():
        async with pitstop.start("run.toml", *overrides) as run:
            return getattr(torch, run.config.dtype), [await one_step(run) for _ in range(2)]

    dtype, steps = asyncio.run(two_steps())
    first, metrics = steps[0][0], rows(tmp_path, "metrics")
    rounded, _ = plain_outputs(load(model).to(dtype), first)
    exact, entropies = plain_outputs(load(model).to(dtype).float(), first)
    rounding = float(np.abs(rounded - exact).mean())
    print(f"\n{engine} and {trainer} in {dtype}, whose rounding moves transformers' logprobs by {rounding:.2g}")
    print(f"entropy {metrics[0]['entropy']:.4f}, and {entropies.mean():.4f} by transformers")
    for episodes, ours, whole in steps:
        theirs = np.concatenate([episode.logprobs for episode in episodes])
        sizes = np.concatenate([episode.segments[0].extras[SAMPLING_MASK].lengths for episode in episodes])
        ratios, plain = np.exp(ours - theirs), np.exp(whole - theirs)
        print(
            f"{len(ratios)} tokens with sets of {sizes.mean():.1f} (at most {sizes.max()}): ratio {ratios.mean():.4f} "
            f"({ratios.min():.4f} to {ratios.max():.4f}), {np.abs(ratios - 1).mean():.2g} from 1 on average; "
            f"{plain.mean():.4f} without renormalising"
        )
        assert np.abs(ratios - 1).mean() < 1e-5 + 2 * rounding and abs(ratios.mean() - 1) < 1e-5 + rounding / 2
        assert plain.mean() < 0.9
    assert metrics[0]["entropy"] == pytest.approx(float(entropies.mean()), abs=1e-4 + rounding)
    assert metrics[0]["entropy/sampled"] < metrics[0]["entropy"] and abs(metrics[0].get("kl/reference", 0)) < 1e-5
