"""A language model that is one table, as a trainer and as engines, so that the loop's logic runs in one process."""

import asyncio
import itertools
import math
import random

import numpy as np
import torch
import torch.nn.functional as F

from pitstop import codec
from pitstop.algorithms.objective import Objective
from pitstop.controller.logprob_check import Baseline, LogprobCheck
from pitstop.controller.loop import learn
from pitstop.controller.train_step import TrainStep
from pitstop.fleet.pool import Fleet
from pitstop.fleet.replica import Replica
from pitstop.messages import EngineInfo, Usage
from pitstop.tasks.episode import Episode
from pitstop.trajectory import Example, Sample, TokenSpan, Trajectory

TOKENS = 259
MICRO_BATCH = 3  # segments; so it cuts through some episodes of two segments


def random_table(seed=0):
    """Row t has the logits of what follows token t."""
    return torch.randn(TOKENS, TOKENS, generator=torch.Generator().manual_seed(seed))


class TableTrainer:
    """Trains the table with SGD, and records each call."""

    def __init__(self):
        self.tables = {"policy": random_table(), "reference": random_table(1), "value": torch.zeros(TOKENS)}
        self.calls = []
        for table in self.tables.values():
            table.requires_grad_().grad = torch.zeros_like(table)

    def outputs(self, trajectory, role, temperature):
        tokens, table = torch.tensor(trajectory.tokens, dtype=torch.long), self.tables[role]
        rows = table[tokens[:-1]]
        found = rows if role == "value" else -F.cross_entropy(rows / temperature, tokens[1:], reduction="none")
        return found[torch.tensor(trajectory.mask[1:])]

    def entropies(self, examples, temperature):
        before = np.concatenate([each.tokens[:-1][each.mask[1:]] for example in examples for each in example.segments])
        return torch.distributions.Categorical(logits=self.tables["policy"][before] / temperature).entropy()

    async def forward(self, examples, role="policy", temperature=1.0):
        self.calls.append(("forward", role, len(examples)))
        return self._by_example(examples, role, temperature)

    async def forward_backward(self, examples, loss, role="policy"):
        self.calls.append(("forward_backward", role, len(examples)))
        parts = codec.decode(codec.encode([part for each in examples for part in each.by_segment()]), list[Example])
        outputs = [self.outputs(part.segments[0], role, loss.temperature) for part in parts]
        for start in range(0, len(parts), MICRO_BATCH):
            some = slice(start, start + MICRO_BATCH)
            bonus = [self.entropies(parts[some], loss.temperature)] if loss.entropy and role == "policy" else []
            getattr(Objective(loss), role)(parts[some], torch.cat(outputs[some]), *bonus).backward()
        return self._by_example(examples, role, loss.temperature)

    @torch.no_grad()
    def _by_example(self, examples, *how):
        return [np.concatenate([self.outputs(segment, *how).numpy() for segment in each.segments]) for each in examples]

    async def optim_step(self, lr, role="policy"):
        self.calls.append(("optim_step", role))
        table = self.tables[role]
        norm = table.grad.norm().item()
        if math.isfinite(norm):
            table.data -= lr * table.grad
        table.grad.zero_()
        return norm

    async def usage(self):
        return Usage()


class TableEngine:
    """Samples and scores from a table, and records each request."""

    def __init__(self, table, version=0):
        self.table, self.version, self.requests = table, version, []

    async def generate(self, request):
        self.requests.append(request)
        await asyncio.sleep(0)
        return [self._sample(request, random.Random(seed)) for seed in request.seeds]

    async def score(self, request):
        self.requests.append(request)
        logprobs = self.table.log_softmax(-1)
        pairs = (itertools.pairwise([request.prompt[-1], *tokens]) for tokens in request.continuations)
        return [np.array([logprobs[pair].item() for pair in each]) for each in pairs]

    def _sample(self, request, draws):
        tokens, chosen, last = [], [], request.prompt[-1]
        for _ in range(request.params.max_tokens):
            logprobs = self.table[last].log_softmax(-1)
            [last] = draws.choices(range(256), logprobs[:256].exp().tolist())
            tokens.append(last)
            chosen.append(logprobs[last].item())
        return Sample.of(tokens, chosen, [self.version] * len(tokens))


def episode_of(whole, reward, replica="engine-0", cuts=()):
    """Cuts a sample of a one-token prompt into segments, each of which has those before it as its prompt."""
    [span] = whole.spans
    segments = [
        Trajectory(whole.tokens[:stop], [TokenSpan(start, stop, span.version)], whole.logprobs[start - 1 : stop - 1])
        for start, stop in itertools.pairwise([1, *cuts, len(whole.tokens)])
    ]
    scores = {"reward": reward, "rewards": {"r": reward}}
    return Episode(None, segments, "", [], True, longest_turn=whole.sampled_count, replica=replica, **scores)


def fleet_of(*engines):
    return Fleet([Replica(f"engine-{n}", "", each, EngineInfo(1, "float32"), 10) for n, each in enumerate(engines)])


async def begun(config, trainer, fleet, batch, number=1):
    """Returns a step that has its batch. It has the verbs of a run that concern the trainer."""
    logprob_check = LogprobCheck(config, trainer, fleet, [7], Baseline())
    await logprob_check.probe()
    step = TrainStep(config, trainer, number, logprob_check)
    step.add(batch)
    return step


async def learned(config, trainer, fleet, batch, number=1):
    await learn(step := await begun(config, trainer, fleet, batch, number), batch)
    return step
