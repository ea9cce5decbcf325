"""What each rank of test_context_parallel.py runs: ranks that share their micro-batches, against one that has all."""

import importlib

import numpy as np
import torch
import torch.distributed as dist

from pitstop.messages import TrainerSpec
from pitstop.refit.model.inventory import local_tensor
from pitstop.trainers.context_parallel import context_group
from pitstop.trainers.micro_batch import MicroBatches
from pitstop.trajectory import Sample, Trajectory
from tests.support.cluster import config_for
from tests.support.examples import TEMPERATURE, episodes
from tests.support.masks import outputs_of, with_random_mask
from tests.support.models import load
from tests.support.ranks import serve_cases
from tests.support.vision import trajectories_in


def micro_batches(masks):
    """Rows of odd and even lengths, one with a lone target, an empty one, and one that is longer than a tile."""
    draws = np.random.default_rng(0)
    pairs = [(prompt, tokens) for prompt, tokens, _ in episodes()]
    pairs += [([3, 4], [5]), (draws.integers(256, size=70), draws.integers(256, size=81))]
    found = [
        Trajectory.of(prompt, Sample.of(tokens, [0.0] * len(tokens), [0] * len(tokens))) for prompt, tokens in pairs
    ]
    found = [with_random_mask(each, draws) if masks else each for each in found]
    return [found[:5], found[7:8], [], [*found[5:7], found[8]]]


def loss(output):
    """Depends on all of a row's outputs at once, as a loss over sequences does."""
    flat = output.flatten()
    return (flat @ torch.linspace(-1, 2, len(flat), device=flat.device) / 100 + 1).square()


def take_gradient(learner):
    """Returns this rank's part of each parameter's gradient, and drops it."""
    if hasattr(learner, "_masters"):
        found = {name: local_tensor(each.grad) for name, each in learner._masters.items() if each.requires_grad}
        learner._optimizer.zero_grad()
        return found
    from megatron.core.distributed import finalize_model_grads

    finalize_model_grads([learner._model], force_all_reduce=True)
    found = {name: each.main_grad.clone() for name, each in learner._model.named_parameters() if each.requires_grad}
    learner.drop_gradient()
    return found


def check(out, device, model, backend, dtype="float32", role="policy", masks=False, recompute=0.0, cp=2, **trainer):
    images = trainer.pop("images", False)
    settings = {"backend": backend, "cp": cp, "ranks": dist.get_world_size()} | trainer
    config = config_for(model, dtype=dtype, trainer=settings, data={"train": "unused", "images": images})
    spec = TrainerSpec(config=config, model=model, rank=dist.get_rank(), gpu=device.index, rendezvous="", host="")
    kind = getattr(importlib.import_module(f"pitstop.trainers.{backend}.learner"), f"{backend.title()}Learner")
    learner = kind(spec, device)
    learner = learner if role == "policy" else kind(spec, device, role)
    data_rank, rows = learner.place.data_rank, [trajectories_in(model), []] if images else micro_batches(masks)
    context = context_group(data_rank, cp, 120)

    def batches(has_them, context):
        mine = rows if has_them else [[]] * len(rows)
        entropy = "trained" if role == "policy" else "off"
        return MicroBatches(mine, device, learner.packing, TEMPERATURE, [recompute] * len(rows), entropy, context)

    alone, together = batches(data_rank == 0, None), batches(data_rank < cp, context)
    assert together[0].inputs.numel() == -(-batches(True, None)[0].inputs.numel() // cp) or data_rank >= cp
    half = dtype != "float32"
    outputs = learner.forward(together)
    if role == "policy" and outputs and data_rank < cp and not images:
        plain = load(model)
        expected = torch.cat([outputs_of(plain, each, TEMPERATURE) for row in rows for each in row])
        assert (torch.cat(outputs).cpu() - expected).abs().mean() < (0.1 if half else 1e-4)
    if role == "value" or trainer.get("lora_rank"):  # a new head or adapter is zero, and stops other gradients
        learner.forward_backward(together, [loss] * len(rows))
        learner.optim_step(1e-2)

    gradients = []
    for some in (alone, together):
        learner.forward_backward(some, [loss] * len(rows))
        gradients.append(take_gradient(learner))
    whole = torch.stack([each.norm() for each in gradients[0].values()]).norm()
    assert whole > 0
    for name, expected in gradients[0].items():
        error = (gradients[1][name] - expected).norm()
        assert error <= (0.1 if half else 1e-4) * (expected.norm() + whole / 100), (name, error, expected.norm(), whole)
    if backend == "megatron":
        importlib.import_module("megatron.core.parallel_state").destroy_model_parallel()


if __name__ == "__main__":
    serve_cases(check)
