"""Each engine samples and scores with images as the trainer and plain transformers do, before and after refits.

With a GPU this runs on it in bfloat16, and prints the logprob gaps with and without images.
"""

import asyncio
import sys

import numpy as np
import pytest
import torch

from pitstop.backends import find_backend
from pitstop.concurrency import together
from pitstop.errors import PitstopError
from pitstop.messages import GenerateRequest, SamplingParams, ScoreRequest
from pitstop.models.vision import FAMILIES, tower_parameters
from pitstop.refit import Publisher
from pitstop.trajectory import Example, Trajectory
from tests.support.cluster import PYTHONS, Cluster, config_for
from tests.support.models import byte_tokenizer, load, save_model
from tests.support.rig import PROMPT, SMALL_ON_GPU, Trainer, learn
from tests.support.vision import context_of, picture, plain_logprobs

pytestmark = pytest.mark.slow
GPU = torch.cuda.is_available()
DEVICE, DTYPE, TOLERANCE = ("cuda", "bfloat16", 0.05) if GPU else ("cpu", "float32", 1e-3)
SAMPLES, TOKENS = (4, 48) if GPU else (2, 6)


def cell(family, engine):
    # The CPU rigs have no recurrent kernels, and no attention that looks ahead within an image.
    if engine != "builtin" and ("qwen3_5" in family or FAMILIES[family].bidirectional):
        return pytest.param(family, engine, marks=pytest.mark.gpu)
    return pytest.param(family, engine, marks=() if (family, engine) == ("qwen3_vl", "vllm") else pytest.mark.all)


CELLS = [cell(f, name) for name in ("builtin", "vllm", "sglang") for f in find_backend("engine", name).image_families]


def with_newlines(folder):
    """Saves a Gemma 3 that has the real one's tokens for line breaks, which vLLM looks up."""
    save_model(folder, "gemma3", vocab_size=272)
    (tokenizer := byte_tokenizer("gemma3")).add_tokens(["\n" * count for count in (1, 2, 3, 4)])
    tokenizer.save_pretrained(folder)
    return str(folder)


def contexts_in(folder):
    """The first two differ only in their image, which lies within what a prefix cache keeps."""
    before, after, one = PROMPT[:20], PROMPT[20:], picture(1, (128, 128))
    pieces = [[one], [picture(2, (128, 128))], [one, [7], picture(3, (64, 160))], []]
    return [context_of(folder, before, *middle, after) for middle in pieces]


async def sampled(engine, contexts, tokens=TOKENS):
    requests = [GenerateRequest(each, [*range(SAMPLES)], SamplingParams(tokens), images=own) for each, own in contexts]
    groups = zip(requests, await together(map(engine.generate, requests)), strict=True)
    return [Trajectory.of(request.prompt, sample, request.images) for request, samples in groups for sample in samples]


@torch.no_grad()
def plain(model, folder, trajectories):
    return [plain_logprobs(model, folder, each.tokens, each.images).numpy()[each.mask[1:]] for each in trajectories]


def gap(ours, trajectories, with_images=True, version=None):
    pairs = [(one, each) for one, each in zip(ours, trajectories, strict=True) if bool(each.images) == with_images]
    gaps = np.concatenate(
        [abs(one - each.logprobs)[version is None or each.versions == version] for one, each in pairs], None
    )
    return float(gaps.mean() if GPU else gaps.max())


@pytest.mark.parametrize(("family", "backend"), CELLS)
def test_images_are_sampled_scored_trained_and_refitted(family, backend, model_folder, tmp_path):
    folder = with_newlines(tmp_path / "model") if family == "gemma3" else model_folder(family)
    model, contexts = load(folder), contexts_in(folder)
    data, refit = {"train": "unused", "images": True}, {"transport": "cuda_ipc" if GPU else "shm"}
    config = config_for(folder, device=DEVICE, dtype=DTYPE, data=data, refit=refit)
    spec = {"gpus": [0], "args": SMALL_ON_GPU.get(backend, {})} if GPU else {}
    with Cluster(tmp_path) as cluster:
        run, python = cluster.run, sys.executable if GPU else PYTHONS.get(backend)
        starting = [cluster.replica(backend, folder, python, DTYPE, tower=True, **spec), cluster.trainer(config)]
        replica, ranks = run(together(starting))
        engine, trainer = replica.engine, Trainer(run, ranks, tmp_path)

        def check(model):
            """Takes the contexts one by one, so that each finds the cache that those before have left."""
            trajectories = [each for context in contexts for each in run(sampled(engine, [context]))]
            expected = plain(model, folder, trajectories)
            gaps = gap(expected, trajectories), gap(expected, trajectories, with_images=False)
            print(f"from plain transformers: gap {gaps[0]:.2g} with images, {gaps[1]:.2g} without")
            assert max(gaps) < TOLERANCE
            return trajectories

        trajectories = check(model)
        turns = trajectories[2 * SAMPLES]
        cut = turns.images[0].stop + 1  # the second image is in the continuation
        [scores] = run(engine.score(ScoreRequest(turns.tokens[:cut], [turns.tokens[cut:]], turns.images)))
        assert gap([scores[-TOKENS:]], [turns]) < TOLERANCE

        (tokens, [image]), params = contexts[0], SamplingParams(2)
        for bad in (image.at(image.start, image.stop - 1), image.of(b"text").at(image.start, image.stop)):
            with pytest.raises(PitstopError, match=r"placeholders|bad image"):
                run(engine.generate(GenerateRequest(tokens, [0], params, images=[bad])))

        run(replica.attach(run(ranks.address())))
        for _ in range(2):
            learn(run, ranks, trajectories, -1, temperature=1.0)
            version, saved = trainer.publish()
            run(replica.refit(version))
            trajectories = check(trained := load(saved))
            scored = run(ranks.forward([Example([each]) for each in trajectories]))
            with_images, of_text = gap(scored, trajectories), gap(scored, trajectories, with_images=False)
            print(f"{family} on {backend}: gap {with_images:.2g} with images, {of_text:.2g} without")
            assert with_images < (2 * of_text if GPU else TOLERANCE)
        moved = [not trained.get_parameter(name).equal(model.get_parameter(name)) for name in tower_parameters(model)]
        assert np.mean(moved) > 0.7
        assert (saved / "preprocessor_config.json").exists()

        # Only the tower changes, so that nothing but a stale cache or a missed tensor can spoil the logprobs.
        on_device = load(saved).to(DEVICE)
        with Publisher(on_device, dtype=getattr(torch, DTYPE)) as publisher:
            run(replica.attach(publisher.address))
            for version, keep in ((10, False), (11, True)):
                other = load(model_folder(family, seed=version))
                for each in (trained, on_device):
                    each.load_state_dict({name: other.get_parameter(name) for name in tower_parameters(other)}, False)
                if_stale = gap(plain(trained, folder, trajectories), trajectories)
                in_flight = run(refit_under_load(replica, contexts, publisher.publish(version), keep))
                if not keep and any(version in each.versions for each in in_flight if each.images):
                    assert gap(plain(trained, folder, in_flight), in_flight, version=version) < TOLERANCE
                trajectories = check(trained)
                assert 2 * gap(plain(trained, folder, trajectories), trajectories) < if_stale


async def refit_under_load(replica, contexts, version, keep):
    generating = asyncio.ensure_future(sampled(replica.engine, contexts[:2], tokens=100 if GPU else 40))
    await asyncio.sleep(0.1)
    replica.in_flight = "keep" if keep else "recompute"
    await replica.refit(version)
    return await generating
