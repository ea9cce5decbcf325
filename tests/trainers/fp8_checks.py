"""What each rank of test_fp8.py runs: it publishes its part in FP8, and receives the whole."""

import gc
import itertools
import random

import torch
import torch.distributed as dist
from safetensors.torch import load_file

from pitstop.messages import TrainerSpec
from pitstop.refit import Publisher, Receiver
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.refit.model.inventory import Inventory
from tests.support.cluster import config_for
from tests.support.fp8 import blank_like, quantised_checkpoint
from tests.support.ranks import serve_cases
from tests.support.tensors import assert_same_bits


class Scattered:
    """Holds this rank's cells of a random grid of each tensor. A cell is on one rank or on two."""

    def __init__(self, whole, choices):
        self._found = Inventory(shapes={name: tuple(tensor.shape) for name, tensor in whole.items()})
        for name, tensor in whole.items():
            unit = choices.choice([1, 64, 128])
            edges = [sorted({0, n, *choices.choices(range(0, n, unit), k=2)}) for n in tensor.shape]
            for cell in itertools.product(*map(itertools.pairwise, edges)):
                if dist.get_rank() in choices.choices(range(dist.get_world_size()), k=choices.choice([1, 1, 2])):
                    box = Box(*zip(*cell, strict=True))
                    self._found.shards.append(Shard(name, box, tensor[box.within(Box.whole(tensor.shape))].clone()))

    def inventory(self):
        return self._found

    def tensors(self):
        return {str(index): shard.data for index, shard in enumerate(self._found.shards)}


def assert_received(publisher, whole, device):
    expected = quantised_checkpoint(whole)
    with Receiver(served := blank_like(expected, device), publisher.address) as receiver:
        receiver.stage(publisher.publish())
        receiver.commit()
    dist.barrier()
    assert_same_bits(served, expected)


def check_random_layouts(device, seeds):
    for seed in range(seeds):
        choices = random.Random(seed)
        torch.manual_seed(seed)
        shapes = [(choices.randint(1, 400), choices.choice([96, 256, 301])) for _ in range(choices.randint(1, 3))]
        whole = {f"layers.{n}.q_proj.weight": torch.randn(s, device=device).pow(5) for n, s in enumerate(shapes)}
        mode = choices.choice(["staged", "streamed"])
        with Publisher(Scattered(whole, choices), mode=mode, dtype=torch.bfloat16, quantization="fp8") as publisher:
            assert_received(publisher, whole, device)


def learner_of(backend):
    if backend == "fsdp":
        from pitstop.trainers.fsdp.learner import FsdpLearner

        return FsdpLearner
    from megatron.core import parallel_state

    from pitstop.trainers.megatron.learner import MegatronLearner

    parallel_state.destroy_model_parallel()
    gc.collect()  # the last case's process groups
    return MegatronLearner


def check(out, device, seeds=0, model=None, **trainer):
    if not model:
        check_random_layouts(device, seeds)
        return
    config = config_for(model, dtype="bfloat16", trainer={"ranks": dist.get_world_size()} | trainer)
    spec = TrainerSpec(config=config, model=model, rank=dist.get_rank(), gpu=None, rendezvous="", host="")
    learner = learner_of(trainer["backend"])(spec, device)
    with Publisher(learner.weights, "shm", dtype=torch.bfloat16, quantization="fp8") as publisher:
        learner.save(str(out / "saved"))
        dist.barrier()
        assert_received(publisher, saved := load_file(out / "saved/model.safetensors"), device)
        learner.offload()
        assert_received(publisher, saved, device)


if __name__ == "__main__":
    serve_cases(check)
