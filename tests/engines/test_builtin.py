import collections
import random

import pytest
import torch
import transformers

from pitstop.config.schema import EngineConfig
from pitstop.engines.builtin import decoder
from pitstop.engines.builtin.adapter import Builtin
from pitstop.engines.builtin.runner import TransformersRunner
from pitstop.engines.serving import scoring
from pitstop.engines.serving.args import Args
from pitstop.engines.serving.sampling import sample
from pitstop.engines.serving.scheduler import Scheduler
from pitstop.errors import InputError
from pitstop.messages import GenerateRequest, SamplingParams, ScoreRequest
from pitstop.models.image_processor import pixels_of
from tests.support.models import FAMILIES, NEWER_FAMILIES, VOCABULARY, load, logprobs_of, random_model
from tests.support.vision import context_of, picture


def request(length=5, seeds=(1, 2, 3), max_tokens=8, temperature=0.6, **more):
    return GenerateRequest(
        list(range(length, 2 * length)), list(seeds), SamplingParams(max_tokens, temperature, **more)
    )


def drain(scheduler):
    while scheduler.busy:
        scheduler.step()


def watch_inputs(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes


def assert_sampled_from(model, sequences, mean_gap=None):
    """Exactly, unless a gap is allowed for half precision."""
    for sequence in sequences:
        assert len(sequence.sample.tokens) == sequence.request.params.max_tokens
        expected = logprobs_of(model, sequence.request.prompt, sequence.sample.tokens, 0.6).cpu()
        gaps = (torch.tensor(sequence.sample.logprobs) - expected).abs()
        assert gaps.mean() < mean_gap if mean_gap else gaps.max() < 1e-4


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("family", [*FAMILIES, *(pytest.param(each, marks=pytest.mark.all) for each in NEWER_FAMILIES)])
def test_sequences_that_join_and_leave_a_running_batch_get_the_models_logprobs(family, device):
    model = random_model(family).to(device)
    scheduler, sequences = Scheduler(TransformersRunner(model), Args()), []
    for length, max_tokens in [(9, 4), (3, 14), (17, 5), (1, 9), (6, 1)]:
        sequences += scheduler.add(request(length, max_tokens=max_tokens))
        scheduler.step()
        scheduler.step()
        if length == 17:
            scheduler.retract()
    drain(scheduler)
    assert_sampled_from(model, sequences)


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_come_in_bounded_pieces_up_to_the_end_of_the_context(family, monkeypatch):
    monkeypatch.setattr(scoring, "CHUNK_LOGITS", 16 * VOCABULARY)
    runner, sizes = TransformersRunner(model := random_model(family, max_position_embeddings=32)), []
    asked = ScoreRequest([9, 8, 7], [list(range(29)), [4], [1, 2, 3]])
    with model.get_output_embeddings().register_forward_hook(lambda *seen: sizes.append(seen[-1].numel())):
        scores = scoring.score(runner, asked, max_tokens=64)
    assert max(sizes) == 16 * VOCABULARY
    for tokens, logprobs in zip(asked.continuations, scores, strict=True):
        assert logprobs == pytest.approx(logprobs_of(model, asked.prompt, tokens).tolist(), abs=1e-4)
    with pytest.raises(InputError, match="come to 33 tokens"):
        scoring.score(runner, ScoreRequest([1], [[1] * 32]), max_tokens=64)


@pytest.mark.parametrize(("running", "late", "steps"), [(8, 8, 1), (8, 2, 4), (40, 1, 8)])
def test_a_prompt_is_computed_once_and_late_samples_join_when_they_are_worth_a_pass(running, late, steps):
    scheduler = Scheduler(TransformersRunner(model := random_model()), Args())
    shapes = watch_inputs(model)
    scheduler.add(request(7, seeds=range(running), max_tokens=12))
    scheduler.step()
    scheduler.add(request(4, seeds=range(late)))
    for _ in range(steps + 1):
        scheduler.step()
    assert shapes == [(1, 7), *[(running, 1)] * steps, (1, 4), (running + late, 1)]


def test_a_seed_gives_the_same_tokens_whatever_else_is_running():
    model = random_model()
    alone, crowded = Scheduler(TransformersRunner(model), Args()), Scheduler(TransformersRunner(model), Args())
    [expected] = alone.add(request(seeds=[2]))
    drain(alone)
    crowded.add(request(11))
    crowded.step()
    others = crowded.add(request(seeds=[1, 2]))
    crowded.step()
    crowded.retract()
    drain(crowded)
    assert others[1].tokens == expected.tokens != others[0].tokens


@pytest.mark.parametrize(("args", "most"), [(Args(max_running=3), 3), (Args(cache_mb=1), 4)])
def test_a_group_too_large_for_the_batch_is_served_in_turns(args, most):
    scheduler = Scheduler(TransformersRunner(model := random_model()), args)  # 512 bytes of cache a token
    shapes = watch_inputs(model)
    sequences = scheduler.add(GenerateRequest([1] * 500, list(range(10)), SamplingParams(3, 1.0)))
    drain(scheduler)
    assert max(rows for rows, _ in shapes) == most and all(len(s.sample.tokens) == 3 for s in sequences)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_cache_is_allocated_once_and_within_its_limit_however_the_batch_grows(device):
    runner = TransformersRunner(model := random_model().to(device))
    scheduler, sequences, allocations = Scheduler(runner, Args(cache_mb=1)), [], {}
    for length, rows, max_tokens in [(3, 2, 30), (40, 9, 90), (120, 13, 20), (5, 30, 140)]:
        sequences += scheduler.add(request(length, range(rows), max_tokens))
        scheduler.step()
    while scheduler.busy:
        scheduler.step()
        allocations |= {part.data_ptr(): part for part in runner.decoder._memory}
    assert 0 < sum(part.nbytes for part in allocations.values()) <= 2**20
    assert_sampled_from(model, sequences)


def test_a_sequence_that_the_cache_cannot_hold_is_refused_with_the_size_that_would():
    model, asked = random_model(max_position_embeddings=8192), request(max_tokens=3000)
    with pytest.raises(InputError, match=r"3005 tokens.*cache_mb to 2 or more"):
        Scheduler(TransformersRunner(model), Args(cache_mb=1)).add(asked)
    Scheduler(TransformersRunner(model), Args(cache_mb=2)).add(asked)


def test_by_default_a_sequence_longer_than_the_cache_runs_alone_and_batches_stay_within_it(monkeypatch):
    monkeypatch.setattr("pitstop.engines.serving.scheduler._CACHE_MB", 1)  # 2,048 tokens
    scheduler = Scheduler(TransformersRunner(model := random_model(max_position_embeddings=8192)), Args())
    shapes = watch_inputs(model)
    for length, most in [(2100, 1), (500, 4)]:
        sequences = scheduler.add(GenerateRequest([1] * length, list(range(5)), SamplingParams(3, 1.0)))
        drain(scheduler)
        assert max(rows for rows, _ in shapes) == most and all(len(s.sample.tokens) == 3 for s in sequences)


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "lfm2"])
def test_long_prompts_are_computed_in_pieces_where_the_model_allows(family, monkeypatch):
    monkeypatch.setattr(decoder, "PREFILL_CHUNK_TOKENS", 8)
    scheduler = Scheduler(TransformersRunner(model := random_model(family)), Args())
    shapes = watch_inputs(model)
    sequences = scheduler.add(request(21)) + scheduler.add(request(3))
    drain(scheduler)
    assert max(width for _, width in shapes) == (21 if family == "lfm2" else 8)
    assert_sampled_from(model, sequences)


