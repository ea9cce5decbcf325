"""LoRA on real ranks, against plain peft."""

import dataclasses
import json
import sys
import warnings
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from benchmarks.lora_update import Trained
from pitstop.config.schema import TrainerConfig
from pitstop.engines.builtin.lora import adapt
from pitstop.errors import InputError
from pitstop.messages import TrainerSpec
from pitstop.models.lora import adapted_linear
from pitstop.refit import Publisher, Receiver
from pitstop.refit.model.inventory import local_tensor
from pitstop.trainers.fsdp.adapter import Fsdp
from pitstop.trainers.fsdp.learner import FsdpLearner
from pitstop.trainers.micro_batch import MicroBatch
from tests.support.cluster import config_for
from tests.support.examples import accumulate_share, episodes
from tests.support.models import VOCABULARY, load, logprobs_of, random_model
from tests.support.ranks import run_cases, serve_cases
from tests.support.tensors import assert_same_bits
from tests.trainers.test_fsdp import examples, reference_backward

LR = 1e-2
CASES = {  # a family, the targets, what the adapted tensors' names contain, how they are published, and `share_prefix`
    "some": ("llama", ["q_proj", "1.mlp.down_proj"], ["q_proj", "1.mlp.down_proj"], "staged adapter", True),
    "padded": ("qwen2", [], ["_proj"], "staged merged", False),
    "experts": ("qwen3_moe", [], ["self_attn"], "streamed adapter", True),
    "conv1d": ("gpt2", [], [".c_"], "staged adapter", True),
    "half": ("llama", "start"),
    "held": ("llama", "held"),
}


def learner_for(folder, device, dtype="float32", lora="adapter", **trainer):
    trainer = {"lora_rank": 2, "lora_alpha": 6.0, "lora_experts": False, "max_grad_norm": 1e6} | trainer
    config = config_for("someone/base", dtype=dtype, trainer=trainer, refit={"lora": lora})
    torch.manual_seed(dist.get_rank())
    return FsdpLearner(TrainerSpec(config=config, model=folder, rank=0, gpu=None, rendezvous="", host=""), device)


def backward(learner, device, budget=60, recompute=0.0):
    accumulate_share(learner, examples(), dist.get_rank(), dist.get_world_size(), budget, device, recompute=recompute)
    parameters = learner._network.model.named_parameters()
    return {name: parameter.grad.full_tensor().cpu() for name, parameter in parameters if parameter.grad is not None}


def saved_adapter(learner, folder, saved):
    learner.save(saved)
    dist.barrier()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        return peft.PeftModel.from_pretrained(load(folder), f"{saved}/adapter", is_trainable=True).eval()


