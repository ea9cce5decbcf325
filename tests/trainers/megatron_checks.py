"""What each rank of test_megatron.py runs: the Megatron learner against plain transformers."""

import random

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from safetensors.torch import load_file

from pitstop.algorithms.losses import policy_loss
from pitstop.algorithms.packing import pack
from pitstop.megatron.architecture import Architecture
from pitstop.megatron.checkpoint import read_boxes, write_boxes
from pitstop.megatron.weights import MegatronWeights
from pitstop.protocols import Example, Sample, TrainerSpec, Trajectory
from pitstop.refit import Publisher, Receiver
from pitstop.refit.weights import Inspector
from pitstop.trainers.megatron.head import Head
from pitstop.trainers.megatron.learner import MegatronLearner
from pitstop.trainers.micro_batch import MicroBatch
from pitstop.trainers.ranks import data_ranks
from tests.support.cluster import config_for
from tests.support.models import VOCABULARY, load, logprobs_of
from tests.support.ranks import serve_cases
from tests.support.tensors import assert_same_bits, copy_of, scramble

LR, MAX_NORM, DECAY, TEMPERATURE = 1e-2, 0.05, 0.1, 0.7


def examples_of(reference):
    """With the reference's logprobs as those of the sampling. Leaves the reference's gradient in it."""
    draws, examples, total = random.Random(0), [], 0
    for _ in range(7):
        prompt, tokens = ([draws.randrange(VOCABULARY) for _ in range(draws.randint(1, 12))] for _ in range(2))
        tokens[-1] = VOCABULARY - 1  # next to the padding
        logprobs, advantage = logprobs_of(reference, prompt, tokens, TEMPERATURE), draws.gauss(0, 1)
        total += advantage * logprobs.sum()
        examples.append(Example(Trajectory.of(prompt, Sample(tokens, logprobs.tolist(), [0] * len(tokens))), advantage))
    reference.zero_grad()
    (-total / sum(sum(example.trajectory.sampled) for example in examples)).backward()
    return examples


def accumulate(learner, examples, budget, device):
    """In two calls, which must add up. Returns this rank's largest logprob gap."""
    tokens, gaps = sum(sum(example.trajectory.sampled) for example in examples), []

    def loss(batch, logprobs):
        gaps.extend((logprobs - batch.sampling_logprobs).abs().tolist())
        return policy_loss(logprobs, batch.advantages, tokens)

    data = parallel_state.get_data_parallel_group()
    for some in (examples[:1], examples[1:]):  # the first leaves all other data-parallel ranks with nothing
        share = pack([len(example.trajectory.tokens) for example in some], data.size(), budget)[data.rank()]
        learner.accumulate([MicroBatch.of([some[index] for index in indices], device) for indices in share], loss)
    assert bool(gaps) == parallel_state.is_pipeline_last_stage()
    return max(gaps, default=0)


def take_gradients(learner, reference, folder):
    """The learner's whole gradient under the checkpoint's names. Leaves it with none."""
    model = learner._model
    finalize_model_grads([model], force_all_reduce=True)
    boxes = MegatronWeights(model.module, Architecture.of(reference.config), once=True, view=lambda p: p.main_grad)
    write_boxes(folder, boxes.inventory(), learner._hosts)
    model.zero_grad_buffer()
    dist.barrier()
    return load_file(folder / "model.safetensors")


def gradient_views(reference):
    """Views of the reference's gradient under the checkpoint's names, which differ from its own for experts."""
    twin = type(reference)(reference.config)
    for ours, theirs in zip(twin.parameters(), reference.parameters(), strict=True):
        ours.data = theirs.grad
    return {shard.name: shard.data for shard in Inspector(twin).inventory().shards}


def held_bytes(learner):
    parameters = list(learner._model.parameters())
    tensors = [*parameters, *(parameter.main_grad for parameter in parameters)]
    for part in learner._optimizer.chained_optimizers:
        tensors += part.get_parameters()
        tensors += [state[moment] for state in part.optimizer.state.values() for moment in ("exp_avg", "exp_avg_sq")]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def offload(learner, device):
    before = torch.cuda.memory_allocated() if device.type == "cuda" else None
    assert held_bytes(learner) > 0
    learner.offload()
    assert held_bytes(learner) == 0
    assert before is None or torch.cuda.memory_allocated() < before


