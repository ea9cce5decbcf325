"""Random models, and a tokenizer that needs no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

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


def random_model(family="llama", seed=0, **settings):
    config = transformers.AutoConfig.for_model(family, **(_SIZES | FAMILIES[family] | settings))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start alike in every model
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<pad>", "<start>", "<end>"])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)


def save_model(folder, family="llama", seed=0, **settings):
    random_model(family, seed, **settings).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def save_reward_model(folder, family="llama", **settings):
    config = transformers.AutoConfig.for_model(family, num_labels=1, **(_SIZES | FAMILIES[family] | settings))
    torch.manual_seed(0)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def logprobs_of(model, prompt, tokens, temperature=1.0):
    """The reference: one plain forward pass."""
    logits = model(torch.tensor([[*prompt, *tokens]], dtype=torch.long, device=model.device)).logits[
        0, len(prompt) - 1 : -1
    ]
    chosen = torch.tensor(tokens, dtype=torch.long, device=model.device)[:, None]
    return (logits.float() / temperature).log_softmax(-1).gather(-1, chosen)[:, 0]
