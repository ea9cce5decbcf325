"""Random models, and a tokenizer that needs no download."""

import copy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from pitstop.models.random_model import save_as_published
from tests.support.towers import TOWERS

transformers.logging.disable_progress_bar()

VOCABULARY = 259  # bytes and three special tokens; odd, so that engines pad it
EOS = 258
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role[0] }}:{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<start>a:{% endif %}"
)
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.1,  # large enough that a wrong weight shows in the logprobs
    "bos_token_id": 257,
    "eos_token_id": EOS,
    "pad_token_id": None,
    "tie_word_embeddings": False,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "norm_topk_prob": True}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen2": {"intermediate_size": 96},  # SGLang pads this at TP 2 on a CPU, with more than copies
    "qwen3": {},
    "qwen3_moe": _EXPERTS,
    "mixtral": {"num_local_experts": 4},
    "gemma2": {"sliding_window": 4, "final_logit_softcapping": 2.0, "tie_word_embeddings": True},
    "granite": {"logits_scaling": 3.0},
    "gpt2": {"tie_word_embeddings": True},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 64, "init_std": 0.1},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
}

# These have sizes that the GPU kernels of vLLM and SGLang take, and the settings that those read from real configs.
_WIDER = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.07}
_WIDER_EXPERTS = _EXPERTS | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
_GROUPED_EXPERTS = {
    **{"n_routed_experts": 8, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1, "n_shared_experts": 1},
    **{"moe_intermediate_size": 128, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5, "norm_topk_prob": True},
}
_LATENT = _GROUPED_EXPERTS | {
    **{"q_lora_rank": 128, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128},
    **{"num_key_value_heads": 4, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1},
    "initializer_range": 0.05,
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 2.0, "original_max_position_embeddings": 1024}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
_DELTA_NET = {
    **{"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2},
    **{"linear_key_head_dim": 32, "linear_value_head_dim": 32, "linear_num_key_heads": 2, "linear_num_value_heads": 4},
}
_MROPE = {"rope_type": "default", "rope_theta": 1e6, "mrope_interleaved": True}
_QWEN3_5 = _DELTA_NET | {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}}
_WINDOW = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA3 = _WINDOW | {"query_pre_attn_scalar": 64, "tie_word_embeddings": True}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 32, "ssm_state_size": 16, "chunk_size": 32}
_MAMBA |= {"n_groups": 8}  # as in every released model; SGLang does not read it
_NEWER = {
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5 | _WIDER_EXPERTS,
    "qwen3_next": _DELTA_NET | _WIDER_EXPERTS,
    "deepseek_v3": _LATENT | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe_lite": _LATENT | {"n_group": 1},
    "glm4_moe": _GROUPED_EXPERTS | {"attention_bias": True, "use_qk_norm": True},
    "gpt_oss": _WINDOW
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128, "swiglu_limit": 7.0}
    | {"rope_parameters": _YARN | {"truncate": False}},
    "gemma3_text": _GEMMA3,
    "gemma3": _GEMMA3,
    "nemotron_h": _MAMBA
    | _GROUPED_EXPERTS
    | {"layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"], "num_hidden_layers": 4}
    | {"moe_shared_expert_intermediate_size": 128, "n_group": 1},
    "mistral3": {"model_type": "mistral", "sliding_window": None},
    "qwen3_vl": {"rope_parameters": _MROPE | {"mrope_section": [12, 10, 10]}},
    "idefics3": {"model_type": "llama"},
}
NEWER_FAMILIES = {family: _WIDER | settings for family, settings in _NEWER.items()}
_SPARSE = _LATENT | {"index_topk": 16, "index_n_heads": 32}  # with few heads, keys tie at a score of 0
_RELATIVES = {
    "kimi_k25": _LATENT | {"model_type": "deepseek_v3"},
    "kimi_linear": _LATENT
    | {"layer_types": _DELTA_NET["layer_types"], "linear_head_dim": 32, "linear_num_heads": 4, "q_lora_rank": None},
    "deepseek_v32": _SPARSE,
    "glm_moe_dsa": _SPARSE,
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2_5_vl": {"head_dim": 32, "rope_parameters": {"rope_type": "default", "mrope_section": [4, 6, 6]}},
    "qwen3_vl_moe": _NEWER["qwen3_vl"] | _EXPERTS | {"moe_intermediate_size": 192, "num_hidden_layers": 3},
    "gemma4": _WINDOW
    | {"global_head_dim": 128, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
    | {"tie_word_embeddings": True, "pad_token_id": 256},
}
RELATIVES = {family: _WIDER | settings for family, settings in _RELATIVES.items()}


def config_of(family, **settings):
    """Of a family with a tower, `settings` are those of the text model."""
    text = copy.deepcopy(_SIZES | (FAMILIES | NEWER_FAMILIES | RELATIVES).get(family, {}) | settings)
    if family not in TOWERS:
        return transformers.AutoConfig.for_model(family, **text)
    tower = TOWERS[family]
    ids = {key: VOCABULARY + list(tower.tokens).index(name) for key, name in tower.ids.items()}
    text["vocab_size"] = max(text["vocab_size"], VOCABULARY + len(tower.tokens))
    whole = copy.deepcopy(tower.settings) | ids | {"tie_word_embeddings": text["tie_word_embeddings"]}
    return transformers.AutoConfig.for_model(family, text_config=text, **whole)


def random_model(family="llama", seed=0, **settings):
    config = config_of(family, **settings)
    torch.manual_seed(seed)
    model = _auto_class(config).from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name.endswith("sinks"):
                tensor.normal_(3, 3)  # large enough to take much of a head's attention
            # Norms and biases start alike in every model, and so do a few matrices.
            elif tensor.is_floating_point() and (tensor.ndim == 1 or not tensor.any()):
                tensor.add_(torch.randn_like(tensor) * 0.1)
    return model


def _auto_class(config):
    has_tower = config.model_type in TOWERS
    return transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM


def byte_tokenizer(family=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<pad>", "<start>", "<end>"])
    settings = {"chat_template": TEMPLATE}
    if tower := TOWERS.get(family):
        tokenizer.add_special_tokens(list(tower.tokens.values()))
        settings = {"chat_template": tower.template(), "pad_token": "<pad>", "extra_special_tokens": dict(tower.tokens)}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", **settings)


def save_model(folder, family="llama", seed=0, **settings):
    save_as_published(random_model(family, seed, **settings), folder)
    byte_tokenizer(family).save_pretrained(folder)
    if family in TOWERS:
        TOWERS[family].save_processor(folder)
    return str(folder)


def save_reward_model(folder, family="llama", **settings):
    config = transformers.AutoConfig.for_model(family, num_labels=1, **(_SIZES | FAMILIES[family] | settings))
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def load(folder):
    return _auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=torch.float32)


def logprobs_of(model, prompt, tokens, temperature=1.0):
    """The reference: one plain forward pass."""
    logits = model(torch.tensor([[*prompt, *tokens]], dtype=torch.long, device=model.device)).logits[
        0, len(prompt) - 1 : -1
    ]
    chosen = torch.tensor(tokens, dtype=torch.long, device=model.device)[:, None]
    return (logits.float() / temperature).log_softmax(-1).gather(-1, chosen)[:, 0]
