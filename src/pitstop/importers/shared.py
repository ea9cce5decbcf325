"""Holds the conversions that both frameworks need."""

import math
from collections.abc import Sequence

from pitstop.config.load import absolute_if_path
from pitstop.importers.rules import Settings, Values

KEEP_ALL = 1_000_000  # as keep_checkpoints
NO_CAP = 1e9  # as algorithm.importance_cap
# `auto` is bfloat16 on a GPU, and lets a rehearsal on a CPU run in float32, which is several times faster there.
DTYPES = {"bfloat16": "auto", "bf16": "auto", "float16": "float16", "fp16": "float16", "float32": "float32"}
DECAY_ON_MEGATRON = "Weight decay also applies to norms and biases, which Megatron's own optimizer spares."

# Why settings of these kinds are irrelevant
MEMORY = "the memory plan chooses micro-batches, recomputation, offload and the size of the KV cache"
KERNELS = "Pitstop chooses its kernels, and how it packs batches and schedules requests"
LAYOUT = "these only divide the same computation between GPUs; `pitstop check` says whether Pitstop's layout fits"
ROUNDING = "these change only rounding; Pitstop keeps master weights and optimizer state in float32"
STORAGE = "Pitstop loads Hugging Face folders, and has its own checkpoints and refits"
LOGGING = "these only profile or log; the run's folder has its metrics and samples"
SEED = "one seed serves the whole run"


def longer_context(settings: Settings, key: str) -> None:
    if context := settings[key]:
        settings.differs(f"The context is the model's own. If that is below {context}, raise it in its config.json.")


def path(key: str, value: object) -> str:
    """Returns a path from the current folder, since a config's own paths are relative to its file."""
    return absolute_if_path(key, str(value))


def model(name: object, tokenizer: object) -> Values:
    other = None if tokenizer in (None, name) else path("tokenizer", tokenizer)
    return {"model": path("model", name), "tokenizer": other}


def mini_batches(settings: Settings, keys: Sequence[str], batch: int, mini_batch: int) -> int:
    if mini_batch < 1 or batch % mini_batch:
        settings.refuse(keys, f"a batch of {batch} does not divide into mini-batches of {mini_batch}")
        return 1
    return batch // mini_batch


def megatron_layout(settings: Settings, keys: Sequence[str], ranks: int, tp: int, pp: int, ep: int) -> Values:
    """Returns the trainer's layout. Pitstop splits each expert over the tensor-parallel ranks, so it needs less EP."""
    if ranks % (tp * pp):
        settings.refuse(keys, f"the trainer's {ranks} GPUs are not a multiple of TP x PP = {tp * pp}")
    fitting = math.gcd(ep, max(1, ranks // (tp * pp)))
    if fitting != ep:
        settings.differs(f"Expert parallelism is {fitting} and not {ep}, since each expert is also split by TP = {tp}.")
    return {"trainer.tp": tp, "trainer.pp": pp, "trainer.ep": fitting}


def replicas(settings: Settings, keys: Sequence[str], gpus: int, tp: int) -> int:
    if gpus < tp or gpus % tp:
        settings.refuse(keys, f"{gpus} GPUs do not divide into servers of {tp} each")
    return max(1, gpus // tp)


def overlong_penalty(max_tokens: int, length: int, buffer: int, factor: float) -> Values:
    """Returns a penalty that starts at `length - buffer` tokens and reaches `factor` at `length`."""
    tokens = max_tokens - (length - buffer)
    if tokens <= 0 or not factor:
        return {"algorithm.overlong_tokens": 0}
    return {"algorithm.overlong_tokens": tokens, "algorithm.overlong_penalty": factor * tokens / buffer}


def truncation(settings: Settings, section: str, top_p: float, top_k: int | None) -> Values:
    """Returns top-p and top-k. Either framework turns top-k off with null, -1 or 0."""
    top_k = top_k if top_k and top_k > 0 else None
    if section == "rollout" and top_p < 1 and not top_k:
        settings.differs("Top-p keeps no more tokens than the default of rollout.top_k allows.")
    return {f"{section}.top_p": float(top_p), f"{section}.top_k": top_k}
