"""vLLM and SGLang compute with new weights also where they derive others from them, or hold them in FP8."""

import copy
import sys

import pytest
import torch
import transformers

from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher
from tests.support.cluster import PYTHONS, Cluster
from tests.support.fp8 import quantised
from tests.support.models import VOCABULARY, logprobs_of
from tests.support.rig import SMALL_ON_GPU

pytestmark = pytest.mark.slow
PROMPT = list(range(40, 70))
REQUEST = GenerateRequest(PROMPT, [0, 1, 2, 3], SamplingParams(12, 1.0))
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.06,
    "tie_word_embeddings": False,
}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 256}
# Every token takes every expert, so that no rounding changes which ones.
LATENT = {
    **{"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    **{"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256, "first_k_dense_replace": 1},
    **{"n_group": 1, "topk_group": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    "routed_scaling_factor": 1.0,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 32.0, "beta_slow": 1.0},
}
SINKS = {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 16, "swiglu_limit": 7.0}
FAMILIES = {
    "deepseek": ("deepseek_v3", LATENT),
    "dense_deepseek": ("deepseek_v3", LATENT | {"first_k_dense_replace": 2}),
    "gpt_oss": ("gpt_oss", SINKS),
    "llama": ("llama", {"head_dim": 64}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen3_moe": (
        "qwen3_moe",
        {"head_dim": 64, "num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 256},
    ),
}


def model_of(family, seed):
    kind, settings = FAMILIES[family]
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(kind, **SIZES | copy.deepcopy(settings))
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, experts_implementation="eager")
    for name, parameter in model.requires_grad_(False).named_parameters():
        if name.endswith("sinks"):
            parameter.normal_(3, 3)  # large enough to take much of a head's attention
        parameter.copy_(parameter.bfloat16())
    return model.eval()


def as_served(model, quantization):
    """Returns the model with the values that its projections have in FP8."""
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        if quantization and "proj" in name:
            for matrix in parameter.view(-1, *parameter.shape[-2:]):
                codes, scales = quantised(matrix)
                matrix.copy_(codes.float() * torch.kron(scales, torch.ones(128, 128))[: len(codes)])
    return model


def mean_gap(model, samples):
    gaps = [logprobs_of(model, PROMPT, sample.tokens) - torch.tensor(sample.logprobs) for sample in samples]
    return torch.cat(gaps).abs().mean().item()


def assert_follows(folder, backend, family, quantization, tolerance, python, **spec):
    """The second refit follows a release, in which a GPU loses all weights."""
    model = model_of(family, seed=0)
    model.save_pretrained(folder)
    published = copy.deepcopy(model).to("cuda" if spec.get("gpus") else "cpu")
    with Cluster(folder) as cluster, Publisher(published, quantization=quantization) as publisher:
        spec |= {"quantization": quantization, "colocated": True}
        replica = cluster.run(cluster.replica(backend, str(folder), python, **spec))
        assert replica.info.quantization == quantization
        cluster.run(replica.attach(publisher.address))
        gaps = [mean_gap(as_served(model, quantization), cluster.run(replica.engine.generate(REQUEST)))]
        for seed in (1, 2):
            if seed == 2:
                cluster.run(replica.engine.release(60))
                cluster.run(replica.engine.restore(60))
            published.load_state_dict((model := model_of(family, seed)).state_dict())
            cluster.run(replica.refit(publisher.publish()))
            gaps.append(mean_gap(as_served(model, quantization), cluster.run(replica.engine.generate(REQUEST))))
            print(f"{backend} {family} {quantization}: mean gaps as loaded and after each refit, {gaps}")
    assert max(gaps) < tolerance


@pytest.mark.parametrize(
    ("backend", "family", "quantization", "tp", "always"),
    [
        ("vllm", "deepseek", "fp8", 1, True),
        ("sglang", "deepseek", "fp8", 1, True),
        ("vllm", "gpt_oss", None, 1, False),
        ("sglang", "gpt_oss", None, 1, False),
        ("vllm", "deepseek", None, 2, False),
        ("sglang", "deepseek", None, 2, False),
        ("sglang", "llama", "fp8", 1, False),
        ("vllm", "qwen3_moe", "fp8", 2, False),
        ("sglang", "qwen3_moe", "fp8", 2, False),
    ],
)
def test_logprobs_follow_each_refit(backend, family, quantization, tp, always, tmp_path, pytestconfig):
    if not (always or pytestconfig.getoption("--all")):
        pytest.skip("runs with `make test-all`")
    half = quantization or (backend, family) == ("vllm", "gpt_oss")  # only then are the sinks in float32 a copy
    dtype, tolerance = ("bfloat16", 0.03) if half else ("float32", 1e-3)
    assert_follows(tmp_path, backend, family, quantization, tolerance, PYTHONS[backend], dtype=dtype, tp=tp)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "family", "quantization"),
    [
        ("vllm", "deepseek", "fp8"),
        ("vllm", "deepseek", None),
        ("vllm", "gpt_oss", None),
        ("sglang", "qwen3", "fp8"),
        ("sglang", "qwen3_moe", "fp8"),
        ("sglang", "dense_deepseek", None),
    ],
)
def test_logprobs_follow_each_refit_under_cuda_graphs(backend, family, quantization, tmp_path, monkeypatch):
    """A GPU quantises activations too, which the reference does not."""
    monkeypatch.setenv("SGLANG_RIG_OVERLAP", "1")
    latent = {"attention_backend": "TRITON_MLA"} if (backend, family) == ("vllm", "deepseek") else {}
    spec = {"dtype": "bfloat16", "gpus": [0], "args": SMALL_ON_GPU[backend] | latent}
    assert_follows(tmp_path, backend, family, quantization, 0.15 if quantization else 0.04, sys.executable, **spec)
