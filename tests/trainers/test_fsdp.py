"""The FSDP2 learner on real gloo ranks, against plain transformers."""

import random

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from pitstop.algorithms.losses import policy_loss
from pitstop.algorithms.packing import pack
from pitstop.protocols import Example, Sample, TrainerSpec, Trajectory
from pitstop.refit import Publisher, Receiver
from pitstop.refit.weights import local_tensor
from pitstop.trainers.fsdp.learner import FsdpLearner
from pitstop.trainers.micro_batch import MicroBatch
from tests.support.cluster import config_for
from tests.support.models import load, logprobs_of
from tests.support.tensors import assert_same_bits, copy_of, scramble

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
LR, MAX_NORM = 1e-2, 0.05


def episodes():
    draws = random.Random(0)

    def tokens():
        return [draws.randrange(256) for _ in range(draws.randint(1, 12))]

    return [(tokens(), tokens(), draws.gauss(0, 1)) for _ in range(7)]


def reference_backward(model):
    total = sum(advantage * logprobs_of(model, prompt, tokens, 0.7).sum() for prompt, tokens, advantage in episodes())
    (-total / sum(len(tokens) for _, tokens, _ in episodes())).backward()


def learner_for(folder, dtype="float32", **trainer):
    config = config_for(
        folder, dtype=dtype, rollout={"temperature": 0.7}, trainer={"max_grad_norm": MAX_NORM} | trainer
    )
    return FsdpLearner(TrainerSpec(config=config, model=folder, rank=0, gpu=None, rendezvous="", host=""), CPU)


def backward(learner, budget):
    examples = [Example(Trajectory.of(p, Sample(t, [0.0] * len(t), [0] * len(t))), a) for p, t, a in episodes()]
    share = pack([len(e.trajectory.tokens) for e in examples], dist.get_world_size(), budget)[dist.get_rank()]
    tokens = sum(len(tokens) for _, tokens, _ in episodes())
    batches = [MicroBatch.of([examples[index] for index in indices], CPU) for indices in share]
    learner.accumulate(batches, lambda batch, logprobs: policy_loss(logprobs, batch.advantages, tokens))
    return {name: parameter.grad.full_tensor() for name, parameter in learner._model.named_parameters()}


def gradients_match_for_any_cut(folder, _):
    reference_backward(reference := load(folder))
    expected = {name: parameter.grad for name, parameter in reference.named_parameters()}
    for budget, checkpointing in [(1, False), (40, True), (10_000, False)]:
        actual = backward(learner_for(folder, gradient_checkpointing=checkpointing), budget)
        torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)


def steps_are_clipped_adamw_and_are_saved_and_published_while_offloaded(folder, out):
    learner, reference = learner_for(folder, weight_decay=0.1), load(folder)
    optimizer = torch.optim.AdamW(reference.parameters(), lr=LR, weight_decay=0.1)
    served = scramble(copy_of(load_file(f"{folder}/model.safetensors")))
    with Publisher(learner.weights) as publisher, Receiver(served, publisher.address) as receiver:
        for step in range(3):
            for parameter, gradient in zip(reference.parameters(), backward(learner, 40).values(), strict=True):
                parameter.grad = gradient.clone()
            norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM)
            optimizer.step()
            assert learner.update(LR) == pytest.approx(norm.item(), rel=1e-4) and norm > MAX_NORM
            learner.save(saved := f"{out}/{step}")
            learner.offload()
            assert not any(local_tensor(p).untyped_storage().nbytes() for p in learner._model.parameters())
            receiver.stage(publisher.publish())
            learner.onload()
            assert receiver.commit().bytes < 1.01 * sum(tensor.nbytes for tensor in served.values())
            dist.barrier()
            assert_same_bits(served, load_file(f"{saved}/model.safetensors"))
            torch.testing.assert_close(load(saved).state_dict(), reference.state_dict(), atol=1e-5, rtol=0)
        own_bytes = sum(entry.box.numel * entry.itemsize for entry in publisher._source.held)
        assert own_bytes < (1 / dist.get_world_size() + 0.1) * sum(tensor.nbytes for tensor in served.values())


def half_precision_keeps_float32_masters(folder, out):
    learner = learner_for(folder, dtype="bfloat16")
    gradients = backward(learner, 40)
    reference_backward(reference := load(folder))
    expected = torch.cat([parameter.grad.flatten() for parameter in reference.parameters()])
    error = (torch.cat([gradient.flatten() for gradient in gradients.values()]) - expected).norm() / expected.norm()
    assert 1e-4 < error < 0.3 and {p.dtype for p in learner._model.parameters()} == {torch.float32}
    learner.save(f"{out}/half")
    dist.barrier()
    assert {tensor.dtype for tensor in load_file(f"{out}/half/model.safetensors").values()} == {torch.bfloat16}


def on_each_rank(rank, ranks, folders, out):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{out}/meeting", rank=rank, world_size=ranks)
    for family, folder in folders.items():
        for check in (
            gradients_match_for_any_cut,
            steps_are_clipped_adamw_and_are_saved_and_published_while_offloaded,
            half_precision_keeps_float32_masters,
        ):
            check(folder, f"{out}/{family}")
    dist.destroy_process_group()


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_any_number_of_ranks_and_micro_batches_trains_like_plain_transformers(ranks, model_folder, tmp_path):
    folders = {family: model_folder(family) for family in ("llama", "qwen3_moe", "gpt2")}
    torch.multiprocessing.spawn(on_each_rank, (ranks, folders, tmp_path), nprocs=ranks)
