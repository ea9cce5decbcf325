"""vLLM in FP8 beside vLLM in bfloat16: the refit, generation speed and the logprob gap, on one set of random weights.

Run it with a Python that has vLLM. tests/end_to_end/test_fp8.py compares the refitted weights with a loaded checkpoint.
"""

import time

import torch
import transformers

from benchmarks.refits.engines import DEVICE, GPU, _cluster
from benchmarks.refits.models import config_of
from benchmarks.refits.results import repeated, row, timed
from pitstop.concurrency import together
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher
from pitstop.refit.layout.boxes import Box
from pitstop.refit.layout.shards import Shard
from pitstop.trainers.dither import dither
from tests.support.models import logprobs_of

FORMATS = {"bfloat16": None, "FP8": "fp8"}
SAMPLES, PROMPT_TOKENS, NEW_TOKENS, LR = 8, 256, 128, 1e-6
BATCHES = (8, 64, 256)
ON_A_GPU = {
    "kv_cache_memory_bytes": 6 << 30,  # which holds the largest batch
    "gpu_memory_utilization": 0.1,  # vLLM only checks that so much is free
    "max_num_seqs": BATCHES[-1],
    "max_num_batched_tokens": 8192,
    # Compiling takes minutes.
    "compilation_config": {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": list(BATCHES)},
}


def start_servers(cluster, folder):
    """Returns a replica for each format."""
    args = {"load_format": "dummy", "max_model_len": 512} | (ON_A_GPU if GPU else {})
    spec = {"dtype": "bfloat16", "gpus": [0] if GPU else [], "args": args}
    starting = (cluster.replica("vllm", folder, quantization=each, **spec) for each in FORMATS.values())
    return dict(zip(FORMATS, cluster.run(together(starting)), strict=True))


def refit(cluster, replica, publisher):
    began = time.perf_counter()
    version = publisher.publish()
    blocked = time.perf_counter() - began
    done = cluster.run(replica.refit(version))
    whole = time.perf_counter() - began - done.verify_s
    return {"stall": done.stall_s, "blocked": blocked, "whole": whole, "sent": done.bytes}


def generate(cluster, replica, model, batch, new_tokens):
    """Returns each of some new prompts with its samples."""
    prompts = torch.randint(model.config.vocab_size, (batch // SAMPLES, PROMPT_TOKENS)).tolist()
    requests = [GenerateRequest(prompt, list(range(SAMPLES)), SamplingParams(new_tokens, 1.0)) for prompt in prompts]
    return list(zip(prompts, cluster.run(together(map(replica.engine.generate, requests))), strict=True))


def generation_rows(cluster, replica, name, model, tiny):
    new_tokens = 4 if tiny else NEW_TOKENS
    [(prompt, samples)] = generate(cluster, replica, model, SAMPLES, new_tokens)
    gaps = [logprobs_of(model, prompt, each.tokens).cpu() - torch.tensor(each.logprobs) for each in samples]
    yield row(f"{name}, beside transformers in bfloat16", [{"gap": torch.cat(gaps).abs().mean().item()}])
    for batch in BATCHES[:1] if tiny else BATCHES:
        generate(cluster, replica, model, batch, 4)
        seconds = [timed(lambda n=batch: generate(cluster, replica, model, n, new_tokens)) for _ in range(3)]
        yield row(f"{name}, {batch} samples", [{"speed": batch * new_tokens / each} for each in seconds])


def step(model):
    """Moves every master weight by the learning rate, as Adam's first step does."""
    for name, weight in model.named_parameters():
        dither([Shard(name, Box.whole(weight.shape), master := weight.float())], weight.dtype)
        weight.copy_(master.add_(torch.randn_like(master).sign_(), alpha=LR))


def fp8(options):
    config = config_of("Qwen3-8B", options.tiny)
    with _cluster() as (folder, cluster):
        config.save_pretrained(folder)
        replicas = start_servers(cluster, folder)
        with torch.device(DEVICE):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
        for name, replica in replicas.items():
            with Publisher(model, quantization=FORMATS[name]) as publisher:
                cluster.run(replica.attach(publisher.address))
                trials = repeated(lambda to=replica, of=publisher: refit(cluster, to, of), options.repeats)
                yield row(f"{name}, dense, over {publisher.transport}", trials)
                yield from generation_rows(cluster, replica, name, model, options.tiny)
                if name != "FP8":  # deltas need its room
                    cluster.run(replica.process.stop())
        with Publisher(model, quantization="fp8", delta="on") as publisher:
            cluster.run(replica.attach(publisher.address))
            refit(cluster, replica, publisher)
            step(model)
            yield row(f"FP8, by delta after a step at {LR:g}", [refit(cluster, replica, publisher)])
