"""A language model that is one table, as a trainer and as engines, so that the loop's logic runs in one process."""

import asyncio
import itertools
import math
import random

import msgspec
import torch
import torch.nn.functional as F

from pitstop.algorithms.objective import Objective
from pitstop.fleet.pool import Fleet
from pitstop.fleet.replica import Replica
from pitstop.protocols import EngineInfo, Example, Sample

TOKENS = 259
MICRO_BATCH = 3  # examples; so it cuts through some episodes of two segments


def random_table(seed=0):
    """Row t has the logits of what follows token t."""
    return torch.randn(TOKENS, TOKENS, generator=torch.Generator().manual_seed(seed))


class TableTrainer:
    """Trains the table with SGD, and records each call."""

    def __init__(self, config):
        self.tables = {"policy": random_table(), "reference": random_table(1), "value": torch.zeros(TOKENS)}
        self.calls, self._objective = [], Objective(config)
        for table in self.tables.values():
            table.requires_grad_().grad = torch.zeros_like(table)

    def outputs(self, trajectory, role):
        tokens, table = torch.tensor(trajectory.tokens), self.tables[role]
        rows = table[tokens[:-1]]
        found = rows if role == "value" else -F.cross_entropy(rows, tokens[1:], reduction="none")
        return found[torch.tensor(trajectory.sampled[1:])]

    async def forward(self, trajectories, role="policy"):
        self.calls.append(("forward", role, len(trajectories)))
        return [self.outputs(trajectory, role).tolist() for trajectory in trajectories]

    async def forward_backward(self, examples, role="policy"):
        self.calls.append(("forward_backward", role, len(examples)))
        examples = msgspec.json.decode(msgspec.json.encode(examples), type=list[Example])  # which refuses a NaN
        outputs = [self.outputs(example.trajectory, role) for example in examples]
        for start in range(0, len(examples), MICRO_BATCH):
            some = slice(start, start + MICRO_BATCH)
            getattr(self._objective, role)(examples[some], torch.cat(outputs[some])).backward()
        return [output.tolist() for output in outputs]

    async def optim_step(self, lr, role="policy"):
        self.calls.append(("optim_step", role))
        table = self.tables[role]
        norm = table.grad.norm().item()
        if math.isfinite(norm):
            table.data -= lr * table.grad
        table.grad.zero_()
        return norm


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
        pairs = (itertools.pairwise(request.prompt[-1:] + tokens) for tokens in request.continuations)
        return [[logprobs[pair].item() for pair in each] for each in pairs]

    def _sample(self, request, draws):
        sample, last = Sample(), request.prompt[-1]
        for _ in range(request.max_tokens):
            logprobs = self.table[last].log_softmax(-1)
            [last] = draws.choices(range(256), logprobs[:256].exp().tolist())
            sample.tokens.append(last)
            sample.logprobs.append(logprobs[last].item())
            sample.versions.append(self.version)
        return sample


def fleet_of(*engines):
    return Fleet([Replica(f"engine-{n}", "", each, EngineInfo(1, "float32"), 10) for n, each in enumerate(engines)])
