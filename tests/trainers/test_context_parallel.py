"""Ranks that share each micro-batch's tokens get the outputs and the gradients of one rank, on both trainers."""

import functools
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from pitstop.config.schema import TrainerConfig
from pitstop.controller.preflight.context_parallel import check_context_parallel
from pitstop.errors import InputError
from pitstop.messages import LossSpec
from pitstop.trainers.fsdp.adapter import Fsdp
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trajectory import Sample, Trajectory
from tests.support.cluster import MEGATRON_PYTHON, Cluster, config_for
from tests.support.examples import TEMPERATURE, episodes, examples_from
from tests.support.models import config_of, load, logprobs_of, save_model
from tests.support.ranks import run_cases

MODELS = {
    "one_kv_head": {"family": "qwen3", "num_key_value_heads": 1},
    "three_heads": {"family": "gpt_oss", "num_attention_heads": 3, "num_key_value_heads": 1},
}
HALF, RECOMPUTED = {"dtype": "bfloat16"}, {"recompute": 1.0}
COMPILED = {"compile": True, "micro_batch_tokens": 40, "recompute": 0.5}
CASES = {  # by the backend, the number of ranks and the device
    ("fsdp", 2, "cpu"): [
        ("one_kv_head", {"masks": True, "lora_rank": 2}),
        ("qwen3_moe", {"ep": 2} | RECOMPUTED),
        ("qwen3_next", RECOMPUTED),
        ("three_heads", {"role": "value", "share_prefix": False}),
        ("qwen3_vl", {"images": True}),
    ],
    ("megatron", 2, "cpu"): [
        ("one_kv_head", {"masks": True} | RECOMPUTED),
        ("qwen3_moe", {"ep": 2, "role": "value"}),
    ],
    ("fsdp", 4, "cpu"): [
        ("qwen3", {"dp_replicate": 2}),
        ("qwen3_moe", {}),
        ("qwen3_5_moe", {"cp": 4, "ep": 2}),
        ("nemotron_h", {"cp": 4}),
        ("deepseek_v3", {"cp": 4}),
        ("gemma3", {"images": True}),
        ("qwen3_5", {"images": True} | RECOMPUTED),
    ],
    ("megatron", 4, "cpu"): [
        ("qwen3", {"tp": 2, "masks": True}),
        ("qwen3_moe", {"tp": 2, "ep": 2} | RECOMPUTED),
        ("qwen3_moe", {"pp": 2}),
        ("deepseek_v3", {"tp": 2}),
        ("llama", {"cp": 4, "lora_rank": 2}),
    ],
    ("fsdp", 2, "cuda"): [
        ("qwen3_moe", {"ep": 2}),
        ("qwen3_next", RECOMPUTED),
        ("nemotron_h", {}),
        ("one_kv_head", HALF | {"masks": True}),
        ("qwen3", HALF | COMPILED),
        ("qwen3_5", HALF | COMPILED),
    ],
    ("megatron", 2, "cuda"): [("qwen3_moe", {"ep": 2}), ("one_kv_head", HALF), ("qwen3", HALF | COMPILED)],
}
TOKENS = st.lists(st.integers(1, 3), min_size=1, max_size=6)


def marks_of(ranks, device):
    return [pytest.mark.gpu] if device == "cuda" else [pytest.mark.all] * (ranks > 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "ranks", "device"), [pytest.param(*key, marks=marks_of(*key[1:])) for key in CASES]
)
def test_outputs_and_gradients_are_those_of_one_rank(backend, ranks, device, tmp_path, model_folder):
    @functools.cache
    def folder(model):
        return save_model(tmp_path / model, **MODELS[model]) if model in MODELS else model_folder(model)

    cases = {
        f"{number}-{model}": {"model": folder(model), "backend": backend} | settings
        for number, (model, settings) in enumerate(CASES[backend, ranks, device])
    }
    python = MEGATRON_PYTHON if (backend, device) == ("megatron", "cpu") else sys.executable
    failures = run_cases(python, "tests.trainers.context_checks", ranks, device, cases, tmp_path)
    if problem := next(filter(None, failures.values()), None):
        pytest.fail(problem, pytrace=False)


