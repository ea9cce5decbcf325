"""What each rank of test_megatron.py runs: the Megatron learner against plain transformers."""

import gc
import math

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from safetensors.torch import load_file

from pitstop.messages import TrainerSpec
from pitstop.models.boxes import read_boxes, write_boxes
from pitstop.models.megatron.architecture import Architecture
from pitstop.models.megatron.weights import MegatronWeights
from pitstop.refit import Publisher, Receiver
from pitstop.refit.model.inventory import StateDictView
from pitstop.trainers import layers
from pitstop.trainers.megatron import head
from pitstop.trainers.megatron.head import LogprobHead
from pitstop.trainers.megatron.learner import MegatronLearner
from pitstop.trainers.micro_batch import MicroBatch
from tests.support.cluster import config_for
from tests.support.examples import TEMPERATURE, accumulate_share, episodes, examples_from, value_backward
from tests.support.masks import outputs_of, with_random_mask
from tests.support.models import VOCABULARY, load, logprobs_of
from tests.support.ranks import serve_cases
from tests.support.tensors import assert_same_bits, copy_of, scramble

LR, MAX_NORM, DECAY = 1e-2, 0.05, 0.1
ROUTER_BIAS = "e_score_correction_bias"  # it is a buffer, and stays as it is in float32


def examples_of(reference):
    """With the reference's logprobs as those of the sampling. Leaves the reference's gradient in it."""
    sampled, total = [], 0
    for prompt, tokens, advantage in episodes():
        logprobs = logprobs_of(reference, prompt, tokens, TEMPERATURE)
        total += advantage * logprobs.sum()
        sampled.append((prompt, tokens, logprobs.tolist(), advantage))
    examples = examples_from(sampled)
    reference.zero_grad()
    (-total / sum(example.sampled_count for example in examples)).backward()
    return examples


def forward_backward(learner, examples, budget, device, recompute=0.0):
    """In two calls, which must add up. Returns this rank's largest logprob gap."""
    data, gaps = parallel_state.get_data_parallel_group(), []
    for some in (examples[:1], examples[1:]):  # the first leaves all other data-parallel ranks with nothing
        share, outputs = accumulate_share(
            learner, some, learner.place.data_rank, data.size(), budget, device, recompute=recompute
        )
        for in_batch, output in zip(share, outputs, strict=False):
            sampled = [logprob for example in in_batch for logprob in example.logprobs]
            gaps += (output.cpu() - torch.tensor(sampled)).abs().tolist()
    assert bool(gaps) == parallel_state.is_pipeline_last_stage()
    return max(gaps, default=0)


def gradient_of(parameter):
    return parameter.main_grad if parameter.requires_grad else torch.zeros_like(parameter, dtype=torch.float32)


def take_gradients(learner, reference, folder, hosts):
    """The learner's whole gradient under the checkpoint's names. Leaves it with none."""
    model = learner._model
    finalize_model_grads([model], force_all_reduce=True)
    boxes = MegatronWeights(model.module, Architecture.of(reference.config), once=True, view=gradient_of)
    write_boxes(folder, boxes.inventory(), hosts)
    model.zero_grad_buffer()
    dist.barrier()
    return load_file(folder / "model.safetensors")


def gradient_views(reference):
    """Views of the reference's gradient under the checkpoint's names, which differ from its own for experts."""
    holder = type(reference)(reference.config)
    for ours, theirs in zip(holder.parameters(), reference.parameters(), strict=True):
        ours.data = theirs.grad
    for buffer in holder.buffers():
        buffer.zero_()
    return {shard.name: shard.data for shard in StateDictView(holder).inventory().shards}


def check_the_value_model(spec, device, out, hosts):
    learner, data = MegatronLearner(spec, device, "value"), parallel_state.get_data_parallel_group()
    examples, last = examples_of(reference := load(spec.model)), parallel_state.is_pipeline_last_stage()
    own = value_backward(reference)
    if last:
        learner._head.weight.data.copy_(own.data)  # from zeros, no gradient would reach the decoder
        del learner._model.module.value_head  # a checkpoint has no name for it
    for budget in (1, 25, 10_000):
        accumulate_share(learner, examples, data.rank(), data.size(), budget, device, "value")
        if last:
            dist.all_reduce(of_head := learner._head.weight.main_grad / data.size(), group=data)
            torch.testing.assert_close(of_head.cpu(), own.grad, atol=1e-5, rtol=1e-4)
        actual = take_gradients(learner, reference, out / f"value-{budget}", hosts)
        torch.testing.assert_close(actual, gradient_views(reference), atol=1e-5, rtol=1e-4)


