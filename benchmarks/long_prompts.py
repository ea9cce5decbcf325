"""A project for `benchmarks.small_step`: a random model of Llama-3.2-1B's shapes, on prompts of 512 tokens."""

import json
import random
import string

from benchmarks import workloads
from tests.support.models import byte_tokenizer, save_model

PROMPT_TOKENS = 512
SHAPES = {
    "vocab_size": 128_256,  # so that next to no sample stops early
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "initializer_range": 0.02,
}
CONFIG = """
model = "{model}"
data = {{ train = "tasks.jsonl" }}
reward = {{ functions = ["{rewards}:noise"] }}
rollout = {{ prompts = 4, samples = 8, max_tokens = 128 }}
trainer = {{ lr = 1e-6 }}
"""


def write_project(folder):
    """Returns its config."""
    draws, empty = random.Random(0), [{"role": "user", "content": ""}]
    length = PROMPT_TOKENS - len(byte_tokenizer().apply_chat_template(empty, add_generation_prompt=True)["input_ids"])
    prompts = ("".join(draws.choices(string.ascii_letters, k=length)) for _ in range(256))
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    (config := folder / "run.toml").write_text(
        CONFIG.format(model=save_model(folder / "model", **SHAPES), rewards=workloads.__file__)
    )
    return config
