"""The requests of benchmarks.step in vLLM's offline `LLM`, which has the whole GPU and no server or trainer.

python -m benchmarks.peers.vllm_alone CONFIG OUT DEVICE STEPS PROMPT_TOKENS

It writes metrics.jsonl with Pitstop's names. The first step is a short one, to warm up. Each step is taken without
logprobs, which is the fastest that vLLM gives, and again with them, as training needs.
"""

import json
import random
import sys
import time
import tomllib
from pathlib import Path

from vllm import LLM, SamplingParams

WARM_UP_TOKENS = 32
# None of these limits the batch. They are those of Pitstop's server, so that vLLM compiles once for both.
ON_GPU = {"max_num_seqs": 512, "max_num_batched_tokens": 8192, "max_model_len": 1536, "enable_sleep_mode": True}
ON_CPU = {  # what the rig in tests/rigs/vllm needs
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kv_cache_memory_bytes": 256 << 20,
    "block_size": 32,
}


def main():
    config, out, device = tomllib.loads(Path(sys.argv[1]).read_text()), Path(sys.argv[2]), sys.argv[3]
    (steps, prompt_tokens), rollout = map(int, sys.argv[4:]), config["rollout"]
    llm = LLM(
        config["model"],
        dtype="bfloat16",
        skip_tokenizer_init=True,
        generation_config="vllm",
        logprobs_mode="processed_logprobs",
        **(ON_GPU if device == "cuda" else ON_CPU),
    )
    out.mkdir()
    draws = random.Random(0)
    for step in range(1, steps + 1):
        tokens = rollout["max_tokens"] if step > 1 else min(WARM_UP_TOKENS, rollout["max_tokens"])
        row = {"step": step}
        for suffix, logprobs in (("", None), ("_with_logprobs", 0)):
            ids = [draws.choices(range(256), k=prompt_tokens) for _ in range(rollout["prompts"])]
            params = SamplingParams(
                n=rollout["samples"], max_tokens=tokens, logprobs=logprobs, flat_logprobs=True, detokenize=False
            )
            began = time.perf_counter()
            replies = llm.generate([{"prompt_token_ids": each} for each in ids], params, use_tqdm=False)
            row[f"time/generation{suffix}"] = seconds = time.perf_counter() - began
            sampled = sum(len(sample.token_ids) for reply in replies for sample in reply.outputs)
            row[f"tokens/generated_per_s{suffix}"] = sampled / seconds
        with (out / "metrics.jsonl").open("a") as file:
            print(json.dumps(row), file=file)


if __name__ == "__main__":
    main()
