"""FSDP2 ranks that share an MoE's experts, against plain transformers on one rank."""

import sys
import warnings
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from pitstop.config.schema import TrainerConfig
from pitstop.engines.builtin.lora import adapt
from pitstop.errors import InputError
from pitstop.models.experts import stacked_experts
from pitstop.models.huggingface import load_model
from pitstop.models.quantization import write_quantised
from pitstop.models.storage import stored_tensors
from pitstop.refit import Publisher, Receiver
from pitstop.refit.model.inventory import local_tensor
from pitstop.trainers.checkpoint import Checkpointer
from pitstop.trainers.fsdp import expert_parallel
from pitstop.trainers.fsdp.adapter import Fsdp
from pitstop.trainers.micro_batch import MicroBatch
from tests.support.cluster import config_for
from tests.support.examples import accumulate_share, episodes, value_backward
from tests.support.models import config_of, load, logprobs_of, save_model
from tests.support.ranks import run_cases, serve_cases
from tests.support.tensors import assert_same_bits, copy_of, scramble
from tests.trainers.saving_checks import learner_for as learner_of
from tests.trainers.test_fsdp import LR, MAX_NORM, examples, reference_backward

FAMILIES = ["mixtral", "qwen3_5_moe", "qwen3_next", "deepseek_v3", "glm4_moe", "nemotron_h"]


def learner_for(folder, device, role="policy", dtype="float32", lora="merged", **trainer):
    trainer = {"ranks": dist.get_world_size(), "max_grad_norm": MAX_NORM} | trainer
    return learner_of(config_for(folder, dtype=dtype, trainer=trainer, refit={"lora": lora}), device, role)


def gradients_of(learner, device, budget=40, recompute=0.0, role="policy"):
    learner._network.zero_grad()
    accumulate_share(learner, examples(), dist.get_rank(), dist.get_world_size(), budget, device, role, recompute)
    return [master.grad.full_tensor().cpu() for master in learner._masters.values() if master.grad is not None]


def assert_alike(ours, parameters, tolerance=1e-3):
    theirs = [parameter.grad for parameter in parameters if parameter.grad is not None]
    for mine, expected in zip(ours, theirs, strict=True):
        assert (mine - expected).norm() <= tolerance * expected.norm() + 1e-6, mine.shape


def published(learner, expected, **options):
    served = scramble(copy_of(expected))
    with Publisher(learner.weights, "shm", **options) as publisher, Receiver(served, publisher.address) as receiver:
        receiver.stage(publisher.publish())
        assert receiver.commit().bytes < 1.01 * sum(tensor.nbytes for tensor in served.values())
        dist.barrier()
    return served


def saved(learner, folder):
    learner.save(str(folder))
    dist.barrier()
    return stored_tensors(folder)


def trains_saves_and_publishes(out, device, folder, **layout):
    """A budget of 1 leaves some ranks' last micro-batches empty."""
    learner, held = learner_for(folder, device, **layout), []
    reference_backward(reference := load(folder))

    def noting(experts, *arguments, run=expert_parallel.run_experts):
        held.append(len(local_tensor(experts.down_proj)) / experts.num_experts)
        return run(experts, *arguments)

    with mock.patch.object(expert_parallel, "run_experts", noting):
        for budget, recompute in [(1, 0.0), (40, 1.0)]:
            assert_alike(gradients := gradients_of(learner, device, budget, recompute), reference.parameters())
    assert set(held) == {1 / layout["ep"]}

    trained = [parameter for parameter in reference.parameters() if parameter.grad is not None]
    for parameter, gradient in zip(trained, gradients, strict=True):
        parameter.grad = gradient  # Adam magnifies the rounding of one near zero
    norm = torch.nn.utils.clip_grad_norm_(trained, MAX_NORM).item()
    torch.optim.AdamW(trained, lr=LR, weight_decay=0).step()
    assert learner.optim_step(LR) == pytest.approx(norm, rel=1e-4) and norm > MAX_NORM
    weights = saved(learner, out / "saved")
    torch.testing.assert_close(load(out / "saved").state_dict(), reference.state_dict(), atol=1e-5, rtol=0)
    learner.offload()
    offered = {name: weights[name] for name in learner.weights.inventory().shapes}
    assert_same_bits(published(learner, offered), offered)


