"""The built-in engine's prefix cache: which tokens a turn computes, and that its logprobs are the model's."""

import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st

from pitstop.engines.builtin.kernels import attend_in_turns
from pitstop.engines.builtin.prefix_cache import PrefixCache
from pitstop.engines.builtin.runner import TransformersRunner
from pitstop.engines.serving.args import Args
from pitstop.engines.serving.scheduler import Scheduler
from pitstop.messages import GenerateRequest, SamplingParams
from tests.engines.test_builtin import assert_sampled_from, drain, watch_inputs
from tests.support.in_flight import kept_logprobs
from tests.support.models import FAMILIES, VOCABULARY, random_model
from tests.support.rig import TEMPERATURE

# "replayed" takes the steps that a CUDA graph would record, with its rounded shapes, on the CPU.
MODES = ["cpu", "replayed", pytest.param("cuda", marks=pytest.mark.gpu)]
REUSING = [family for family in FAMILIES if family != "lfm2"]


class Replayed:
    """Stands in for `Graphs`. It runs each step, and fails if memory that a graph would have recorded has moved."""

    def __init__(self, step, device):
        self.decoder, self.addresses = step.__self__, {}

    def __call__(self, shape):
        addresses = [part.data_ptr() for part in (*self.decoder._memory, self.decoder._inputs, self.decoder._logits)]
        assert self.addresses.setdefault(shape, addresses) == addresses
        self.decoder._step(shape)

    def try_out(self, shape):
        self(shape)
        self.clear()

    def clear(self):
        self.addresses = {}


class Rig:
    """Drives a scheduler, and counts the tokens that its model is given."""

    def __init__(self, model=None, mode="cpu", **args):
        self.model = (model or random_model()).to("cuda" if mode == "cuda" else "cpu")
        self.runner = TransformersRunner(self.model)
        if mode == "replayed" and self.runner._model.can_replay:
            with mock.patch("pitstop.engines.builtin.decoder.Graphs", Replayed), torch.inference_mode():
                self.runner.decoder._graphs = self.runner.decoder._graphs_that_work()
            assert self.runner.decoder._graphs
        self.scheduler, self.shapes = Scheduler(self.runner, Args(**args)), watch_inputs(self.model)

    def add(self, prompt, seeds=(1,), max_tokens=4, **more):
        params = SamplingParams(max_tokens, 0.6)
        return self.scheduler.add(GenerateRequest(np.array(prompt), list(seeds), params, **more))

    def turn(self, *prompts, **more):
        """Returns how many tokens the prompts' first step computed, and each sample with its prompt."""
        self.shapes.clear()
        sequences = [sequence for prompt in prompts for sequence in self.add(prompt, **more)]
        self.scheduler.step()
        computed = sum(rows * width for rows, width in self.shapes)
        drain(self.scheduler)
        assert_sampled_from(self.model, sequences)
        return computed, [whole(sequence) for sequence in sequences]


def whole(sequence):
    return sequence.context.tolist()


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", REUSING)
def test_a_turn_computes_its_own_tokens_and_the_last_one_sampled(family, mode):
    rig = Rig(random_model(family), mode)
    computed, contexts = rig.turn(text(30), seeds=[1, 2, 3])
    assert computed == 30
    for turn in range(3):
        computed, contexts = rig.turn(*(context + text(9, turn) for context in contexts))
        assert computed == 3 * (9 + 1)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_a_prompt_that_shares_a_part_computes_the_rest_and_leaves_the_whole_cached(family):
    rig = Rig(random_model(family))
    _, [first] = rig.turn(text(40), max_tokens=12)
    assert rig.turn(first[:43] + text(7, 1))[0] == 7  # as when a template drops the model's thinking
    assert rig.turn(first[:-1] + text(3, 2))[0] == 3  # or replaces its stop token
    assert rig.turn(first[:20], seeds=range(5))[0] == 1
    assert rig.turn(first + text(5, 3), seeds=range(5))[0] == 6


def test_a_long_new_prompt_does_not_pad_the_turns_beside_it_and_cached_tokens_do_not_count_as_prefill():
    rig = Rig(max_prefill_tokens=500)
    contexts = [rig.turn(text(300, seed))[1][0] for seed in range(3)]
    assert rig.turn(text(100, 9), *(context + text(5) for context in contexts))[0] == 100 + 3 * 6


