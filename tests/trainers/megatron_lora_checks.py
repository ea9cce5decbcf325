"""What each rank runs for a case of test_megatron.py with LoRA: the learner against merged weights."""

import copy

import torch
import torch.distributed as dist
from megatron.core.distributed import finalize_model_grads
from safetensors.torch import load_file

from pitstop.models.lora import factor_names
from pitstop.refit import Publisher, Receiver
from pitstop.trainers.checkpoint import Checkpointer
from pitstop.trainers.lora_targets import spec_for
from pitstop.trainers.micro_batch import MicroBatch
from tests.support.cluster import config_for
from tests.support.examples import TEMPERATURE
from tests.support.models import load
from tests.support.tensors import assert_same_bits, copy_of, scramble
from tests.trainers.megatron_checks import LR, examples_of, forward_backward, offload
from tests.trainers.saving_checks import learner_for


def whole_factors(learner, view=torch.detach):
    """Returns the adapter, or what `view` gives of it, on every rank."""
    factors = learner._lora._factors
    usual, factors._view = factors._view, view
    found = [learner._lora.copied()(learner._hosts)]
    factors._view = usual
    dist.broadcast_object_list(found, 0, learner._hosts)
    return found[0]


def merged(base, spec, factors):
    """Returns the model with the adapter added, and the change of each weight, through which factors get gradients."""
    model, changes = copy.deepcopy(base), {}
    for name in [*spec.layers, *spec.experts]:
        down, up = (factors[key].requires_grad_() for key in factor_names(name))
        weight = model.get_parameter(name if name in spec.experts else f"{name}.weight")
        changes[weight] = spec.scale * up @ down
        weight.data += changes[weight].detach()
    return model, changes


def flat(tensors, names):
    return torch.cat([tensors[name].detach().flatten() for name in names])


def check_lora(out, device, model, dtype, recompute, refit, **trainer):
    def start(**layout):
        settings = {"ranks": dist.get_world_size(), "lora_alpha": 6.0} | trainer | layout
        config = config_for(model, dtype=dtype, trainer=settings | {"backend": "megatron"}, refit={"lora": refit})
        return learner_for(config, device)

    learner, base, exact, kind = start(), load(model), dtype == "float32", getattr(torch, dtype)
    spec, first = spec_for(base, learner._settings), whole_factors(learner)
    [unadapted, *_] = examples_of(base)
    like = first if refit == "adapter" else load_file(f"{model}/model.safetensors")
    served = scramble({name: t.to(device, t.dtype if "score" in name else kind) for name, t in copy_of(like).items()})

    with Publisher(learner.weights, "shm", dtype=kind) as publisher, Receiver(served, publisher.address) as receiver:
        for budget in (10_000, 16):  # `lora_A` has a gradient only once `lora_B` has moved
            reference, changes = merged(base, spec, factors := whole_factors(learner))
            examples = examples_of(reference)
            torch.autograd.backward(list(changes.values()), [weight.grad for weight in changes])
            expected = flat({name: factor.grad for name, factor in factors.items()}, factors)
            gap = forward_backward(learner, examples, budget, device, recompute)
            finalize_model_grads([learner._model], force_all_reduce=True)
            actual = flat(whole_factors(learner, lambda factor: factor.main_grad), factors)
            learner.drop_gradient()
            error = (actual - expected).norm() / expected.norm()
            assert (gap < 1e-4 and error < 1e-4) if exact else error < 0.3, (gap, error)

            forward_backward(learner, examples, budget, device)
            assert abs(learner.optim_step(LR) / actual.norm() - 1) < (1e-4 if exact else 0.05)
            offload(learner, device)
            receiver.stage(publisher.publish())
            receiver.commit()
            learner.onload()

    batch = MicroBatch.of(unadapted.segments, device, learner.packing, TEMPERATURE)
    for with_adapter, without in zip(learner.forward([batch]), learner.forward_base([batch]), strict=True):
        moved, gap = ((each.cpu() - torch.tensor(unadapted.logprobs)).abs().mean() for each in (with_adapter, without))
        assert gap < (1e-4 if exact else 0.2) and moved > 2 * gap, (gap, moved)

    learner.save(str(out / "saved"))
    factors = whole_factors(learner)
    published = {name: factor.to(kind) for name, factor in factors.items()}
    if refit == "merged":
        published = load_file(out / "saved/model.safetensors")
    assert_same_bits({name: tensor.cpu() for name, tensor in served.items()}, published)
    expected = merged(base, spec, copy_of(factors))[0].state_dict()
    torch.testing.assert_close(load(out / "saved").state_dict(), expected, atol=1e-6 if exact else 5e-3, rtol=0)

    if exact and dist.get_world_size() > 1:  # a run starts alike in another layout, and resumes there
        checkpointer = Checkpointer({"policy": learner}, device, 120)
        checkpointer.start(out / "checkpoint")
        assert checkpointer.writing.result() is None
        forward_backward(learner, examples, 16, device)
        learner.optim_step(LR)
        expected = whole_factors(learner)
        resumed = start(tp=1, pp=1, ep=1)
        assert_same_bits(whole_factors(resumed), first)
        Checkpointer({"policy": resumed}, device, 120).restore(out / "checkpoint")
        assert_same_bits(whole_factors(resumed), factors)
        forward_backward(resumed, examples, 16, device)
        resumed.optim_step(LR)
        assert (flat(whole_factors(resumed), first) - flat(expected, first)).abs().mean() < LR / 1000
