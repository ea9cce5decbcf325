"""A trainer whose ranks are real workers that build every micro-batch and its loss, and skip the model."""

import os
from typing import ClassVar
from unittest import mock

import torch
import torch.distributed as dist

from pitstop.refit.model.inventory import StateDictView
from pitstop.trainers import worker
from pitstop.trainers.messages import Place
from tests.support.cluster import ROOT

HUNGRY, HUNGRY_TOKENS = 1234, 100  # a micro-batch with this token runs out of memory if it has more tokens than this


def logprobs_at(tokens):
    """Returns what stands for these tokens' logprobs, from an array or a tensor."""
    return (tokens % 97) / -32


def start_ranks(cluster, config):
    """Starts the ranks, which must be able to import this module, and returns their client."""
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    with mock.patch.dict(os.environ, PYTHONPATH=path):
        return cluster.run(cluster.trainer(config))


class NoModel:
    """Is the adapter: `trainer.backend = "tests.support.no_model:NoModel"`."""

    module = "tests.support.no_model"
    requires: ClassVar = {}

    @staticmethod
    def check(config, model_config):
        pass


class NoModelLearner:
    """Gives `logprobs_at` its targets, plus each extra's value at the place from which a target is predicted.

    Its gradient's norm is the sum of the gradients of its outputs. It counts its ranks in another order than Megatron:
    through the shares, then through a tensor-parallel group, and then through the stages from the last to the first.
    """

    def __init__(self, spec, device, role="policy"):
        settings = spec.config.trainer
        shares = settings.ranks // (settings.tp * settings.pp)
        self.place = Place(spec.rank % shares, has_outputs=spec.rank < shares * settings.tp)
        self.weights, self.packing = StateDictView(torch.nn.Linear(2, 2)), "shared"
        self._gradient, self._copies = torch.zeros((), dtype=torch.float64), settings.tp * settings.pp

    def forward(self, micro_batches):
        outputs = [self._outputs(batch) for batch in micro_batches]
        return outputs if self.place.has_outputs else []

    def forward_backward(self, micro_batches, losses):
        outputs = []
        for batch, loss in zip(micro_batches, losses, strict=True):
            outputs.append(self._outputs(batch))
            leaf = outputs[-1].detach().requires_grad_()
            self._gradient += torch.autograd.grad(loss(leaf), leaf)[0].sum()
        return outputs if self.place.has_outputs else []

    def optim_step(self, lr, loss_scale=1.0):
        total, self._gradient = self._gradient, torch.zeros_like(self._gradient)
        dist.all_reduce(total)
        return abs(total.item()) / self._copies / loss_scale

    def drop_gradient(self):
        self._gradient.zero_()

    def _outputs(self, batch):
        if (batch.inputs == HUNGRY).any() and batch.inputs.numel() > HUNGRY_TOKENS:
            raise torch.OutOfMemoryError("CUDA out of memory")
        outputs = logprobs_at(batch.targets) / batch.temperature
        if batch.extras:
            outputs += batch.extras["of_tokens"].flatten(0, 1)[batch.predictors].sum(-1) + batch.extras["of_sampled"]
        return outputs


if __name__ == "__main__":
    worker.main(NoModelLearner)