def test_a_cancelled_sequence_stops_using_the_model():
    scheduler = Scheduler(TransformersRunner(random_model()), Args())
    cancelled, kept = scheduler.add(request(seeds=[1, 2]))
    scheduler.step()
    cancelled.cancelled = True
    drain(scheduler)
    assert len(cancelled.sample.tokens) <= 2 and len(kept.sample.tokens) == 8


@pytest.mark.parametrize(
    ("bad", "message"), [(request(200), "outside the model's"), (request(max_tokens=2044), "2048")]
)
def test_a_request_that_the_model_cannot_take_is_refused(bad, message):
    with pytest.raises(InputError, match=message):
        Scheduler(TransformersRunner(random_model()), Args()).add(bad)


def test_a_model_that_keeps_its_state_outside_its_cache_is_refused():
    Builtin.check(EngineConfig(), transformers.GemmaConfig())
    with pytest.raises(InputError, match="cannot batch RecurrentGemma"):
        Builtin.check(EngineConfig(), transformers.RecurrentGemmaConfig())


def test_tokens_follow_the_tempered_distribution():
    draws, rows = random.Random(0), 20_000
    logits = torch.tensor([-torch.inf, 1.0, 0.0, 2.0, -torch.inf])
    tokens, *_ = sample(
        logits.expand(rows, -1),
        [SamplingParams(1, 2.0)] * rows,
        [0.0, 1 - 2**-53, *(draws.random() for _ in range(rows - 2))],
    )
    counts = collections.Counter(tokens)
    assert set(counts) == {1, 2, 3}
    assert [counts[token] / rows for token in range(5)] == pytest.approx((logits / 2).softmax(0).tolist(), abs=0.01)


def test_a_step_encodes_only_a_few_images(model_folder):
    runner = TransformersRunner(load(folder := model_folder("qwen3_vl")))
    scheduler = Scheduler(runner, Args())
    for seed in range(10):
        tokens, [image] = context_of(folder, picture(seed), [7])
        pixels = runner.pixels[image.key] = pixels_of(folder, image.data)
        scheduler.add(GenerateRequest(tokens, [0, 1], SamplingParams(1), images=[image]), pixels=(pixels,))
    assert [len(scheduler.step()) for _ in range(2)] == [16, 4]