def check(out, device, model, dtype="float32", **trainer):
    settings = {"max_grad_norm": MAX_NORM, "weight_decay": DECAY, "ranks": dist.get_world_size()} | trainer
    config = config_for(model, dtype=dtype, rollout={"temperature": TEMPERATURE}, trainer=settings)
    parallel_state.destroy_model_parallel()
    learner = MegatronLearner(TrainerSpec(config=config, model=model, rank=0, gpu=None, rendezvous="", host=""), device)
    assert data_ranks(config.trainer)[dist.get_rank()] == parallel_state.get_data_parallel_rank()
    reference, exact = load(model).to(getattr(torch, dtype)).float(), dtype == "float32"
    optimizer = torch.optim.AdamW(reference.parameters(), lr=LR, weight_decay=DECAY)
    stored = load_file(f"{model}/model.safetensors")
    served = scramble({name: tensor.to(device, getattr(torch, dtype)) for name, tensor in copy_of(stored).items()})

    listed = torch.tensor(sum(shard.box.numel for shard in learner.weights.inventory().shards))
    dist.all_reduce(listed, group=learner._hosts)
    assert listed == sum(tensor.numel() for tensor in stored.values()), "every element is published by one rank"

    with Publisher(learner.weights, "shm") as publisher, Receiver(served, publisher.address) as receiver:
        for step, budget in enumerate([1, 40, 10_000]):
            if step == 2:
                learner._head = Head(VOCABULARY, TEMPERATURE, chunk_logits=2000)
            examples = examples_of(reference)
            gap = accumulate(learner, examples, budget, device)
            actual, expected = take_gradients(learner, reference, out / f"gradient-{step}"), gradient_views(reference)
            if exact:
                assert gap < 1e-4, (step, gap)
                torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-4)
            else:
                errors = torch.stack([(actual[name] - expected[name]).norm() for name in expected])
                error = errors.norm() / torch.stack([gradient.norm() for gradient in expected.values()]).norm()
                assert 1e-4 < error < 0.3, error

            # Adam magnifies rounding in gradients near zero, so the reference steps with the learner's.
            for name, view in expected.items():
                view.copy_(actual[name])
            norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM).item()
            optimizer.step()
            accumulate(learner, examples, budget, device)
            if step == 1:  # with a gradient waiting
                offload(learner, device)
                learner.onload()
            assert abs(learner.update(LR) - norm) < (1e-4 if exact else 1e-2) * norm and norm > MAX_NORM

            offload(learner, device)
            receiver.stage(publisher.publish())
            receiver.commit()
            learner.onload()
            learner.save(str(saved := out / str(step)))
            dist.barrier()
            assert_same_bits({name: t.cpu() for name, t in served.items()}, load_file(saved / "model.safetensors"))
            if exact:
                torch.testing.assert_close(load(saved).state_dict(), reference.state_dict(), atol=2e-5, rtol=0)
            else:
                errors = [
                    (a - b).abs().mean() for a, b in zip(load(saved).parameters(), reference.parameters(), strict=True)
                ]
                assert max(errors) < LR / 3, errors

    # A model too large for one file is read back, by transformers and by the ranks.
    write_boxes(out / "files", learner.weights.inventory(), learner._hosts, file_bytes=50_000)
    if dist.get_rank() == 0:
        reference.config.save_pretrained(out / "files")
    dist.barrier()
    assert len(list((out / "files").glob("*.safetensors"))) > 2
    assert_same_bits(load(out / "files").state_dict(), load(saved).state_dict())
    inventory = learner.weights.inventory()
    before = [shard.data.clone() for shard in inventory.shards]
    for shard in inventory.shards:
        shard.data.fill_(torch.nan)
    read_boxes(out / "files", inventory)
    assert all(torch.equal(shard.data, was) for shard, was in zip(inventory.shards, before, strict=True))


if __name__ == "__main__":
    serve_cases(check)
