"""Gives the shapes of the models that are refitted. Their values are random."""

import torch
import transformers

from pitstop.refit.model.huggingface import checkpoint_tensors

_QWEN3 = {"vocab_size": 151936, "num_attention_heads": 32, "head_dim": 128}
CONFIGS = {
    "Qwen3-1.7B": (
        "qwen3",
        _QWEN3
        | {
            "hidden_size": 2048,
            "intermediate_size": 6144,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "max_position_embeddings": 40960,
            "tie_word_embeddings": True,
        },
    ),
    "Qwen3-8B": (
        "qwen3",
        _QWEN3 | {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8},
    ),
    "Qwen3-30B-A3B, 12 layers": (
        "qwen3_moe",
        _QWEN3
        | {
            "hidden_size": 2048,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_hidden_layers": 12,
            "num_key_value_heads": 4,
        },
    ),
    "Qwen2.5-0.5B": (
        "qwen2",
        {
            "vocab_size": 151936,
            "hidden_size": 896,
            "intermediate_size": 4864,
            "num_hidden_layers": 24,
            "num_attention_heads": 14,
            "num_key_value_heads": 2,
            "tie_word_embeddings": True,
        },
    ),
}
_TINY = {"vocab_size": 1024, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "num_experts": 8}


def config_of(model, tiny=False, **changes):
    family, sizes = CONFIGS[model]
    config = transformers.AutoConfig.for_model(family, eos_token_id=2, **sizes | (_TINY if tiny else {}) | changes)
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    return config


def shapes_of(config):
    """Returns the shapes of the tensors in a model's checkpoint."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    stored = checkpoint_tensors(model)
    shapes = {}
    for name, parameter in model.named_parameters():
        shapes |= {part.name: part.shape for part in stored[name]} if name in stored else {name: tuple(parameter.shape)}
    return shapes
