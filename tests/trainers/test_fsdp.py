"""The FSDP2 learner on real gloo ranks, against plain transformers."""

import itertools
import sys

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from pitstop.messages import TrainerSpec
from pitstop.refit import Publisher, Receiver
from pitstop.refit.model.inventory import local_tensor
from pitstop.trainers.checkpoint import Checkpointer
from pitstop.trainers.fsdp.learner import FsdpLearner
from tests.support.cluster import config_for
from tests.support.examples import accumulate_share, episodes, examples_from, value_backward
from tests.support.models import load, logprobs_of
from tests.support.ranks import run_cases, serve_cases
from tests.support.tensors import assert_same_bits, copy_of, scramble

pytestmark = pytest.mark.slow
CPU = torch.device("cpu")
LR, MAX_NORM = 1e-2, 0.05


def reference_backward(model):
    total = sum(advantage * logprobs_of(model, prompt, tokens, 0.7).sum() for prompt, tokens, advantage in episodes())
    (-total / sum(len(tokens) for _, tokens, _ in episodes())).backward()


def learner_for(folder, dtype="float32", role="policy", **trainer):
    config = config_for(folder, dtype=dtype, trainer={"max_grad_norm": MAX_NORM} | trainer)
    return FsdpLearner(TrainerSpec(config=config, model=folder, rank=0, gpu=None, rendezvous="", host=""), CPU, role)


def examples():
    return examples_from([(prompt, tokens, [0.0] * len(tokens), a) for prompt, tokens, a in episodes()])


def backward(learner, budget, role="policy", recompute=0.0):
    learner._network.zero_grad()
    accumulate_share(learner, examples(), dist.get_rank(), dist.get_world_size(), budget, CPU, role, recompute)
    return [parameter.grad.full_tensor() for parameter in learner._network.parameters()]


def gradients_match_for_any_cut(folder, role, parameters):
    """A budget of 1 leaves each sequence alone, and one of 25 cuts through a group."""
    expected = [parameter.grad for parameter in parameters]
    for packing, cuts in [("packed", [(40, 1.0)]), ("shared", [(1, 0.0), (25, 0.5), (10_000, 0.0)])]:
        learner = learner_for(folder, role=role, share_prefix=packing == "shared")
        assert learner.packing == packing
        if role == "value":  # from a head of zeros, no gradient would reach the decoder
            own = parameters[0].data.chunk(dist.get_world_size())[dist.get_rank()]
            local_tensor(learner._network.head).data.copy_(own)
        for budget, recompute in cuts:
            torch.testing.assert_close(backward(learner, budget, role, recompute), expected, atol=1e-5, rtol=1e-4)


def a_pass_that_fails_halfway_leaves_nothing_behind(folder, parameters):
    """The error comes in the second micro-batch, in each layer and in each direction."""
    learner, expected = learner_for(folder), [parameter.grad for parameter in parameters]
    learner.drop_gradient()  # as when another model's first pass fails
    layers = [module for module in learner._network.modules() if type(module).__name__.endswith("MLP")]
    for layer, backwards in itertools.product(layers, (False, True)):
        calls = itertools.count()

        def fail(*_, calls=calls):
            if next(calls):
                raise torch.OutOfMemoryError

        def fail_later(_module, _arguments, output, fail=fail):
            output.register_hook(fail)

        with layer.register_forward_hook(fail_later if backwards else fail), pytest.raises(torch.OutOfMemoryError):
            backward(learner, 25)
        learner.drop_gradient()
        accumulate_share(learner, examples(), 0, 1, 25, CPU)
        gradients = [parameter.grad.full_tensor() for parameter in learner._network.parameters()]
        torch.testing.assert_close(gradients, expected, atol=1e-5, rtol=1e-4)
        learner.drop_gradient()


def each_rank_gets_its_own_random_state_back(folder, out):
    checkpointer = Checkpointer({"policy": learner_for(folder)}, CPU, timeout_s=120)
    torch.manual_seed(dist.get_rank())
    checkpointer.start(out)
    expected = torch.rand(8)
    checkpointer.restore(out)
    assert torch.equal(torch.rand(8), expected)


def steps_are_clipped_adamw_and_are_saved_and_published_while_offloaded(folder, out):
    learner, reference = learner_for(folder, weight_decay=0.1), load(folder)
    optimizer = torch.optim.AdamW(reference.parameters(), lr=LR, weight_decay=0.1)
    served = scramble(copy_of(load_file(f"{folder}/model.safetensors")))
    with Publisher(learner.weights) as publisher, Receiver(served, publisher.address) as receiver:
        for step in range(3):
            for parameter, gradient in zip(reference.parameters(), backward(learner, 40), strict=True):
                parameter.grad = gradient.clone()
            norm = torch.nn.utils.clip_grad_norm_(reference.parameters(), MAX_NORM)
            optimizer.step()
            assert learner.optim_step(LR) == pytest.approx(norm.item(), rel=1e-4) and norm > MAX_NORM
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
    error = (torch.cat([gradient.flatten() for gradient in gradients]) - expected).norm() / expected.norm()
    assert 1e-4 < error < 0.3 and {p.dtype for p in learner._model.parameters()} == {torch.float32}
    learner.save(f"{out}/half")
    dist.barrier()
    assert {tensor.dtype for tensor in load_file(f"{out}/half/model.safetensors").values()} == {torch.bfloat16}


def only_frozen_routers_stay_as_they_are(folder, out):
    learner = learner_for(folder, dtype="bfloat16", freeze_router=True, weight_decay=0.1)
    accumulate_share(learner, examples(), dist.get_rank(), dist.get_world_size(), 40, CPU)
    assert learner.optim_step(0.1) > 0
    learner.save(f"{out}/frozen")
    dist.barrier()
    before, after = (load_file(f"{each}/model.safetensors") for each in (folder, f"{out}/frozen"))
    same = {name for name in before if torch.equal(before[name].bfloat16(), after[name])}
    assert same and same == {name for name in before if name.endswith("mlp.gate.weight")}


def check(out, device, model):
    reference_backward(reference := load(model))
    gradients_match_for_any_cut(model, "policy", list(reference.parameters()))
    if reference.config.model_type == "llama":
        if dist.get_world_size() == 1:
            a_pass_that_fails_halfway_leaves_nothing_behind(model, list(reference.parameters()))
        head = value_backward(reference)
        gradients_match_for_any_cut(model, "value", [head, *reference.get_decoder().parameters()])
        each_rank_gets_its_own_random_state_back(model, out / "checkpoint")
    steps_are_clipped_adamw_and_are_saved_and_published_while_offloaded(model, str(out))
    half_precision_keeps_float32_masters(model, str(out))
    if reference.config.model_type == "qwen3_moe":
        only_frozen_routers_stay_as_they_are(model, str(out))


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.all), 3])
def test_any_number_of_ranks_and_micro_batches_trains_like_plain_transformers(ranks, model_folder, tmp_path):
    cases = {family: {"model": model_folder(family)} for family in ("llama", "qwen3_moe", "gpt2")}
    failures = run_cases(sys.executable, __name__, ranks, "cpu", cases, tmp_path)
    assert not any(failures.values()), next(filter(None, failures.values()))


if __name__ == "__main__":
    serve_cases(check)