def check_masks_and_entropies(learner, reference, device, out):
    """Every rank takes the same batch, which is in several chunks unless the head is fused."""
    draws, copies = np.random.default_rng(0), parallel_state.get_data_parallel_world_size()
    whole = [example.segments[0] for example in examples_of(reference)]

    def loss(outputs):
        return (outputs * torch.linspace(-1, 2, outputs.numel(), device=outputs.device).view(-1, 2)).mean()

    for number, some in enumerate([whole, [with_random_mask(each, draws) for each in whole]]):
        reference.zero_grad()
        loss(expected := torch.cat([outputs_of(reference, each, TEMPERATURE) for each in some])).backward()
        batch = MicroBatch.of(some, device, learner.packing, TEMPERATURE, entropy="trained")
        for outputs in learner.forward_backward([batch], [lambda outputs: loss(outputs) / copies]):
            torch.testing.assert_close(outputs.cpu(), expected, atol=1e-4, rtol=0)
        actual = take_gradients(learner, reference, out / f"masks-{number}", learner._hosts)
        torch.testing.assert_close(actual, gradient_views(reference), atol=1e-5, rtol=1e-4)


def held_bytes(learner):
    parameters = list(learner._model.parameters())
    tensors = [*parameters, *(parameter.main_grad for parameter in parameters if parameter.requires_grad)]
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


def check(out, device, model, dtype="float32", critic=False, padded=False, recompute=0.0, **trainer):
    if device.type == "cpu":  # the code that a GPU compiles runs as it is
        head.compiled = layers.compiled = lambda function: function
    if "lora_rank" in trainer:
        from tests.trainers.megatron_lora_checks import check_lora

        check_lora(out, device, model, dtype, recompute, **trainer)
        return
    settings = {"max_grad_norm": MAX_NORM, "weight_decay": DECAY, "ranks": dist.get_world_size()} | trainer
    config = config_for(model, dtype=dtype, trainer=settings)
    parallel_state.destroy_model_parallel()
    gc.collect()  # the last case's process groups
    spec = TrainerSpec(config=config, model=model, rank=0, gpu=None, rendezvous="", host="")
    learner = MegatronLearner(spec, device)
    if critic:
        check_the_value_model(spec, device, out, learner._hosts)
    assert learner.packing == ("shared" if config.trainer.share_prefix else "packed")
    if padded:  # as on a GPU without fused attention
        learner.packing = "padded"
    widths = set()  # of what passes between layers
    learner._model.module.decoder.layers[0].register_forward_hook(lambda _, __, output: widths.add(len(output[0])))
    learner.forward([batch := MicroBatch.of(examples_of(load(model))[0].segments, device, learner.packing)])
    assert widths == {math.ceil(batch.inputs.shape[1] / config.trainer.tp)}, "sequence parallelism"
    assert learner.place.has_outputs == parallel_state.is_pipeline_last_stage()
    reference, exact = load(model), dtype == "float32"
    for parameter in reference.parameters():
        parameter.data = parameter.data.to(getattr(torch, dtype)).float()
    routers = [each for name, each in reference.named_parameters() if name.endswith("mlp.gate.weight")]
    frozen = set(routers if config.trainer.freeze_router else ())
    for router in frozen:
        router.register_hook(torch.zeros_like)
    trained = [each for each in reference.parameters() if each not in frozen]
    optimizer = torch.optim.AdamW(trained, lr=LR, weight_decay=DECAY)
    stored = load_file(f"{model}/model.safetensors")
    kinds = {name: torch.float32 if name.endswith(ROUTER_BIAS) else getattr(torch, dtype) for name in stored}
    served = scramble({name: tensor.to(device, kinds[name]) for name, tensor in copy_of(stored).items()})

    listed = torch.tensor(sum(shard.box.numel for shard in learner.weights.inventory().shards))
    dist.all_reduce(listed, group=learner._hosts)
    assert listed == sum(tensor.numel() for tensor in stored.values()), "every element is published by one rank"

    with Publisher(learner.weights, "shm") as publisher, Receiver(served, publisher.address) as receiver:
        for step, budget in enumerate([16, 40, 10_000]):
            if step == 2:
                learner._head = LogprobHead(VOCABULARY, chunk_logits=2000)
            examples = examples_of(reference)
            gap = forward_backward(learner, examples, budget, device, recompute)
            actual, expected = (
                take_gradients(learner, reference, out / f"gradient-{step}", learner._hosts),
                gradient_views(reference),
            )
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
            forward_backward(learner, examples, budget, device)
            if step == 1:  # with a gradient waiting
                offload(learner, device)
                learner.onload()
            assert abs(learner.optim_step(LR) - norm) < (1e-4 if exact else 1e-2) * norm and norm > MAX_NORM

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

    if exact and (config.trainer.tp > 1 or config.trainer.pp > 1) and not routers:
        check_masks_and_entropies(learner, load(saved), device, out)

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
    serve_cases(check, "spawn" if torch.cuda.device_count() else "fork")  # importing Megatron starts CUDA