def trains_saves_and_publishes_like_peft(folder, out, device, targets, expected, how, shared):
    mode, lora = how.split()
    learner = learner_for(folder, device, lora=lora, lora_targets=targets, share_prefix=shared)
    assert learner.packing == ("shared" if shared else "packed" if device.type == "cpu" else "padded")  # in float32
    base = load_file(f"{folder}/model.safetensors")
    engine = load(folder).requires_grad_(False)
    spec = Fsdp.adapter_of(learner._settings, engine.config)
    served = adapt(engine, spec) if lora == "adapter" else engine
    prompt, tokens, _ = episodes()[0]
    batch = MicroBatch.of(examples()[0].segments, device, learner.packing, 0.7)
    unadapted = logprobs_of(load(folder), prompt, tokens, 0.7).detach().to(device)
    reference = saved_adapter(learner, folder, f"{out}/start")
    sent = []
    with Publisher(learner.weights, "shm", mode=mode) as publisher, Receiver(served, publisher.address) as receiver:
        for step, budget in enumerate([1, 10_000, 25]):
            torch.testing.assert_close(learner.forward_base([batch]), [unadapted], atol=1e-4, rtol=0)
            reference_backward(reference)
            gradients = {n: p.grad for n, p in reference.get_base_model().named_parameters() if p.grad is not None}
            torch.testing.assert_close(backward(learner, device, budget, step / 2), gradients, atol=1e-5, rtol=1e-3)
            assert learner.optim_step(LR) > 0 and len(learner._optimizer.state) == len(gradients)
            reference = saved_adapter(learner, folder, saved := f"{out}/{step}")

            learner.offload()
            held = [*learner._network.parameters(), *learner._model.parameters()]
            assert not any(local_tensor(parameter).untyped_storage().nbytes() for parameter in held)
            version = publisher.publish()
            receiver.stage(version)
            sent.append(receiver.commit().bytes)
            dist.barrier()
            learner.onload()
            ours, theirs = (logprobs_of(each, prompt, tokens) for each in (engine, load(saved)))
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)

    torch.testing.assert_close(load(saved).state_dict(), reference.merge_and_unload().state_dict(), atol=1e-6, rtol=0)
    merged = load_file(f"{saved}/model.safetensors")
    changed = {name for name in base if not torch.equal(base[name], merged[name])}
    matrices = {name for name in base if base[name].ndim == 2}
    assert changed == {name for name in matrices if any(part in name for part in expected)}
    least = 4 * (spec.parameters if lora == "adapter" else engine.num_parameters())
    assert least <= sent[0] < 1.01 * least
    settings = json.loads(Path(saved, "adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["r"], settings["lora_alpha"]) == ("someone/base", 2, 6)


def half_precision_has_float32_adapters_that_start_as_on_one_rank(folder, out, device):
    learner = learner_for(folder, device, "bfloat16")
    assert all((p.dtype == torch.float32) == p.requires_grad for p in learner._network.parameters())
    start = saved_adapter(learner, folder, f"{out}/half-start")
    base = load(folder)
    torch.manual_seed(0)
    alone = peft.get_peft_model(base, dataclasses.replace(start.peft_config["default"], base_model_name_or_path=None))
    assert_same_bits(start.bfloat16().state_dict(), alone.bfloat16().state_dict())


def the_served_and_the_saved_model_hold_an_update_at_the_default_rate(out):
    tokens = torch.randint(VOCABULARY, (16, 4), generator=torch.Generator().manual_seed(0))
    trained = Trained(out, lr=1e-6, steps=20, hidden=512, layers=2, tokens=tokens)
    served, saved = trained.in_weights(trained.served), trained.in_weights(trained.saved)
    assert served.error < 0.01 and saved.held == pytest.approx(1, abs=0.01)
    assert trained.in_outputs(trained.served, rows=256).held == pytest.approx(1, abs=0.01)
    assert trained.in_weights(trained.in_peft().merge_and_unload()).held < 0.2  # so the update is small enough to lose


def check(out, device, folder, case):
    if case == ["start"]:
        half_precision_has_float32_adapters_that_start_as_on_one_rank(folder, out, device)
    elif case == ["held"]:
        the_served_and_the_saved_model_hold_an_update_at_the_default_rate(out)
    else:
        trains_saves_and_publishes_like_peft(folder, out, device, *case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "device", "names"),
    [
        (1, "cpu", ["some", "held"]),
        (2, "cpu", ["experts", "padded", "half"]),
        (3, "cpu", ["conv1d"]),
        pytest.param(1, "cuda", [name for name in CASES if name != "held"], marks=pytest.mark.gpu),
    ],
)
def test_any_number_of_ranks_trains_like_plain_peft(ranks, device, names, model_folder, tmp_path):
    cases = {name: {"folder": model_folder(CASES[name][0]), "case": CASES[name][1:]} for name in names}
    failures = run_cases(sys.executable, __name__, ranks, device, cases, tmp_path)
    assert not any(failures.values()), next(filter(None, failures.values()))


@pytest.mark.parametrize(
    ("family", "target", "known"),
    [
        ("llama", "proj", "q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj"),
        ("llama", "lm_head", "q_proj, .*down_proj"),
        ("nemotron_h", "out_proj", "in_proj, .*"),
        ("gpt2", "q_proj", "c_attn, c_proj, c_fc"),
        ("qwen3_moe", "gate", "q_proj, .*o_proj, gate_up_proj, experts, gate_proj, up_proj, down_proj"),
    ],
)
def test_a_target_that_cannot_be_adapted_is_refused_with_those_that_can(family, target, known):
    config = random_model(family).config
    Fsdp.check(TrainerConfig(lora_rank=4), config)
    with pytest.raises(InputError, match=f"has {target}, but .* are {known}; no other can"):
        Fsdp.check(TrainerConfig(lora_rank=4, lora_targets=[target]), config)


@pytest.mark.parametrize("bias", [None, torch.ones(5)])
def test_an_adapted_layer_has_the_same_output_and_gradients_when_it_is_compiled(bias):
    inputs, down, up = (torch.randn(shape, requires_grad=True) for shape in ((2, 3, 4), (2, 4), (5, 2)))
    weight, compiled = torch.randn(5, 4), torch.compile(adapted_linear, backend="aot_eager", fullgraph=True)
    expected = torch.nn.functional.linear(inputs, weight + 3 * up @ down, bias)
    gradients = torch.autograd.grad(expected.square().sum(), (inputs, down, up))
    for function in (adapted_linear, compiled):
        torch.testing.assert_close(outputs := function(inputs, weight, bias, down, up, 3.0), expected)
        found = torch.autograd.grad(outputs.square().sum(), (inputs, down, up))
        torch.testing.assert_close(found, gradients, rtol=1e-4, atol=1e-3)


if __name__ == "__main__":
    serve_cases(check)
