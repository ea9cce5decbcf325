"""Generates the quickstart's batch with the built-in engine's scheduler and with transformers' two ways.

python benchmarks/generation.py
"""

import statistics
import time

import torch
import transformers

from pitstop.engines.builtin.runner import TransformersRunner
from pitstop.engines.serving.args import Args
from pitstop.engines.serving.scheduler import Scheduler
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.models.huggingface import download_model, load_model

PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 4, 8, 22, 16


def builtin(model, prompts):
    scheduler = Scheduler(TransformersRunner(model), Args())
    for prompt in prompts.tolist():
        scheduler.add(GenerateRequest(prompt, list(range(SAMPLES)), SamplingParams(NEW_TOKENS, 1.0)))
    while scheduler.busy:
        scheduler.step()


def generate(model, prompts):
    rows = prompts.repeat_interleave(SAMPLES, 0)
    model.generate(rows, max_new_tokens=NEW_TOKENS, min_new_tokens=NEW_TOKENS, do_sample=True, top_k=0)


def continuous_batching(model, prompts):
    model.generate_batch(
        prompts.repeat_interleave(SAMPLES, 0).tolist(),
        generation_config=transformers.GenerationConfig(
            max_new_tokens=NEW_TOKENS, do_sample=True, top_k=0, eos_token_id=-1
        ),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            page_size=16, num_blocks=256, max_batch_tokens=1024, return_logprobs=True
        ),
        progress_bar=False,
    )


def main():
    transformers.logging.set_verbosity_error()
    model = load_model(download_model("HuggingFaceTB/SmolLM2-135M-Instruct"), "float32")
    prompts = torch.randint(1000, (PROMPTS, PROMPT_TOKENS), generator=torch.Generator().manual_seed(0))
    for way in (builtin, generate, continuous_batching):
        seconds = []
        for _ in range(4):
            began = time.perf_counter()
            way(model, prompts)
            seconds.append(time.perf_counter() - began)
        print(f"{way.__name__:<20} {statistics.median(seconds[1:]):.1f} s")


if __name__ == "__main__":
    main()
