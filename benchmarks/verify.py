"""What `pitstop verify` costs, and what its comparisons of logprobs miss.

    python -m benchmarks.verify cost [--engine vllm] [--model Qwen3-1.7B] [--tiny]
    python -m benchmarks.verify misses

`cost` saves a random model of those shapes, serves it in bfloat16, and times the reading of its live weights, for which
generation stands still, and the whole comparison. `misses` changes the weights of a real model in vLLM without
flushing its cache, and asks whether the logprobs show the change, and whether the check of the cache does.
"""

import argparse
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.refits.models import CONFIGS, config_of, shapes_of
from pitstop.diagnosis.cache import check_cache, uncached_logprobs
from pitstop.diagnosis.checkpoint import Checkpoint
from pitstop.diagnosis.examination import Examination
from pitstop.diagnosis.findings import table
from pitstop.diagnosis.logprobs import compare_logprobs, reference_of, sample_tokens
from pitstop.diagnosis.prompts import usual_prompts
from pitstop.diagnosis.weights import WeightComparison
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.models.huggingface import download_model, load_model
from tests.support.cluster import PYTHONS, Cluster

REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LESSON = "A farmer has 12 cows and buys 30 more, so she has 42 cows. She sells half of them, and 21 are left."
ON_GPU = {
    "vllm": {"enforce_eager": True, "gpu_memory_utilization": 0.1, "kv_cache_memory_bytes": 1 << 29},
    "sglang": {"max_total_tokens": 4096, "disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True},
}


def start(cluster, engine, model):
    on_gpu = torch.cuda.is_available()
    spec = {"gpus": [0], "args": ON_GPU.get(engine, {})} if on_gpu else {}
    python = sys.executable if on_gpu else PYTHONS.get(engine)
    return cluster.run(cluster.replica(engine, str(model), python, "bfloat16", context=1024, **spec))


def cost(cluster, folder, engine, config):
    config.save_pretrained(folder)
    tensors = {name: torch.randn(shape).mul_(0.02).bfloat16() for name, shape in shapes_of(config).items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    print(f"{engine}: {len(tensors)} tensors, {sum(each.nbytes for each in tensors.values()) / 1e9:.2f} GB")
    del tensors
    replica, checkpoint = start(cluster, engine, folder), Checkpoint(str(folder))

    def seconds(call):
        began = time.perf_counter()
        return cluster.run(call), time.perf_counter() - began

    request = checkpoint.expected_of(replica.info).request
    first, *later = (seconds(replica.engine.inspect(request, 120))[1] for _ in range(6))
    print(f"reading the live weights: {first:.3f} s at first, and then {statistics.median(later):.3f} s")
    report, whole = seconds(Examination(checkpoint, cluster.session, cluster.token, 120).of(replica.url))
    print(f"the whole comparison: {whole:.1f} s\n{table(report.findings)}")


def changes(checkpoint):
    """Yields a description of each change, and the tensors after it."""
    stored, name = checkpoint.tensors, "model.layers.15.mlp.down_proj.weight"
    yield "None", stored
    yield "One weight set to 0", stored | {name: stored[name].index_put((torch.tensor(0),) * 2, stored[name][0, 0] * 0)}
    yield "One row of that matrix set to 0", stored | {name: stored[name].index_fill(0, torch.tensor(0), 0)}
    yield "The whole matrix set to 0", stored | {name: torch.zeros_like(stored[name])}
    model, tokens = load_model(str(checkpoint.folder), "float32"), torch.tensor([checkpoint.tokenizer.encode(LESSON)])
    model(tokens, labels=tokens).loss.backward()
    for lr in (1e-6, 1e-5, 1e-4, 1e-3):  # Adam's first step is the gradient's sign
        moved = {name: (each - lr * each.grad.sign()).detach().bfloat16() for name, each in model.named_parameters()}
        yield f"One step of Adam at lr {lr:g}", moved


def misses(cluster, folder):
    checkpoint = Checkpoint(download_model(REAL))
    replica = start(cluster, "vllm", checkpoint.folder)
    engine, expected, prompts = replica.engine, checkpoint.expected_of(replica.info), usual_prompts(checkpoint)
    reference = reference_of(checkpoint, tuple(sample_tokens(checkpoint)))
    shutil.copy(checkpoint.folder / "config.json", folder)

    def post(route, **body):
        cluster.run(cluster.clients[replica.name].call_json(route, body, object, 120))

    def load(path):
        post("/collective_rpc", method="reload_weights", kwargs={"weights_path": str(path)})

    print(f"the limit on the mean gap is {reference.limit('bfloat16'):.3f}")
    for change, tensors in changes(checkpoint):
        load(checkpoint.folder)
        post("/reset_prefix_cache")
        cluster.run(engine.generate(GenerateRequest(prompts[0], [0], SamplingParams(1))))
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        load(folder)
        weights = WeightComparison(expected, cluster.run(engine.inspect(expected.request, 120)).ranks).finding()
        served = cluster.run(uncached_logprobs(engine, reference.tokens))
        cache = cluster.run(check_cache(engine, prompts, "a chat", checkpoint.vocabulary, replica.info))
        print(
            f"{change}\n{table([weights._replace(details=()), compare_logprobs(reference, served, 'bfloat16'), cache])}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", choices=["cost", "misses"])
    parser.add_argument("--engine", default="vllm")
    parser.add_argument("--model", default="Qwen3-1.7B", choices=list(CONFIGS))
    parser.add_argument("--tiny", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Cluster(scratch) as cluster:
        if given.case == "cost":
            cost(cluster, Path(scratch), given.engine, config_of(given.model, given.tiny))
        else:
            misses(cluster, Path(scratch))


if __name__ == "__main__":
    main()