def hybrid():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"head_dim": 32, "linear_key_head_dim": 16, "linear_value_head_dim": 16, "initializer_range": 0.1}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    config = transformers.Qwen3_5TextConfig(vocab_size=VOCABULARY, **sizes, **layers)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def long_rope():
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 32}
    return random_model(rope_parameters={"rope_type": "longrope", "factor": 64.0, **factors})


@pytest.mark.parametrize(
    "model", [lambda: random_model("lfm2"), hybrid, long_rope], ids=["lfm2", "qwen3_5", "longrope"]
)
def test_a_model_whose_cache_does_not_hold_for_a_longer_context_computes_it_again(model):
    rig = Rig(model())
    _, [context] = rig.turn(text(20))
    assert rig.turn(context + text(16))[0] == 40


def test_a_last_turn_reads_the_cache_and_adds_nothing():
    rig = Rig()
    _, [context] = rig.turn(text(20))
    assert rig.turn(context + text(5), last_turn=True)[0] == 6
    assert rig.runner.decoder.prefixes.size == 23


@pytest.mark.parametrize("mode", MODES)
def test_new_weights_compute_everything_again_and_then_cache_it(mode):
    rig = Rig(mode=mode)
    _, [finished] = rig.turn(text(20))
    [running] = rig.add(finished + text(5), max_tokens=6)
    rig.scheduler.step()
    rig.scheduler.retract()
    rig.model.load_state_dict(random_model(seed=1).state_dict())
    rig.shapes.clear()
    drain(rig.scheduler)
    assert rig.shapes[:2] == [(1, 29), (1, 1)]
    assert rig.turn(whole(running) + text(5))[0] == 6


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("max_prefill_tokens", [8192, 250])
def test_retracted_groups_compute_their_prompts_once(mode, max_prefill_tokens):
    rig = Rig(mode=mode, max_prefill_tokens=max_prefill_tokens)
    sequences = [sequence for seed in (0, 1) for sequence in rig.add(text(100, seed), range(4), max_tokens=20)]
    for _ in range(5):
        rig.scheduler.step()
    rig.scheduler.retract()
    rig.shapes.clear()
    drain(rig.scheduler)
    assert sum(rows * width for rows, width in rig.shapes if width > 1) == 2 * 100 + 8 * 5
    assert_sampled_from(rig.model, sequences)


@pytest.mark.parametrize("family", ["gemma2", "lfm2"])
def test_a_sliding_window_and_a_recurrent_state_are_kept_and_never_cached(family):
    models = {version: random_model(family, version) for version in (1, 2)}
    rig = Rig(random_model(family, 1))
    rig.scheduler.version = 1
    rig.turn(text(20))
    [running] = rig.scheduler.add(GenerateRequest(text(20), [0], SamplingParams(8, TEMPERATURE)))
    rig.scheduler.step()
    rig.scheduler.forget_prefixes()
    rig.model.load_state_dict(models[2].state_dict())
    rig.scheduler.version = 2
    drain(rig.scheduler)
    assert running.logprobs == pytest.approx(kept_logprobs(models, text(20), running.sample), abs=1e-4)
    assert rig.turn(whole(running))[0] == 28


@pytest.mark.parametrize("mode", MODES)
def test_a_release_frees_the_prefixes_with_the_cache(mode):
    rig = Rig(mode=mode)
    _, [context] = rig.turn(text(20))
    rig.runner.release()
    assert not rig.runner.decoder._memory and rig.turn(context + text(5))[0] == 29


def test_prefixes_give_way_to_a_running_sequence_in_the_order_of_their_last_use():
    rig = Rig(cache_mb=1)  # 2,048 tokens
    first, second, third = (rig.turn(text(500, seed))[1][0] for seed in range(3))
    rig.turn(first, max_tokens=1)
    rig.turn(text(1000, 3), last_turn=True)  # which takes 1,024, and leaves two sequences and 17 tokens
    assert [rig.runner.cached(np.array(context)) for context in (first, second, third)] == [503, 17, 503]
    assert rig.turn(third + text(5))[0] == 6


def test_an_episode_that_nearly_fills_the_cache_still_computes_only_its_turns():
    rig = Rig(cache_mb=1)
    _, [context] = rig.turn(text(1900))
    for turn in range(3):
        computed, [context] = rig.turn(context + text(20, turn))
        assert computed == 21


def test_an_episode_that_returns_evicts_its_own_copy_before_the_episodes_that_are_still_away():
    rig = Rig(cache_mb=1)
    contexts = [rig.turn(text(600, seed))[1][0] for seed in range(3)]
    assert [rig.turn(context + text(5))[0] for context in reversed(contexts)] == [6, 6, 6]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("family", "seed"), [("llama", 0), ("llama", 1), ("gemma2", 2), ("opt", 3)])
