"""The generation time that a refit costs a busy server: Pitstop's two modes, and the engine's own route.

Batches with refits alternate with batches without, and `lost` is the difference for each refit. The trainer's side is
on the same GPU, so all that it does there counts too. Run a case with a Python that has its engine.
"""

import asyncio
import functools
import os
import random
import statistics
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from benchmarks.refits.engines import DEVICE, DTYPE, GPU, Server, SGLang, _cluster, prepare_for_sglang
from benchmarks.refits.models import config_of, shapes_of
from benchmarks.refits.results import repeated, row, timed
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher

PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = (16, 4, 1024, 256) if GPU else (2, 4, 128, 64)
REFITS = 5  # in one batch; one that recomputes gets a batch to itself, or the next would cut that work short
IDLE_REPEATS = 7
GREEDY = GenerateRequest([5], [0], SamplingParams(4, 0))
VLLM_ARGS = {
    "load_format": "dummy",
    "max_model_len": 1536,
    "max_num_seqs": 64,
    "worker_extension_cls": "benchmarks.peers.vllm_ipc.BothBackends",
}
if GPU:  # CUDA graphs without compilation, which would take minutes
    VLLM_ARGS["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
PACKED_MB = [0, 2048, 16384]


class Batch:
    """Times batches of groups whose prompts the server has already read."""

    def __init__(self, server, vocabulary):
        self._server, self._vocabulary, self._draws = server, vocabulary, random.Random(0)
        self.plain = []
        self._time(self._prompts(), 8)  # which compiles kernels

    def without_refits(self):
        self.plain.append(self._time(self._prompts(), NEW_TOKENS))
        print(f"    a batch without refits took {self.plain[-1]:.3f} s", flush=True)

    def with_refits(self, name, refit, count):
        """Returns the batch's seconds, and the measures of each refit. They fall within its first two thirds."""
        trials = []

        def meanwhile():
            for _ in range(count):
                self._server.run(asyncio.sleep(self.plain[-1] / (2 * count)))
                trials.append(refit())

        seconds = self._time(self._prompts(), NEW_TOKENS, meanwhile)
        print(f"    with {count} x {name}: {seconds:.3f} s", flush=True)
        return seconds, trials

    def _prompts(self):
        prompts = [self._draws.choices(range(3, self._vocabulary), k=PROMPT_TOKENS) for _ in range(PROMPTS)]
        self._server.run(self._generate(prompts, 1, 1))
        return prompts

    def _time(self, prompts, tokens, meanwhile=lambda: None):
        async def start():
            return asyncio.ensure_future(self._generate(prompts, SAMPLES, tokens))

        async def finish():
            return await generating

        generating = self._server.run(start())
        meanwhile()
        if generating.done():
            print("    the next batch ended before its last refit, so it shows too little", flush=True)
        return self._server.run(finish())

    async def _generate(self, prompts, samples, tokens):
        began, params = time.perf_counter(), SamplingParams(tokens, 1.0)
        requests = [GenerateRequest(prompt, list(range(samples)), params) for prompt in prompts]
        await asyncio.gather(*map(self._server.replica.engine.generate, requests))
        return time.perf_counter() - began


def _pitstop(server, publisher, in_flight):
    server.replica.in_flight, began = in_flight, time.perf_counter()
    version = publisher.publish()
    blocked = time.perf_counter() - began
    done = server.run(server.replica.refit(version))
    return {"blocked": blocked, "stage": done.stage_s, "stall": done.stall_s, "verify": done.verify_s}


def _answer(server):
    [sample] = server.run(server.replica.engine.generate(GREEDY))
    return sample.tokens.tolist(), sample.logprobs.tolist()


def _compare(server, weights, vocabulary, own_routes, options):
    """`own_routes` maps a name to a context manager, which gives a function that makes one of the engine's updates."""

    @contextmanager
    def own(name):
        with own_routes[name]() as update:
            yield lambda: {"stall": timed(update)}

    idle = {}
    for name in own_routes:
        with own(name) as refit:
            idle[name] = row(f"idle: {name}", repeated(refit, 3))
        yield idle[name]
        torch.cuda.empty_cache()
    best = sorted(idle, key=lambda name: idle[name]["stall"][0])[:1]
    theirs = _answer(server)
    batch, found = Batch(server, vocabulary), {}

    def under_load(routes):
        for _ in range(options.repeats):
            batch.without_refits()
            for name, (route, count) in routes.items():
                with route() as refit:
                    found.setdefault(name, []).append(batch.with_refits(name, refit, count))

    # An 80 GB card has no room for the buffers of both routes, so the engine's own goes first.
    under_load({name: (functools.partial(own, name), REFITS) for name in best})
    torch.cuda.empty_cache()

    with Publisher(weights) as publisher:
        server.replica.timeout_s = 300
        server.run(server.replica.attach(publisher.address))
        modes = {mode: functools.partial(_pitstop, server, publisher, mode) for mode in ("keep", "recompute")}
        for mode, refit in modes.items():
            yield row(f"idle: Pitstop, {mode}", repeated(refit, IDLE_REPEATS))
        ours = _answer(server)

        under_load(
            {
                "Pitstop, keep": (functools.partial(nullcontext, modes["keep"]), REFITS),
                "Pitstop, recompute": (functools.partial(nullcontext, modes["recompute"]), 1),
                "Pitstop's publish alone": (lambda: nullcontext(lambda: {"blocked": timed(publisher.publish)}), REFITS),
            }
        )

    yield row("no refit", [{"batch": seconds} for seconds in batch.plain])
    plain = statistics.median(batch.plain)
    for name, batches in found.items():
        yield row(name, [each | {"lost": (seconds - plain) / len(some)} for seconds, some in batches for each in some])
    # Pitstop has read its weights back, so this shows that the other route wrote the same.
    assert ours == theirs or not own_routes, (ours, theirs)


@contextmanager
def _served(kind, backend, options, **args):
    config = config_of("Qwen3-8B", options.tiny)
    with _cluster() as (folder, cluster):
        config.save_pretrained(folder)
        server = kind(cluster, backend, folder, **args)
        weights = {
            name: torch.empty(shape, dtype=getattr(torch, DTYPE), device=DEVICE).normal_(0, 0.02)
            for name, shape in shapes_of(config).items()
        }
        yield cluster, server, weights, config.vocab_size


def vllm(options):
    from benchmarks.peers.vllm_ipc import Sender

    @contextmanager
    def ipc(packed_mb):
        server.post("/collective_rpc", method="switch_backend")
        yield Sender(server.replica.url, cluster.token, weights, packed_mb).send
        server.post("/collective_rpc", method="switch_backend")

    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"  # its handles travel as pickles
    os.environ["PYTHONPATH"] = f"{Path(__file__).parents[2]}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")
    sizes = {"kv_cache_memory_bytes": (256 if options.tiny else 6144) << 20, "gpu_memory_utilization": 0.1}
    with _served(Server, "vllm", options, **VLLM_ARGS, **sizes) as (cluster, server, weights, vocabulary):
        own_routes = {
            f"vLLM's IPC, {f'packed in {size} MiB' if size else 'unpacked'}": functools.partial(ipc, size)
            for size in ([0, 64] if options.tiny else PACKED_MB)
        }
        yield from _compare(server, weights, vocabulary, own_routes if GPU else {}, options)


def sglang(options):
    prepare_for_sglang()
    os.environ["SGLANG_RIG_OVERLAP"] = "1"
    args = {"load_format": "dummy", "context_length": 1536, "max_total_tokens": 49152, "max_running_requests": 64}
    with _served(SGLang, "sglang", options, **args) as (_, server, weights, vocabulary):
        own_routes = {"SGLang's one bucket, in place": lambda: nullcontext(lambda: server.in_place(weights))}
        yield from _compare(server, weights, vocabulary, own_routes, options)
