"""Small updates and loss scaling on real ranks, against plain transformers in float32."""

import math

import msgspec
import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector

from pitstop.messages import LossSpec, Scaling
from pitstop.trainers import loss_scale
from pitstop.trainers.loss_scale import FIRST, HIGHEST, LOWEST, LossScale
from tests.support.cluster import PYTHONS, Cluster, config_for
from tests.support.examples import TEMPERATURE
from tests.support.models import load, random_model
from tests.trainers.test_checkpoints import examples_of
from tests.trainers.test_fsdp import examples, reference_backward

LR, LOSS = 1e-6, LossSpec(temperature=TEMPERATURE)
LAYOUTS = {"fsdp": {"ranks": 2}, "megatron": {"pp": 2}}  # the two stages each have a copy of the tied embedding


@pytest.fixture(scope="module", params=LAYOUTS)
def started(request, tmp_path_factory):
    """Gives a trainer in float16, its model, which is stored in bfloat16, and a checkpoint of its first state."""
    folder = tmp_path_factory.mktemp(request.param)
    random_model().bfloat16().save_pretrained(model := str(folder / "source"))
    settings = {"backend": request.param, "python": PYTHONS.get(request.param), **LAYOUTS[request.param]}
    with Cluster(folder) as cluster:
        config = config_for(model, dtype="float16", algorithm={"name": "ppo"}, trainer=settings)
        ranks = cluster.run(cluster.trainer(config))
        cluster.run(checkpoint(ranks, folder / "first"))
        yield cluster.run, ranks, model, folder / "first"


@pytest.fixture
def trainer(started):
    run, ranks, model, first = started
    run(ranks.restore(first))
    return run, ranks, model


async def checkpoint(ranks, folder):
    await ranks.checkpoint(folder)
    await ranks.checkpointed()


async def update(ranks, factor, lr=0.0):
    """Takes an update on two passes, with the loss multiplied by `factor`."""
    scaled = [msgspec.structs.replace(example, weight=example.weight * factor) for example in examples()]
    for some in (scaled[:1], scaled[1:]):  # the first leaves a second data-parallel rank with nothing
        await ranks.forward_backward(some, LOSS)
    return await ranks.optim_step(lr)


def weights_in(folder):
    return parameters_to_vector(load(folder).parameters()).detach()


def gradient_of(folder):
    reference_backward(reference := load(folder))
    return parameters_to_vector(parameter.grad for parameter in reference.parameters())


@pytest.mark.slow
def test_the_saved_model_starts_as_its_source_and_follows_an_update_that_is_too_small_to_round(
    started, trainer, tmp_path
):
    run, ranks, model = trainer
    source, expected = weights_in(model).half().float(), -LR * gradient_of(model).sign()
    assert torch.equal(weights_in(started[-1] / "model"), source)
    run(update(ranks, 1, LR))
    run(ranks.save(tmp_path))

    def share_in(weights):
        return ((weights - source) @ expected / (expected @ expected)).item()

    assert share_in((source + expected).half().float()) < 0.1
    assert share_in(weights_in(tmp_path)) == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_a_gradient_that_would_underflow_is_kept(trainer):
    run, ranks, model = trainer
    assert run(update(ranks, 1e-6)) == pytest.approx(1e-6 * gradient_of(model).norm().item(), rel=0.01)
    assert ranks.scaling("policy") == Scaling(FIRST, repeats=0)


@pytest.mark.slow
def test_an_update_that_overflows_is_computed_again_and_its_scale_is_checkpointed(started, trainer, tmp_path):
    run, ranks, model = trainer
    run(ranks.forward_backward(examples_of(0), LossSpec(), "value"))  # whose gradient must wait, unharmed
    assert run(update(ranks, 100, LR)) == pytest.approx(100 * gradient_of(model).norm().item(), rel=0.01)
    lowered = ranks.scaling("policy")
    assert lowered.repeats > 1 and lowered.loss_scale == FIRST / 4**lowered.repeats
    waited = run(ranks.optim_step(0, "value"))
    run(checkpoint(ranks, tmp_path / "lowered"))

    run(ranks.restore(started[-1]))
    run(ranks.forward_backward(examples_of(0), LossSpec(), "value"))
    assert run(ranks.optim_step(0, "value")) == waited > 0

    run(ranks.restore(tmp_path / "lowered"))
    run(update(ranks, 1))
    assert ranks.scaling("policy") == Scaling(lowered.loss_scale, repeats=0)


@pytest.mark.slow
@pytest.mark.parametrize(("advantage", "scaling"), [(math.nan, Scaling(FIRST, 0)), (1e20, Scaling(LOWEST, 12))])
def test_an_update_that_no_scale_can_mend_is_skipped_and_changes_nothing(trainer, advantage, scaling):
    (run, ranks, _), (first, *others) = trainer, examples()
    before = np.concatenate(run(ranks.forward(others)))
    run(ranks.forward_backward([msgspec.structs.replace(first, advantages=advantage), *others], LOSS))
    assert not math.isfinite(run(ranks.optim_step(1e-2))) and ranks.scaling("policy") == scaling
    assert 0 < run(update(ranks, 1e-3)) < math.inf and ranks.scaling("policy") == Scaling(FIRST, 0)
    assert np.array_equal(np.concatenate(run(ranks.forward(others))), before)


def test_the_scale_doubles_after_many_updates_that_had_a_gradient_up_to_a_limit(monkeypatch):
    monkeypatch.setattr(loss_scale, "GROWTH_UPDATES", 2)
    assert LossScale().after(1.0).after(0.0) == LossScale(FIRST, 1)
    assert LossScale().after(1.0).after(1.0) == LossScale(2 * FIRST)
    assert LossScale().after(1.0).lowered().after(1.0) == LossScale(FIRST / 4, 1)
    assert LossScale(HIGHEST, 1).after(1.0) == LossScale(HIGHEST)