def test_episodes_that_come_and_go_in_a_crowded_cache_get_the_models_logprobs(family, seed, mode):
    rig, draws = Rig(random_model(family), mode, cache_mb=1), random.Random(seed)
    decoder, contexts, sequences, running = rig.runner.decoder, [text(40, seed)], [], []
    with torch.inference_mode():
        decoder.lay_out(decoder.shape_for(0, 1))
        for part in decoder._memory:
            part.fill_(torch.nan)  # as new memory may be
    memory, reused, fullest = list(decoder._memory), 0, 0
    for step in range(120):
        if draws.random() < 0.4:
            context = draws.choice(contexts[-8:])
            context = context[: draws.choice([1, draws.randint(1, len(context)), *[len(context)] * 3])]
            prompt = (context + text(draws.choice([0, 3, 20, 90, 150]), step))[:400]
            reused += rig.runner.cached(np.array(prompt))
            running += rig.add(prompt, range(draws.choice([1, 1, 3])), draws.randint(1, 12))
        ended = rig.scheduler.step()
        contexts += map(whole, ended)
        sequences += ended
        used = decoder.prefixes.size + decoder._shape.slots * decoder._shape.width
        fullest = max(fullest, used * rig.runner.token_bytes)
    assert reused > 1000 and fullest == sum(part.nbytes for part in memory) == 2**20
    assert all(ours is theirs for ours, theirs in zip(memory, decoder._memory, strict=True))
    assert_sampled_from(rig.model, sequences)


def test_a_row_that_joins_or_leaves_does_not_move_those_that_run():
    rig = Rig()
    sequences = rig.add(text(70), range(3), max_tokens=9)
    rig.scheduler.step()
    [(_, batch)] = rig.scheduler._running
    with torch.inference_mode():
        padding = batch._parts[0][:3, :, -1].fill_(7)  # which a move would clear
    sequences += rig.add(text(10, 1), max_tokens=2)
    for _ in range(4):
        rig.scheduler.step()
    assert len(batch.logits) == 3 and (padding == 7).all()
    drain(rig.scheduler)
    assert_sampled_from(rig.model, sequences)


def test_attention_by_turns_is_grouped_attention():
    query, key, value = torch.randn(2, 6, 5, 8), torch.randn(2, 2, 9, 8), torch.randn(2, 2, 9, 4)
    mask = torch.ones(2, 1, 5, 9, dtype=torch.bool).tril(4)
    expected = F.scaled_dot_product_attention(query, key, value, mask, scale=0.3, enable_gqa=True)
    torch.testing.assert_close(attend_in_turns(query, key, value, mask, 0.3), expected)


_tokens = st.lists(st.integers(0, 2), min_size=1, max_size=12).map(np.array)
_calls = st.one_of(st.lists(_tokens, min_size=1, max_size=3), st.integers(0, 30), _tokens)


@given(st.lists(_calls, max_size=25))
def test_a_place_always_holds_the_token_of_the_prefix_that_it_is_given_for(calls):
    cache, limit, memory, seen = PrefixCache(30), 30, {}, []

    def assert_loaded(tokens):
        places = cache.load(tokens)
        assert len(places) == cache.length(tokens)
        assert [memory[place] for place in places] == [tuple(tokens[: n + 1]) for n in range(len(places))]

    for call in calls:
        if isinstance(call, int):
            limit, (sources, targets) = call, cache.resize(call)
            moved = {target: memory[source] for source, target in zip(sources, targets, strict=True)}
            memory = {place: prefix for place, prefix in (memory | moved).items() if place < limit}
        elif isinstance(call, list):
            inserted = cache.insert(call)
            filled = [place for _, places in inserted for place in places]
            assert len(set(filled)) == len(filled) and all(place < limit for place in filled)
            for tokens, (start, places) in zip(call, inserted, strict=True):
                memory |= {place: tuple(tokens[: start + n + 1]) for n, place in enumerate(places)}
            assert cache.length(call[0]) == min(limit, len(call[0]))
            seen += call
        else:
            assert_loaded(call)
        prefixes = {tuple(tokens[: n + 1]) for tokens in seen for n in range(cache.length(tokens))}
        assert len(prefixes) == cache.size <= limit
    for tokens in seen:
        assert_loaded(tokens)
