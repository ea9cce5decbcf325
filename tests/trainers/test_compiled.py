"""The compiled path of the FSDP2 learner, against plain transformers in float32."""

import sys

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

from pitstop.messages import TrainerSpec
from pitstop.trainers.compiled import compiled
from pitstop.trainers.fsdp.learner import FsdpLearner
from tests.support.cluster import config_for
from tests.support.examples import TEMPERATURE, accumulate_share, examples_from
from tests.support.models import VOCABULARY, load, logprobs_of, save_model
from tests.support.ranks import run_cases, serve_cases

MODELS = {
    "qwen3": {"family": "qwen3", "tie_word_embeddings": True},
    "window": {
        "family": "qwen3",
        "use_sliding_window": True,
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "experts": {"family": "qwen3_moe", "num_experts_per_tok": 4},  # all of them, so rounding cannot change the choice
}


def groups():
    draws, episodes = torch.Generator().manual_seed(0), []
    for prompt in (torch.randint(VOCABULARY, (length,), generator=draws).tolist() for length in (9, 30, 17)):
        for length in (5, 40, 23):
            tokens = torch.randint(VOCABULARY, (length,), generator=draws).tolist()
            episodes.append((prompt, tokens, [0.0] * length, torch.randn((), generator=draws).item()))
    return episodes


def flat_gradient(model, episodes):
    total = sum(each * logprobs_of(model, prompt, tokens, TEMPERATURE).sum() for prompt, tokens, _, each in episodes)
    gradients = torch.autograd.grad(-total / sum(len(tokens) for _, tokens, *_ in episodes), list(model.parameters()))
    return torch.cat([gradient.flatten().float().cpu() for gradient in gradients])


def check(out, device, model, dtype):
    """In half precision, the error may be little more than that of transformers itself."""
    config = config_for(model, dtype=dtype, trainer={"compile": True, "micro_batch_tokens": 8})
    learner = FsdpLearner(TrainerSpec(config=config, model=model, rank=0, gpu=None, rendezvous="", host=""), device)
    rounded = load(model).to(device, getattr(torch, dtype))
    own, expected = flat_gradient(rounded, groups()), flat_gradient(rounded.float(), groups())
    graphs = []
    compiled(print)
    torch._dynamo.config.suppress_errors = False  # which that has set, so that nothing falls back to eager code
    for budget, recompute in [(120, 0.0), (60, 0.5), (10_000, 1.0)]:
        learner._network.zero_grad()
        examples, ranks = examples_from(groups()), dist.get_world_size()
        accumulate_share(learner, examples, dist.get_rank(), ranks, budget, device, recompute=recompute)
        actual = torch.cat([each.grad.full_tensor().flatten().cpu() for each in learner._network.parameters()])
        errors = [((each - expected).norm() / expected.norm()).item() for each in (actual, own)]
        print(f"the gradient's relative error is {errors[0]:.2g}, and that of transformers {errors[1]:.2g}")
        assert errors[0] < 1e-4 + 1.5 * errors[1]
        graphs.append(counters["stats"]["unique_graphs"])
    assert 0 < graphs[0] >= graphs[-1] - 1, "only a reduction that torch splits differently is compiled again"
    assert device.type == "cpu" or not counters["graph_break"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device", "dtype"),
    [
        pytest.param("qwen3", "cpu", "float32", marks=pytest.mark.all),  # it needs a C++ compiler
        *(pytest.param(name, "cuda", "bfloat16", marks=pytest.mark.gpu) for name in MODELS),
    ],
)
def test_compiled_layers_and_softmax_give_the_gradient_of_plain_transformers(name, device, dtype, tmp_path):
    cases = {name: {"model": save_model(tmp_path / name, **MODELS[name]), "dtype": dtype}}
    failures = run_cases(sys.executable, __name__, 1, device, cases, tmp_path)
    assert not failures[name], failures[name]


if __name__ == "__main__":
    serve_cases(check)
