"""What an engine derives after loading follows each commit, and stays where it is."""

import asyncio
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pitstop.refit import Publisher, RefitError, TornError
from pitstop.refit.model.derived import DerivedWeights, Step
from pitstop.refit.publisher.server import stage_replica
from pitstop.refit.receiver.worker import RefitWorker
from tests.support.tensors import assert_same_bits, copy_of, scramble


class Engine(nn.Module):
    """Has a place of each kind for what `step` derives from its one weight."""

    def __init__(self, step, weight):
        super().__init__()
        self.weight, self.step = nn.Parameter(weight.clone(), requires_grad=False), step
        self.attribute, self.pair = torch.zeros(4, 4), (torch.zeros(4), torch.zeros(4))
        self.kernel = SimpleNamespace(copy=torch.zeros(4, 4, dtype=torch.float64))
        self.register_buffer("buffer", torch.zeros(4, 4))
        step(self)

    def load_weights(self, tensors):
        for _, tensor in tensors:
            self.weight.data.copy_(tensor)

    def held(self):
        others = {"attribute": self.attribute, "copy": self.kernel.copy, "first": self.pair[0], "last": self.pair[1]}
        return dict(self.named_parameters()) | dict(self.named_buffers()) | others

    def derived(self, **options):
        return DerivedWeights(self, [Step("it", self, lambda: self.step(self), **options)])


def parameter(tensor):
    return nn.Parameter(tensor, requires_grad=False)


def copied_and_then_shuffled(engine):
    engine.attribute.copy_(engine.weight)
    engine.weight.copy_(engine.weight.roll(1, 0))


STEPS = {
    "copied in place": lambda e: e.attribute.copy_(e.weight.T * 2),
    "assigned": lambda e: setattr(e, "attribute", e.weight * 2),
    "a new parameter": lambda e: setattr(e, "absorbed", parameter(e.weight.flip(0))),
    "a view": lambda e: setattr(e, "absorbed", parameter(e.weight.T[:2])),
    "a constant": lambda e: setattr(e, "scale", parameter(torch.full((), 3.0))),
    "a buffer's data": lambda e: setattr(e.buffer, "data", e.weight + 1),
    "in a tuple": lambda e: setattr(e, "pair", (e.weight.sum(0), e.weight.sum(1))),
    "in a kernel": lambda e: setattr(e.kernel, "copy", e.weight.to(torch.float64)),
    "by out": lambda e: torch.add(e.weight, 1, out=e.attribute),
    "cleared and summed": lambda e: e.attribute.zero_().add_(e.weight),
    "scaled in place": lambda e: e.weight.mul_(2),
    "shuffled in place": copied_and_then_shuffled,
    "replaced by its transpose": lambda e: setattr(e, "weight", parameter(e.weight.T.contiguous())),
}


@contextmanager
def attached(engine, source):
    """Gives the worker, and a function that refits the engine to `source`."""
    worker = RefitWorker()

    def refit():
        asyncio.run(stage_replica(publisher.address, "replica", 1, version := publisher.publish(), 30))
        worker.commit(version)

    with Publisher(source) as publisher:
        worker.attach(engine, engine.load_weights, publisher.address, "replica", 30, engine.derived())
        yield worker, refit


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_refit_leaves_what_a_fresh_load_would_at_the_same_addresses(step, mode):
    source = {"weight": torch.randn(4, 4)}
    engine = Engine(step, source["weight"])
    recorded = {name: tensor.data for name, tensor in engine.held().items()}  # as a CUDA graph has them
    before = copy_of(recorded)
    with mode(), attached(engine, source) as (worker, refit):
        assert_same_bits(engine.held(), before)
        for released in (False, True, False):
            if released:
                worker.discard()
                scramble(dict(engine.named_parameters()))
            scramble(source)
            refit()
            assert not worker.torn
            assert_same_bits(recorded, Engine(step, source["weight"]).held())
            assert [each.data_ptr() for each in engine.held().values()] == [t.data_ptr() for t in recorded.values()]


@pytest.mark.parametrize(
    ("step", "opaque", "repeated"),
    [
        (lambda e: None, False, False),
        (lambda e: e.weight.copy_(e.weight.contiguous().to(torch.float32)), False, False),
        (lambda e: e.buffer.fill_(1), False, False),
        (STEPS["a view"], False, False),
        (lambda e: None, True, True),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_that_derives_nothing_is_not_repeated_unless_it_is_opaque(step, opaque, repeated, mode):
    calls = []
    engine = Engine(lambda e: (calls.append(1), step(e)), torch.randn(4, 4))
    with mode():
        derived = engine.derived(opaque=opaque)
    calls.clear()
    derived.refresh()
    assert bool(calls) == repeated and derived.idle == ["it"] * opaque


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda e: e.attribute.add_(e.weight), "it changes attribute in place, and the publisher has no such"),
        (lambda e: setattr(e, "buffer", e.buffer * 2), "it changes buffer in place"),
        (lambda e: setattr(e.weight, "data", e.weight.repeat(2, 1)), "gives weight another shape"),
        (lambda e: (e.attribute.copy_(e.weight), delattr(e, "kernel"), e.kernel), "cannot repeat .* it: .*kernel"),
    ],
)
def test_a_step_that_cannot_be_repeated_is_refused_before_anything_changes(step, message):
    source = {"weight": torch.randn(4, 4)}
    engine = Engine(lambda e: e.buffer.fill_(1), source["weight"])
    engine.step, before = step, copy_of(engine.held())
    with pytest.raises(RefitError, match=message), attached(engine, source):
        pass
    assert_same_bits(engine.held(), before)


def test_a_step_that_fails_tears_the_commit_and_the_next_mends_it():
    source, failures = {"weight": torch.randn(4, 4)}, []

    def step(engine):
        engine.weight.mul_(2)
        engine.attribute = engine.weight + 1
        if failures:
            raise failures.pop()

    engine = Engine(step, source["weight"])
    recorded = engine.held()
    with attached(engine, source) as (worker, refit):
        failures.append(MemoryError("no room"))
        with pytest.raises(TornError, match="step after loading it failed: no room"):
            refit()
        assert worker.torn
        refit()
        assert not worker.torn
    assert_same_bits(recorded, Engine(step, source["weight"]).held())