def resumes_in_another_layout(out, device, folder, **layout):
    learners = [learner_for(folder, device, **layout | other) for other in ({}, {"ep": 1, "dp_replicate": 1})]
    checkpointers = {learner: Checkpointer({"policy": learner}, device, timeout_s=120) for learner in learners}
    for number, (writer, reader) in enumerate([learners, learners[::-1]]):
        gradients_of(writer, device)
        writer.optim_step(LR)
        checkpointers[writer].start(checkpoint := out / f"checkpoint-{number}")
        assert checkpointers[writer].writing.result() is None
        checkpointers[reader].restore(checkpoint)
        for learner in learners:  # this update follows from the optimizer's restored state
            gradients_of(learner, device)
            learner.optim_step(LR)
        ours, theirs = (saved(each, out / f"{name}-{number}") for name, each in zip("ab", learners, strict=True))
        torch.testing.assert_close(ours, theirs, atol=LR / 20, rtol=0)


def has_a_reference_and_a_value_model(out, device, folder, **layout):
    """The reference's first layer sends all tokens to the first rank's experts."""
    reference, plain = learner_for(folder, device, "reference", **layout), load(folder)
    for model in (reference._network, plain):
        first = next(iter(stacked_experts(model).values()))
        first.register_forward_pre_hook(lambda _, given: (given[0], given[1] * 0, given[2]))
    prompt, tokens, _ = episodes()[0]
    [ours] = reference.forward([MicroBatch.of(examples()[0].segments, device, reference.packing)])
    torch.testing.assert_close(ours.cpu(), logprobs_of(plain, prompt, tokens), atol=1e-4, rtol=0)

    critic, head = learner_for(folder, device, "value", **layout), value_backward(plain)
    next(iter(stacked_experts(critic._network).values()))._forward_pre_hooks.update(first._forward_pre_hooks)
    local_tensor(critic._network.head).data.copy_(head.data.chunk(dist.get_world_size())[dist.get_rank()])
    assert_alike(gradients_of(critic, device, role="value"), [head, *plain.get_decoder().parameters()])


def adapts_experts_as_peft_does(out, device, folder, lora, **layout):
    """The second update is the first in which both factors have a gradient."""
    layout |= {"lora_rank": 3, "lora_alpha": 6.0}
    learner, engine = learner_for(folder, device, lora=lora, **layout), load_model(folder, "float32")
    for name, each in [("other", learner_for(folder, device, **layout | {"ep": 1})), ("0", learner)]:
        saved(each, out / name)
    assert_same_bits(*(load_file(out / name / "adapter/adapter_model.safetensors") for name in ("other", "0")))
    for step in (0, 1):
        reference_backward(reference := in_peft(folder, out / str(step)))
        norm = torch.nn.utils.get_total_norm([each.grad for each in reference.parameters() if each.grad is not None])
        gradients_of(learner, device, budget=1, recompute=step)
        assert learner.optim_step(LR) == pytest.approx(norm.item(), rel=1e-3)
        weights = saved(learner, out / str(step + 1))
    base = stored_tensors(Path(folder))
    assert any(not base[name].equal(weights[name]) for name in base if ".experts." in name)
    merged = in_peft(folder, out / "2").merge_and_unload().state_dict()
    torch.testing.assert_close(load_model(str(out / "2"), "float32").state_dict(), merged, atol=1e-6, rtol=0)

    learner.offload()
    served = adapt(engine, Fsdp.adapter_of(learner._settings, engine.config)) if lora == "adapter" else engine
    with Publisher(learner.weights, "shm") as publisher, Receiver(served, publisher.address) as receiver:
        receiver.stage(publisher.publish())
        receiver.commit()
        dist.barrier()
    learner.onload()
    (prompt, tokens, _), batch = episodes()[0], MicroBatch.of(examples()[0].segments, device, learner.packing)
    [unadapted], [ours] = learner.forward_base([batch]), learner.forward([batch])
    torch.testing.assert_close(unadapted.cpu(), logprobs_of(load(folder), prompt, tokens), atol=1e-4, rtol=0)
    for model in (engine, load(out / "2"), in_peft(folder, out / "2")):
        torch.testing.assert_close(ours.cpu(), logprobs_of(model, prompt, tokens), atol=2e-4, rtol=0)


def in_peft(folder, saved):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(
            load_model(folder, "float32"), saved / "adapter", is_trainable=True
        ).eval()


