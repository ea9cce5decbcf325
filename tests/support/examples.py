"""Gives a learner a batch, the way a worker does."""

import functools
import random

import torch

from pitstop.algorithms.objective import Objective
from pitstop.messages import LossSpec
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.packing import pack
from pitstop.trajectory import Example, Sample, Trajectory
from tests.support.models import VOCABULARY

TEMPERATURE = 0.7


def episodes():
    """A prompt, sampled tokens and an advantage for each. They come in groups, and some samples start alike."""
    draws, found = random.Random(0), []
    *prompts, common = ([draws.randrange(VOCABULARY) for _ in range(length)] for length in (9, 1, 5, 2))
    for group in (0, 0, 0, 0, 1, 2, 2):
        tokens = [draws.randrange(VOCABULARY) for _ in range(draws.randint(1, 12))]
        tokens = common[: draws.randint(0, 2)] + tokens
        tokens[-1] = VOCABULARY - 1  # next to Megatron's padding
        found.append((prompts[group], tokens, draws.gauss(0, 1)))
    return found


def value_backward(model):
    """Leaves in plain transformers the gradient of a value model whose returns are the advantages. Gives its head."""
    head, errors = torch.linspace(-0.2, 0.3, model.config.hidden_size, requires_grad=True), []
    for prompt, tokens, advantage in episodes():
        states = model.get_decoder()(torch.tensor([prompt + tokens])).last_hidden_state[0, len(prompt) - 1 : -1]
        errors.append(states @ head - advantage)
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    (torch.cat(errors).square().mean() / 2).backward()
    return head


def examples_from(episodes):
    """From a prompt, sampled tokens, their logprobs and an advantage for each. The loss is the mean over tokens."""
    weight = 1 / sum(len(tokens) for _, tokens, _, _ in episodes)
    examples = []
    for prompt, tokens, logprobs, advantage in episodes:
        trajectory = Trajectory.of(prompt, Sample.of(tokens, logprobs, [0] * len(tokens)))
        examples.append(Example([trajectory], weight, advantage, returns=[advantage] * len(tokens)))
    return examples


def accumulate_share(learner, examples, rank, ranks, budget, device, role="policy", recompute=0.0):
    """Returns this rank's examples, by micro-batch, and their outputs."""
    indices = pack([example.segments[0].keys for example in examples], ranks, budget, learner.packing)[rank]
    share = [[examples[index] for index in some] for some in indices]
    batches = [
        MicroBatch.of([e.segments[0] for e in some], device, learner.packing, TEMPERATURE, recompute) for some in share
    ]
    loss = getattr(Objective(LossSpec()), role)
    return share, learner.forward_backward(batches, [functools.partial(loss, some) for some in share])
