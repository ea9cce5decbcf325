import numpy as np
import pytest
import torch

from pitstop.engines.builtin import decoder
from pitstop.engines.builtin.runner import TransformersRunner
from pitstop.engines.serving import scoring
from pitstop.engines.serving.args import Args
from pitstop.engines.serving.scheduler import Scheduler
from pitstop.messages import GenerateRequest, SamplingParams, ScoreRequest
from pitstop.models.image_processor import pixels_of
from tests.support.models import load
from tests.support.vision import context_of, picture, plain_logprobs, trajectories_in

FAMILIES = ["qwen3_vl", "qwen3_5", "gemma3", "idefics3"]


def shown(runner, folder, images):
    return tuple(runner.pixels.setdefault(image.key, pixels_of(folder, image.data)) for image in images)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_samples_have_the_models_logprobs_whatever_was_cached_or_runs_beside(family, device, model_folder, monkeypatch):
    monkeypatch.setattr(decoder, "PREFILL_CHUNK_TOKENS", 7)  # which would end within an image
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    plain, sequences = load(folder := model_folder(family)).to(device), []
    scheduler = Scheduler(runner := TransformersRunner(load(folder).to(device)), Args())
    for number, each in enumerate(2 * trajectories_in(folder)):
        request = GenerateRequest(each.tokens, [1, 2], SamplingParams(3 + number % 4, 0.6), images=each.images)
        sequences += scheduler.add(request, pixels=shown(runner, folder, each.images))
        for _ in range(number % 3):
            scheduler.step()
        if number == 4:
            scheduler.retract()
    while scheduler.busy:
        scheduler.step()
    for sequence in sequences[::2]:
        tokens = np.append(sequence.request.prompt, sequence.tokens)
        expected = plain_logprobs(plain, folder, tokens, sequence.request.images, 0.6)[-len(sequence.tokens) :]
        np.testing.assert_allclose(sequence.logprobs, expected.cpu(), atol=2e-4)


def test_an_image_is_encoded_once_for_a_group_and_its_next_turn_but_again_after_a_refit(model_folder):
    model, passes = load(folder := model_folder("qwen3_vl")), []
    scheduler = Scheduler(runner := TransformersRunner(model), Args())
    model.model.visual.register_forward_pre_hook(lambda *_: passes.append(1))

    def encodings(*pieces):
        tokens, images = context_of(folder, *pieces)
        request = GenerateRequest(tokens, [1, 2, 3], SamplingParams(2), images=images)
        scheduler.add(request, pixels=shown(runner, folder, images))
        passes.clear()
        while scheduler.busy:
            scheduler.step()
        return len(passes)

    assert encodings([5], picture(1), [6]) == 1
    assert encodings([5], picture(1), [6, 7, 8]) == 0
    assert encodings([5], picture(2), [6]) == 1
    scheduler.forget_prefixes()
    assert encodings([5], picture(1), [6]) == 1


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_scores_see_the_images_of_the_prompt_and_of_later_turns(family, model_folder, monkeypatch):
    model, turns = load(folder := model_folder(family)), trajectories_in(model_folder(family))[3]
    expected, runner = plain_logprobs(model, folder, turns.tokens, turns.images), TransformersRunner(model)
    monkeypatch.setattr(scoring, "CHUNK_LOGITS", 6 * runner.vocabulary)
    _held = shown(runner, folder, turns.images)
    for cut in (1, turns.images[0].stop, turns.spans[0].start):
        request = ScoreRequest(turns.tokens[:cut], [turns.tokens[cut:], turns.tokens[cut:-1]], turns.images)
        whole, shorter = scoring.score(runner, request, 1000)
        np.testing.assert_allclose(whole, expected[cut - 1 :], atol=1e-4)
        np.testing.assert_allclose(shorter, expected[cut - 1 : -1], atol=1e-4)
