"""Copies of a sharded model train, publish, save and resume as one sharded model does."""

import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from pitstop.config.schema import TrainerConfig
from pitstop.errors import InputError
from pitstop.refit import Publisher, Receiver
from pitstop.refit.model.inventory import local_tensor
from pitstop.trainers.checkpoint import Checkpointer
from pitstop.trainers.fsdp.adapter import Fsdp
from pitstop.trainers.megatron.adapter import MegatronTrainer
from tests.support.examples import accumulate_share
from tests.support.models import random_model
from tests.support.ranks import run_cases, serve_cases
from tests.support.tensors import assert_same_bits, copy_of, scramble
from tests.trainers.test_checkpoints import weights_in
from tests.trainers.test_fsdp import CPU, LR, examples, learner_for


def step(learner):
    """Returns the whole gradients and their norm."""
    accumulate_share(learner, examples(), dist.get_rank(), dist.get_world_size(), 40, CPU)
    gradients = [each.grad.full_tensor().clone() for each in learner._network.parameters() if each.requires_grad]
    return gradients, torch.tensor(learner.optim_step(LR))


def saved(learner, folder):
    learner.save(str(folder))
    dist.barrier()
    return weights_in(folder)


def check(out, device, folder, replicas, **trainer):
    plain, hybrid = (learner_for(folder, dp_replicate=each, **trainer) for each in (1, replicas))
    norm = hybrid._model.model.norm.weight
    assert len(local_tensor(norm)) == len(norm) * replicas // dist.get_world_size()
    torch.testing.assert_close(step(hybrid), step(plain), atol=1e-6, rtol=1e-4)

    served = scramble(copy_of(load_file(f"{folder}/model.safetensors")))
    with Publisher(hybrid.weights) as publisher, Receiver(served, publisher.address) as receiver:
        receiver.stage(publisher.publish())
        assert receiver.commit().bytes < 1.01 * sum(tensor.nbytes for tensor in served.values())
        dist.barrier()
    saved(hybrid, out / "served")
    assert_same_bits(served, load_file(out / "served/model.safetensors"))

    checkpointers = {learner: Checkpointer({"policy": learner}, CPU, timeout_s=120) for learner in (plain, hybrid)}
    for number, (writer, reader) in enumerate([(hybrid, plain), (plain, hybrid)]):
        step(writer)
        checkpointers[writer].start(checkpoint := out / f"checkpoint-{number}")
        assert checkpointers[writer].writing.result() is None
        checkpointers[reader].restore(checkpoint)
        assert_same_bits(saved(reader, out / f"restored-{number}"), weights_in(checkpoint / "model"))
        for _ in range(2):  # the second gradient follows from the optimizer's restored state
            torch.testing.assert_close(step(reader), step(writer), atol=1e-5, rtol=1e-3)


@pytest.mark.slow
def test_four_ranks_train_publish_and_resume_alike_in_any_number_of_copies(model_folder, tmp_path, pytestconfig):
    more = {
        "lora": {"folder": model_folder("llama"), "replicas": 2, "lora_rank": 1},
        "unsharded": {"folder": model_folder("llama"), "replicas": 4},
    }
    cases = {"experts": {"folder": model_folder("qwen3_moe"), "replicas": 2}} | (
        more if pytestconfig.getoption("--all") else {}
    )
    failures = run_cases(sys.executable, __name__, 4, "cpu", cases, tmp_path)
    assert not any(failures.values()), next(filter(None, failures.values()))


@pytest.mark.parametrize(
    ("backend", "ranks", "message"),
    [(Fsdp, 3, "ranks = 3 is not a multiple"), (Fsdp, 1, "not a multiple"), (MegatronTrainer, 2, "for the fsdp")],
)
def test_copies_that_cannot_be_laid_out_are_refused(backend, ranks, message):
    config = random_model().config
    Fsdp.check(TrainerConfig(dp_replicate=2), config)
    with pytest.raises(InputError, match=message):
        backend.check(TrainerConfig(ranks=ranks, dp_replicate=2), config)


if __name__ == "__main__":
    serve_cases(check)
