import numpy as np
import pytest
import torch

from pitstop.algorithms.objective import Objective, lr_factor
from pitstop.config.schema import TrainerConfig
from pitstop.errors import InputError
from pitstop.messages import LossSpec
from pitstop.trajectory import Example, Sample, Trajectory


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.8536, 0.5, 0.1464])],
)
def test_the_learning_rate_warms_up_and_then_follows_its_schedule(schedule, after_warmup):
    settings = TrainerConfig(warmup_steps=2, schedule=schedule)
    assert [lr_factor(step, 6, settings) for step in range(1, 7)] == pytest.approx([0.5, 1, *after_warmup], abs=1e-4)


def example_of_two_segments(**arrays):
    segments = [Trajectory.of([1], Sample.of([2] * count, [-1] * count, [0] * count)) for count in (1, 2)]
    return Example(segments, 0.5, 2.0, **arrays)


def test_a_function_that_stays_in_the_controller_has_the_same_gradient_through_the_linear_loss():
    def squared(logprobs, sampling_logprobs, advantages):
        return advantages * (logprobs - sampling_logprobs) ** 2 / len(logprobs)

    logprobs, reference = np.array([-2, -3, -0.5], np.float32), np.full(3, -2.0)
    linear = Objective(LossSpec(kl=0.1), squared).linearised(example_of_two_segments(reference=reference), logprobs)
    leaf = torch.zeros(3, requires_grad=True)
    Objective(LossSpec("linear")).policy([linear], leaf).backward()
    expected = 0.5 * (2 * 2 * (logprobs + 1) / [1, 2, 2] + 0.1 * (1 - np.exp(reference - logprobs)))
    assert leaf.grad.tolist() == pytest.approx(expected)


@pytest.mark.parametrize("spec", [LossSpec(kl=0.1), LossSpec("distill")])
def test_a_loss_that_needs_a_reference_refuses_an_example_without_one(spec):
    with pytest.raises(InputError, match="needs the reference's or the teacher's logprobs"):
        Objective(spec).policy([example_of_two_segments()], torch.zeros(3, requires_grad=True))
