"""Describes the work that the GPU benchmarks do, and writes its random model, its prompts and its config.

    python -m benchmarks.workloads FOLDER MODEL [--tiny]

That writes one model. It is a process of its own, so that a benchmark holds no GPU memory while it measures.
"""

import argparse
import json
import random
import string
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

ROOT = Path(__file__).parents[1]
_QWEN3 = {
    "vocab_size": 151_936,  # so that next to no sample stops early
    "head_dim": 128,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40_960,
    "rope_theta": 1e6,
}
_NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings")
SHAPES = {
    "Qwen3-1.7B": _QWEN3 | dict(zip(_NAMES, (2048, 6144, 28, 16, True), strict=True)),
    "Qwen3-4B": _QWEN3 | dict(zip(_NAMES, (2560, 9728, 36, 32, True), strict=True)),
    "Qwen3-8B": _QWEN3 | dict(zip(_NAMES, (4096, 12288, 36, 32, False), strict=True)),
    # A twelfth of Qwen3-30B-A3B's layers and of its vocabulary, so that the head keeps its share of the work.
    "Qwen3-30B-A3B-twelfth": _QWEN3
    | dict(zip(_NAMES, (2048, 6144, 4, 32, False), strict=True))
    | {"model_type": "qwen3_moe", "vocab_size": 12_672, "num_key_value_heads": 4, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
_TINY = {
    "vocab_size": 4096,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "moe_intermediate_size": 32,
}
_TEMPLATE_TOKENS = 7  # that the chat template adds to a prompt
_TASK_STEPS = 8  # no prompt comes twice within so many steps
_CONFIG = """
model = "{model}"
checkpoint_every = 0
data = {{ train = "tasks.jsonl" }}
reward = {{ functions = ["{rewards}:noise"] }}
rollout = {{ prompts = {work.prompts}, samples = {work.samples}, max_tokens = {work.new_tokens} }}
trainer = {{ lora_rank = {work.lora_rank} }}
"""


@dataclass(frozen=True)
class Workload:
    """Describes one step's work."""

    model: str
    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int
    lora_rank: int = 0
    tiny: bool = False

    def shrunk(self):
        """Returns the same kind of work, small enough for a CPU."""
        sizes = {"prompts": 2, "samples": min(self.samples, 4), "prompt_tokens": 32, "new_tokens": 16}
        return replace(self, **sizes, tiny=True)

    @property
    def length(self):
        return self.prompt_tokens + self.new_tokens


WORKLOADS = {
    "W": Workload("Qwen3-1.7B", prompts=32, samples=8, prompt_tokens=256, new_tokens=1024),
    "4b-lora-16k": Workload("Qwen3-4B", prompts=4, samples=2, prompt_tokens=16_384 - 128, new_tokens=128, lora_rank=16),
    "1.7b-32k": Workload("Qwen3-1.7B", prompts=2, samples=2, prompt_tokens=32_768 - 128, new_tokens=128),
    "8b-lora": Workload("Qwen3-8B", prompts=8, samples=8, prompt_tokens=1024, new_tokens=256, lora_rank=16),
    "moe": Workload("Qwen3-30B-A3B-twelfth", prompts=32, samples=8, prompt_tokens=256, new_tokens=1024),
    "8b": Workload("Qwen3-8B", prompts=8, samples=8, prompt_tokens=1024, new_tokens=256),
}


def noise(completion_ids, **_):
    """Rewards each sample at random. No group ties, so every sample has a gradient."""
    return [sum(ids) % 1009 / 1009 for ids in completion_ids]


def model_config(name, tiny=False):
    import transformers

    shapes = {"model_type": "qwen3"} | SHAPES[name] | (_TINY if tiny else {})
    return transformers.AutoConfig.for_model(bos_token_id=257, eos_token_id=258, **shapes)


def random_model(name, tiny=False):
    """Returns the model in bfloat16, on the GPU if there is one, where drawing its weights takes moments."""
    import torch
    import transformers

    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        return transformers.AutoModelForCausalLM.from_config(model_config(name, tiny), dtype=torch.bfloat16)


def tokenizer_of(size):
    """Returns a tokenizer that reads text a byte at a time, and has a word for each of a model's other tokens."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    from tests.support.models import TEMPLATE

    special = ["<pad>", "<start>", "<end>"]
    words = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *special]
    words += [f"Ġ{number}" for number in range(size - len(words))]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE
    )


def model_folder(models, name, tiny=False):
    """Returns the folder of a random model in `models`, which it writes unless an earlier call has."""
    folder = Path(models, f"{name}-tiny" if tiny else name).resolve()
    if not folder.exists():
        command = [sys.executable, "-m", "benchmarks.workloads", folder, name, *(["--tiny"] if tiny else [])]
        subprocess.run(command, check=True, cwd=ROOT)
    return folder


def write_project(folder, work, models):
    """Writes the workload's tasks and its config, which sets nothing about memory or speed. Returns the config."""
    folder.mkdir(parents=True, exist_ok=True)
    draws, length = random.Random(0), work.prompt_tokens - _TEMPLATE_TOKENS
    prompts = ("".join(draws.choices(string.ascii_letters, k=length)) for _ in range(work.prompts * _TASK_STEPS))
    (folder / "tasks.jsonl").write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in prompts))
    config = folder / "run.toml"
    config.write_text(_CONFIG.format(model=model_folder(models, work.model, work.tiny), rewards=__file__, work=work))
    return config


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    partial = given.folder.with_name(f"{given.folder.name}.partial")  # so that half a model is never taken for one
    model = random_model(given.model, given.tiny)
    tokenizer_of(model.config.vocab_size).save_pretrained(partial)
    model.save_pretrained(partial)
    partial.rename(given.folder)


if __name__ == "__main__":
    main()
