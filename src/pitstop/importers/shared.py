"""Holds the conversions that both frameworks need."""

import math
from collections.abc import Sequence

from pitstop.config.layout import ReplicaLayout
from pitstop.config.load import absolute_if_path
from pitstop.importers.rules import RecipeSettings, Values

KEEP_ALL = 1_000_000  # as keep_checkpoints
NO_CAP = 1e9  # as algorithm.importance_cap
# `auto` is bfloat16 on a GPU, and lets a rehearsal on a CPU run in float32, which is several times faster there.
DTYPES = {"bfloat16": "auto", "bf16": "auto", "float16": "float16", "fp16": "float16", "float32": "float32"}
DECAY_ON_MEGATRON = "Weight decay also applies to norms and biases, which Megatron's own optimizer spares."
LORA_ON_MEGATRON = "LoRA has a pair of factors for each projection, where Megatron fuses several under one pair."
XAVIER = "LoRA's A matrices start as PEFT draws them, and not from Xavier's distribution."
MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}

# Why settings of these kinds are irrelevant
MEMORY = "the memory plan chooses micro-batches, recomputation, offload and the size of the KV cache"
KERNELS = "Pitstop chooses its kernels, and how it packs batches and schedules requests"
LAYOUT = "these only divide the same computation between GPUs; `pitstop check` says whether Pitstop's layout fits"
ROUNDING = "these change only rounding; Pitstop keeps master weights and optimizer state in float32"
STORAGE = "Pitstop loads Hugging Face folders, and has its own checkpoints and refits"
LOGGING = "these only profile or log; the run's folder has its metrics and samples"
SEED = "one seed serves the whole run"


def longer_context(settings: RecipeSettings, key: str) -> None:
    if context := settings[key]:
        settings.differs(f"The context is the model's own. If that is below {context}, raise it in its config.json.")


def path(key: str, value: object) -> str:
    """Returns a path from the current folder, since a config's own paths are relative to its file."""
    return absolute_if_path(key, str(value))


def model(name: object, tokenizer: object) -> Values:
    other = None if tokenizer in (None, name) else path("tokenizer", tokenizer)
    return {"model": path("model", name), "tokenizer": other}


def mini_batches(settings: RecipeSettings, keys: Sequence[str], batch: int, mini_batch: int) -> int:
    if mini_batch < 1 or batch % mini_batch:
        settings.refuse(keys, f"a batch of {batch} does not divide into mini-batches of {mini_batch}")
        return 1
    return batch // mini_batch


def megatron_layout(settings: RecipeSettings, section: str, ranks: int) -> Values:
    """Returns the trainer's layout. Pitstop splits each expert over the tensor-parallel ranks, so it needs less EP."""
    keys = megatron_sizes(section)
    tp, pp, cp, ep = (settings[key] for key in keys)
    if ranks % (tp * pp * cp):
        settings.refuse(keys[:3], f"the trainer's {ranks} GPUs are not a multiple of TP x PP x CP = {tp * pp * cp}")
    fitting = math.gcd(ep, max(1, ranks // (tp * pp)))
    if fitting != ep:
        settings.differs(f"Expert parallelism is {fitting} and not {ep}, since each expert is also split by TP = {tp}.")
    return {"trainer.tp": tp, "trainer.pp": pp, "trainer.ep": fitting, "trainer.cp": cp}


def megatron_sizes(section: str) -> list[str]:
    ways = ("tensor_model", "pipeline_model", "context", "expert_model")
    return [f"{section}.{way}_parallel_size" for way in ways]


def servers(settings: RecipeSettings, keys: Sequence[str], ours: str, gpus: int, layout: ReplicaLayout) -> Values:
    """Returns the layout of the servers of one of Pitstop's sections, and how many of them fill the GPUs."""
    if gpus < layout.ranks or gpus % layout.ranks:
        settings.refuse(keys, f"{gpus} GPUs do not divide into servers of {layout.ranks} each")
    sizes = {"tp": layout.tp, "dp": above_one(layout.dp), "ep": above_one(layout.ep)}
    return {f"{ours}.{key}": size for key, size in (sizes | {"replicas": max(1, gpus // layout.ranks)}).items()}


def above_one(size: int | None) -> int | None:
    return size if size != 1 else None


def lora_targets(names: Sequence[str]) -> list[str] | None:
    """Returns transformers' names for the layers of a list, which may have Megatron's. None stands for all."""
    names = [name.lstrip("*.") for name in names]
    if set(names) == MEGATRON_LAYERS.keys():
        return None
    return [ours for name in names for ours in MEGATRON_LAYERS.get(name, [name])] or None


def overlong_penalty(max_tokens: int, length: int, buffer: int, factor: float) -> Values:
    """Returns a penalty that starts at `length - buffer` tokens and reaches `factor` at `length`."""
    tokens = max_tokens - (length - buffer)
    if tokens <= 0 or not factor:
        return {"algorithm.overlong_tokens": 0}
    return {"algorithm.overlong_tokens": tokens, "algorithm.overlong_penalty": factor * tokens / buffer}


def truncation(settings: RecipeSettings, section: str, top_p: float, top_k: int | None) -> Values:
    """Returns top-p and top-k. Either framework turns top-k off with null, -1 or 0."""
    top_k = top_k if top_k and top_k > 0 else None
    if section == "rollout" and top_p < 1 and not top_k:
        settings.differs("Top-p keeps no more tokens than the default of rollout.top_k allows.")
    return {f"{section}.top_p": float(top_p), f"{section}.top_k": top_k}
