"""What each of two ranks of test_images.py runs: the gradient must not depend on which rank has the images."""

import torch
import torch.distributed as dist

from pitstop.messages import TrainerSpec
from pitstop.models.vision import tower_parameters
from pitstop.trainers.context_parallel import context_group
from pitstop.trainers.fsdp.learner import FsdpLearner
from pitstop.trainers.micro_batch import MicroBatches
from tests.support.cluster import config_for
from tests.support.models import load
from tests.support.ranks import serve_cases
from tests.support.vision import plain_logprobs, trajectories_in


def loss(output):
    return (output + 1).square().sum() / 100


def check(out, device, model, dtype="float32", role="policy", recompute=0.0, cp=1, **trainer):
    torch.backends.cudnn.allow_tf32 = False
    config = config_for(
        model, dtype=dtype, data={"train": "unused", "images": True}, trainer={"ranks": 2, "cp": cp} | trainer
    )
    rank, tolerance = dist.get_rank(), 1e-3 if dtype == "float32" else 0.1
    spec = TrainerSpec(config=config, model=model, rank=rank, gpu=device.index, rendezvous="", host="")
    learner, context = FsdpLearner(spec, device, role), context_group(rank, cp, 120)
    *seeing, text = trajectories = trajectories_in(model)

    def batches(*by_rank, context=None):
        return MicroBatches(by_rank[rank], device, learner.packing, 1.0, [recompute] * 2, "off", context)

    def gradient(some):
        learner.forward_backward(some, [loss] * len(some))
        trained = {name: each for name, each in learner._masters.items() if each.requires_grad}
        found = {name.removeprefix("model."): each.grad.full_tensor().cpu() for name, each in trained.items()}
        learner._optimizer.zero_grad()
        return found

    spread = batches([seeing[:4], []], [[text], seeing[4:]])
    if context:
        spread = batches(*2 * [[seeing, [text]]], context=context)
    plain = load(model)
    if role == "value" or config.trainer.lora_rank:  # a new head or adapter is zero, and stops other gradients
        learner.forward_backward(spread, [loss] * 2)
        learner.optim_step(1e-2)
        expected = gradient(batches([trajectories], [[]]))
    else:
        for each in trajectories:
            loss(plain_logprobs(plain, model, each.tokens, each.images)[each.mask[1:]]).backward()
        expected = {name: each.grad for name, each in plain.named_parameters() if each.grad is not None}
    actual = gradient(spread)
    of_tower = [name for name in actual if name.replace("decoder.", "model.", 1) in tower_parameters(plain)]
    assert bool(of_tower) == config.trains_tower == any(actual[name].any() for name in of_tower)
    whole = torch.stack([each.norm() for each in actual.values()]).norm()
    for name, each in actual.items():
        wanted = expected.get(name, torch.zeros_like(each))
        assert (each - wanted).norm() <= tolerance * (wanted.norm() + whole / 100), name


if __name__ == "__main__":
    serve_cases(check)
