import pytest
import torch

from pitstop.algorithms.custom import try_custom_functions
from pitstop.errors import InputError
from tests.algorithms.batches import examples_for, policy_loss, scored
from tests.support.cluster import config_for

SOURCE = """
def best(rewards):
    return [reward == max(rewards) for reward in rewards]

def by_length(advantages, logprobs):
    return -advantages * logprobs / len(logprobs)

def short(rewards): return rewards[1:]
def infinite(rewards): return [float("inf")] * len(rewards)
def divides(rewards): return [1 / reward for reward in rewards]
def scalar(logprobs): return logprobs.sum()
def detached(logprobs): return logprobs.detach()
def blind(advantages): return advantages
def anchored(logprobs, reference_logprobs): return logprobs - reference_logprobs
"""


@pytest.fixture
def configured(tmp_path):
    (tmp_path / "own.py").write_text(SOURCE)
    return lambda **names: config_for(
        "m", algorithm={"average": "sum"} | {key: f"{tmp_path}/own.py:{name}" for key, name in names.items()}
    )


def test_an_advantage_sees_a_group_and_a_loss_sees_a_sequence(configured):
    config = configured(advantage="best", loss="by_length")
    try_custom_functions(config)
    examples = examples_for(config, [[scored(1, 1, [0.0]), scored(2, 4, [0.0] * 4)]])
    logprobs = torch.zeros(5, requires_grad=True)
    policy_loss(config, examples, [logprobs]).backward()
    assert logprobs.grad.tolist() == [0, *[-1 / 8] * 4]


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        ("advantage", "absent", "has no function 'absent'; it has best, by_length"),
        ("advantage", "short", "own.py:short returned .* not a finite number for each"),
        ("advantage", "infinite", "not a finite number for each"),
        ("advantage", "divides", r"(?s)raised ZeroDivisionError.*own.py, line 10"),
        ("loss", "scalar", "with a value for each token"),
        ("loss", "detached", "computed from logprobs"),
        ("loss", "blind", "does not take logprobs"),
        ("loss", "anchored", "reference_logprobs if algorithm.kl is set"),
    ],
)
def test_a_mistake_shows_in_the_trial_call(configured, kind, name, message):
    with pytest.raises(InputError, match=message):
        try_custom_functions(configured(**{kind: name}))
