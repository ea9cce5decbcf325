"""Real servers: SGLang beside its own tensor buckets, and the built-in engine. They use a GPU if there is one.

Run the SGLang cases with a Python that has SGLang. Before each route is timed the server is scrambled, and afterwards
SGLang's own checksum must be the same for every route. A stall is timed from the client, HTTP included.
"""

import base64
import re
import tempfile
import time
from contextlib import contextmanager
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import transformers

from benchmarks.refits.models import config_of, shapes_of
from benchmarks.refits.results import floor, repeated, row, timed
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.refit import Publisher
from tests.support.cluster import Cluster
from tests.support.models import logprobs_of

STOCK_BUCKET_MB = [16384, 8192, 4096, 2048, 512]
GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", "bfloat16") if GPU else ("cpu", "float32")
REQUEST = GenerateRequest([5, 6, 7], [0], SamplingParams(4, 1.0))


class Server:
    """Runs one engine replica, and times Pitstop's refits of it."""

    def __init__(self, cluster, backend, folder, **args):
        self.run = cluster.run
        self.replica = self.run(cluster.replica(backend, folder, dtype=DTYPE, gpus=[0] if GPU else [], args=args))
        self._client = cluster.clients[self.replica.name]
        self._log = cluster.logs / f"{self.replica.name}.log"

    def last_pause(self):
        """Returns the scheduler's own measure of its last pause, which only SGLang's GPU rig logs."""
        time.sleep(0.02)  # SGLang answers `continue_generation` before its scheduler has read it
        pauses = re.findall(r"the scheduler was paused for (\S+) s", self._log.read_text())
        return {"paused": float(pauses[-1])} if pauses else {}

    def post(self, route, **body):
        return self.run(self._client.call_json(route, body, Any, 300))

    def pitstop(self, weights, repeats):
        self.replica.timeout_s, nbytes = 300, []

        def refit():
            began = time.perf_counter()
            version = publisher.publish()
            blocked = time.perf_counter() - began
            done = self.run(self.replica.refit(version))
            whole = time.perf_counter() - began - done.verify_s
            nbytes.append(_in_use())
            times = {"stall": done.stall_s, "blocked": blocked, "whole": whole, "verify": done.verify_s}
            return times | {"sent": done.bytes} | self.last_pause()

        before = _in_use()
        with Publisher(weights) as publisher:
            attach = timed(lambda: self.run(self.replica.attach(publisher.address)))
            trials = repeated(refit, repeats)
        return row(f"Pitstop, over {publisher.transport}", trials, attach=attach, memory=max(nbytes) - before)


class SGLang(Server):
    """Also times SGLang's own weight update, and reads its checksums."""

    def paused(self, update, mode="retract"):
        self.post("/pause_generation", mode=mode)
        self.post("/begin_weight_update")
        update()
        self.post("/end_weight_update")
        self.post("/continue_generation", torch_empty_cache=False)

    def scramble(self):
        self.post("/weights_checker", action="reset_tensors")
        return self.checksum()

    def checksum(self):
        return [rank["checksums"] for rank in self.post("/weights_checker", action="checksum")["ranks"]]

    def send(self, shared, flush):
        self.post(
            "/update_weights_from_tensor",
            serialized_named_tensors=[base64.b64encode(ForkingPickler.dumps(shared)).decode()],
            load_format="flattened_bucket",
            flush_cache=flush,
        )

    def in_place(self, weights):
        """Sends one bucket, which is flattened before the pause. Running requests keep their cache."""
        shared = _flattened(list(weights.items()))
        self.paused(lambda: self.send(shared, flush=False), "in_place")

    def stock(self, weights, bucket_mb, repeats):
        """Times the route that RL frameworks use on one host: flatten a bucket, share it by IPC, post its handle."""
        buckets, size = [[]], 0
        for name, tensor in weights.items():
            if size and size + tensor.nbytes > bucket_mb << 20:
                buckets.append([])
                size = 0
            buckets[-1].append((name, tensor))
            size += tensor.nbytes

        def update():
            for tensors in buckets:
                self.send(_flattened(tensors), flush=tensors is buckets[-1])

        def refit():
            seconds = timed(lambda: self.paused(update))
            return {"stall": seconds, "blocked": seconds, "whole": seconds, "sent": _size(weights)} | self.last_pause()

        torch.cuda.empty_cache()
        before, trials = _in_use(), repeated(refit, repeats)
        return row(f"SGLang's buckets of {bucket_mb} MiB", trials, memory=_in_use() - before)


def _flattened(tensors):
    from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

    bucket = FlattenedTensorBucket(named_tensors=tensors)
    return {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}


def _in_use():
    """Returns the bytes of GPU memory that all processes use."""
    free, total = torch.cuda.mem_get_info() if GPU else (0, 0)
    return total - free


def _size(weights):
    return sum(tensor.nbytes for tensor in weights.values())


@contextmanager
def _cluster():
    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        yield folder, cluster
    torch.cuda.empty_cache()


def _floor(weights, repeats):
    found = floor(_size(weights), DEVICE, repeats)
    torch.cuda.empty_cache()
    return found


def prepare_for_sglang():
    """Lets this process share tensors with SGLang's."""
    from sglang.srt.plugins import load_plugins
    from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

    load_plugins()
    if GPU:
        monkey_patch_torch_reductions()
    else:
        torch.multiprocessing.set_sharing_strategy("file_system")


def _sglang(model, options):
    prepare_for_sglang()
    config, repeats = config_of(model, options.tiny), options.repeats
    with _cluster() as (folder, cluster):
        config.save_pretrained(folder)
        server = SGLang(cluster, "sglang", folder, load_format="dummy", max_total_tokens=16384)
        weights = {
            name: torch.empty(shape, dtype=getattr(torch, DTYPE), device=DEVICE).normal_(0, 0.02)
            for name, shape in shapes_of(config).items()
        }
        print(f"  {model}: {len(weights)} tensors, {_size(weights) / 1e9:.2f} GB")
        yield _floor(weights, repeats)
        empty = repeated(lambda: {"stall": timed(lambda: server.paused(lambda: None))} | server.last_pause(), repeats)
        yield row("SGLang's calls, with no weights", empty)

        scrambled = server.scramble()
        yield server.pitstop(weights, repeats)
        expected = server.checksum()
        assert expected != scrambled
        for bucket_mb in STOCK_BUCKET_MB:
            assert server.scramble() != expected
            found = server.stock(weights, bucket_mb, repeats)
            assert server.checksum() == expected
            yield found


def sglang_dense(options):
    return _sglang("Qwen3-8B", options)


def sglang_experts(options):
    return _sglang("Qwen3-30B-A3B, 12 layers", options)


def builtin(options):
    with torch.device(DEVICE):
        config = config_of("Qwen3-8B", options.tiny)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, DTYPE)).requires_grad_(False)
    yield _floor(model.state_dict(), options.repeats)
    with _cluster() as (folder, cluster):
        model.save_pretrained(folder)
        server = Server(cluster, "builtin", folder)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.02)
        found = server.pitstop(model, options.repeats)
        [sample] = server.run(server.replica.engine.generate(REQUEST))
        # Other weights would give these tokens logprobs that are lower by 1 or more.
        assert (
            logprobs_of(model, REQUEST.prompt, sample.tokens).cpu() - torch.tensor(sample.logprobs)
        ).abs().max() < 0.3
        yield found