def publishes_fp8(out, device, folder, **layout):
    saved(learner := learner_for(folder, device, dtype="bfloat16", **layout), out / "saved")
    write_quantised(out / "saved", own := out / f"fp8-{dist.get_rank()}")
    expected = stored_tensors(own)
    assert_same_bits(published(learner, expected, dtype=torch.bfloat16, quantization="fp8"), expected)


def trains_in_half_precision_when_only_some_ranks_compile(out, device, folder, **layout):
    changes = {"compile": dist.get_rank() == 0, "micro_batch_tokens": 8}, {"ep": 1}
    shared, whole = (learner_for(folder, device, dtype="bfloat16", **layout | each) for each in changes)
    expected = torch.cat([gradient.flatten() for gradient in gradients_of(whole, device)])
    for recompute in (0.0, 1.0):
        ours = torch.cat([gradient.flatten() for gradient in gradients_of(shared, device, recompute=recompute)])
        assert (error := (ours - expected).norm() / expected.norm()) < 0.3, error


def check(out, device, name, folder, **layout):
    globals()[name](out, device, folder, **layout)


def run(ranks, device, cases, folder):
    named = {
        f"{number}-{each.__name__}": {"name": each.__name__, "folder": model} | layout
        for number, (each, model, layout) in enumerate(cases)
    }
    failures = run_cases(sys.executable, __name__, ranks, device, named, folder)
    assert not any(failures.values()), next(filter(None, failures.values()))


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_that_share_the_experts_train_as_one_rank_does(device, model_folder, tmp_path, pytestconfig):
    others = FAMILIES if pytestconfig.getoption("--all") else []
    cases = [(trains_saves_and_publishes, family, {}) for family in ("qwen3_moe", "gpt_oss", *others)]
    cases += [(each, "qwen3_moe", {}) for each in (resumes_in_another_layout, has_a_reference_and_a_value_model)]
    cases += [(publishes_fp8, "glm4_moe", {})]
    cases += [(adapts_experts_as_peft_does, family, {"lora": "adapter"}) for family in ("qwen3_moe", *others)]
    cases += [(adapts_experts_as_peft_does, "gpt_oss", {"lora": "merged", "lora_targets": ["experts"]})]
    if device == "cuda":
        compiles = trains_in_half_precision_when_only_some_ranks_compile
        cases += [(compiles, "qwen3_moe", more) for more in ({}, {"lora_rank": 4}, {"lora_rank": 4, "ep": 1})]
    run(2, device, [(each, model_folder(family), {"ep": 2} | more) for each, family, more in cases], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.all), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_four_ranks_shard_or_copy_each_share_of_the_experts(device, model_folder, tmp_path):
    """Of six experts, a share's two ranks hold two and one."""
    even, uneven = model_folder("qwen3_moe"), save_model(tmp_path / "six", "qwen3_moe", num_experts=6)
    layouts = [(uneven, {"ep": 2}), (even, {"ep": 2, "dp_replicate": 2})]
    checks = trains_saves_and_publishes, resumes_in_another_layout
    cases = [(each, *layout) for layout in layouts for each in checks]
    cases += [(adapts_experts_as_peft_does, uneven, {"ep": 2, "lora": "adapter"})]
    cases += [(resumes_in_another_layout, even, {"ep": 4, "lora_rank": 2})]
    run(4, device, cases, tmp_path)


@pytest.mark.parametrize(
    ("family", "layout", "message"),
    [
        ("llama", {"ep": 2}, r"\(llama\) has no experts"),
        ("qwen3_moe", {"ep": 3}, "does not divide the model's 4 experts"),
        ("qwen3_moe", {"ep": 2, "ranks": 3}, "not a multiple of ep x dp_replicate = 2"),
        ("qwen3_moe", {"ep": 4, "ranks": 4, "dp_replicate": 2}, "not a multiple of ep x dp_replicate = 8"),
    ],
)
def test_experts_that_cannot_be_shared_are_refused(family, layout, message):
    with pytest.raises(InputError, match=message):
        Fsdp.check(TrainerConfig(**layout), config_of(family))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", *FAMILIES])
def test_every_family_may_share_its_experts(family):
    Fsdp.check(TrainerConfig(ep=2), config_of(family).get_text_config())


if __name__ == "__main__":
    serve_cases(check)
