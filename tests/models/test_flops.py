import peft
import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from pitstop.config.schema import TrainerConfig
from pitstop.models.flops import ModelFlops, peak_flops
from pitstop.models.size import ModelSize
from pitstop.trainers.lora_targets import find_targets, spec_for
from tests.support.models import random_model

LENGTH = 12


def counted_by_torch(model, backward=True):
    """Returns the FLOPs of the products with weights, and of attention, whose masked half is computed too."""
    with FlopCounterMode(display=False) as counter:
        logits = model(torch.arange(LENGTH)[None]).logits
        if backward:
            logits.sum().backward()
    counts = counter.get_flop_counts()
    rotary = sum(sum(found.values()) for name, found in counts.items() if name.endswith("rotary_emb"))
    return counter.get_total_flops() - rotary


def with_full_attention(flops, passes):
    """Returns what plain attention computes beyond the pairs that its mask keeps."""
    causal = ModelFlops(0, 0, 0, flops.attention).forward([LENGTH])
    return passes * (sum(flops.attention.values()) * LENGTH**2 - causal)


def plain_model(family, **settings):
    return random_model(family, attn_implementation="eager", experts_implementation="eager", **settings)


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", "mixtral", "gemma2", "gpt2"])
def test_the_count_is_what_torch_counts_in_the_models_own_passes(family):
    model = plain_model(family)
    flops = ModelFlops.of(model.config)
    assert flops.forward([LENGTH]) + with_full_attention(flops, 1) == counted_by_torch(model, backward=False)
    assert flops.training([LENGTH]) + with_full_attention(flops, 3) == counted_by_torch(model)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe_lite", "glm4_moe", "gpt_oss", "gemma3", "mistral3"])
def test_latent_attention_shared_experts_and_wrappers_count_what_text_passes_through(family):
    model = plain_model(family)
    model.set_attn_implementation("eager")
    flops = ModelFlops.of(model.config)
    assert flops.forward([LENGTH]) + with_full_attention(flops, 1) == counted_by_torch(model, backward=False)


@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_next", "nemotron_h"])
def test_of_a_hybrid_only_the_recurrence_itself_is_left_out(family):
    model = plain_model(family)
    with FlopCounterMode(display=False) as counter:
        model(torch.arange(LENGTH)[None])
    flops = ModelFlops.of(model.config)
    convolutions = sum(each.weight.numel() for each in model.get_decoder().modules() if type(each) is torch.nn.Conv1d)
    weights = 2 * LENGTH * (flops.decoder + flops.head - convolutions)
    assert weights == counter.get_flop_counts()["Global"][torch.ops.aten.mm] and flops.attention == {None: 2 * 4 * 128}


@pytest.mark.parametrize("targets", [[], ["q_proj", "mlp.down_proj"]])
def test_with_lora_a_frozen_weight_has_no_gradient_of_its_own(targets):
    model = plain_model("qwen3")
    flops = ModelFlops.of(model.config, spec_for(model, TrainerConfig(lora_rank=4, lora_targets=targets)))
    peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=find_targets(model, targets)))
    model.enable_input_require_grads()
    assert flops.training([LENGTH]) + with_full_attention(flops, 3) == counted_by_torch(model)


def test_a_window_limits_the_keys_of_its_own_layers_only():
    flops = ModelFlops.of(random_model("gemma2").config)  # one layer of two has a window of 4
    assert ModelFlops(0, 0, 0, flops.attention).forward([6]) == 4 * 64 * ((1 + 2 + 3 + 4 + 4 + 4) + 21)
    assert ModelFlops.of(transformers.MistralConfig(num_hidden_layers=1, sliding_window=8)).attention.keys() == {8}
    assert ModelFlops.of(random_model("lfm2").config).attention == {None: 4 * 64}  # its other layer is a convolution


def test_a_count_of_active_experts_may_be_listed_for_each_layer():
    sizes = {"num_hidden_layers": 2, "num_experts": 8, "head_dim": 128}
    listed, plain = (transformers.HunYuanMoEV1Config(moe_topk=count, **sizes) for count in ([2, 2], 2))
    assert ModelFlops.of(listed) == ModelFlops.of(plain) and ModelSize.of(listed).routed == 2


def test_a_shared_prefix_counts_once_and_the_head_only_for_its_targets():
    flops = ModelFlops.of(random_model("gemma2").config)
    apart = flops.training([10, 9])
    assert flops.training([10, 9], shared=[0, 6]) == apart - flops.training([6])
    assert flops.training([10, 9], targets=4) == apart - 6 * 15 * 259 * 64


@pytest.mark.parametrize(
    ("name", "tflops"),
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA H100 PCIe", 756),
        ("NVIDIA H200", 989),
        ("NVIDIA H20", 148),
        ("NVIDIA A100-SXM4-80GB", 312),
        ("NVIDIA L40S", 362),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
        ("NVIDIA GeForce RTX 3090 Ti", None),
        ("NVIDIA RTX A4000", None),
    ],
)
def test_a_gpus_peak_is_known_by_its_name_or_not_at_all(name, tflops):
    assert peak_flops(name) == (tflops and tflops * 1e12)