@pytest.mark.slow
def test_a_trainer_with_cp_gives_transformers_results_and_counts_each_token_once(tmp_path, model_folder):
    model = load(model_folder())
    examples = examples_from([(prompt, tokens, [0.0] * len(tokens), a) for prompt, tokens, a in episodes()])
    expected = [logprobs_of(model, prompt, tokens, TEMPERATURE) for prompt, tokens, _ in episodes()]
    sum(-each.weight * each.advantages * own.sum() for each, own in zip(examples, expected, strict=True)).backward()
    prefixes = {
        (*prompt, *tokens)[:stop] for prompt, tokens, _ in episodes() for stop in range(1, len(prompt + tokens))
    }
    trainer = {"cp": 2, "micro_batch_tokens": -(-len(prefixes) // 2)}  # so one row holds all
    with Cluster(tmp_path) as cluster:
        client = cluster.run(cluster.trainer(config_for(model_folder(), trainer=trainer, algorithm={"kl": 0.1})))
        references = cluster.run(client.forward(examples, "reference", TEMPERATURE))
        logprobs = cluster.run(client.forward_backward(examples, LossSpec(temperature=TEMPERATURE)))
        norm, usage = cluster.run(client.optim_step(1e-3)), cluster.run(client.usage())
    for outputs in (references, logprobs):
        np.testing.assert_allclose(np.concatenate(outputs), torch.cat(expected).detach(), atol=1e-4)
    assert norm == pytest.approx(
        torch.cat([each.grad.flatten() for each in model.parameters()]).norm().item(), rel=1e-4
    )
    assert (usage.tokens, usage.entropy[1]) == (len(prefixes), sum(map(len, expected)))


@given(st.lists(st.tuples(TOKENS, TOKENS), min_size=1, max_size=4), st.integers(2, 5))
def test_the_ranks_have_equal_parts_of_a_row_and_each_target_is_with_the_token_before_it(pairs, ranks):
    trajectories = []
    for prompt, reply in pairs:
        plain = Trajectory.of(prompt, Sample.of(reply, [0.0] * len(reply), [0] * len(reply)))
        trajectories.append(replace(plain, extras={"token": plain.tokens, "target": plain.sampled_tokens}))
    of = functools.partial(MicroBatch.of, trajectories, torch.device("cpu"), "shared")
    groups = [SimpleNamespace(rank=lambda rank=rank: rank, size=lambda: ranks) for rank in range(ranks)]
    whole, parts = of(), [of(context=group) for group in groups]
    assert (torch.stack([part.is_own for part in parts]).sum(0) == 1).all()
    for part in parts:
        assert part.inputs.shape == (1, -(-whole.inputs.numel() // ranks))
        assert torch.equal(part.extras["token"].long(), part.inputs)
        assert part.extras["target"].tolist() == part.targets.tolist() == whole.targets[part.is_own].tolist()
        for name in ("tokens", "positions"):
            expected = getattr(whole.layout, name)[whole.predictors[part.is_own]]
            assert torch.equal(getattr(part.layout, name)[part.predictors], expected)


def test_experts_and_tokens_are_shared_by_the_same_ranks():
    assert [TrainerConfig(**ways).ranks for ways in ({"cp": 2}, {"cp": 2, "ep": 4}, {"cp": 2, "tp": 2})] == [2, 4, 4]


@pytest.mark.parametrize(
    ("trainer", "family", "ranks", "message"),
    [
        (Fsdp, "qwen3", 3, "ranks = 3 is not a multiple of tp x pp x cp = 2"),
        (Fsdp, "gemma2", 2, "needs packed batches.*softcap; remove trainer.cp"),
        (object, "qwen3", 2, "cannot split a sequence"),
    ],
)
def test_what_cannot_be_split_is_refused(trainer, family, ranks, message):
    check_context_parallel(trainer, config_for("unused", trainer={"ranks": ranks}), config_of(family))
    with pytest.raises(InputError, match=message):
        check_context_parallel(trainer, config_for("unused", trainer={"ranks": ranks, "cp": 2}), config_of(family))
