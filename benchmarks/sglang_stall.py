"""How long a refit pauses SGLang: Pitstop beside SGLang's own tensor buckets, on one server in one run.

    python -m benchmarks.sglang_stall [--shapes qwen3-8b] [--repeats 7]

Run it from the repository's root, with a Python that has SGLang and Pitstop. The weights are random. Before each route
is timed the server is scrambled, and afterwards SGLang's own checksum must be the same for every route.
"""

import argparse
import base64
import statistics
import tempfile
import time
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
import transformers
from sglang.srt.plugins import load_plugins

from pitstop.loop.fleet import Fleet
from pitstop.protocols import GenerateRequest
from pitstop.refit import Publisher
from tests.support.cluster import Cluster

SHAPES = {
    "qwen3-8b": {
        "vocab_size": 151936,
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "tiny": {
        "vocab_size": 1024,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
}
STOCK_BUCKET_MB = [512, 2048, 4096, 8192]
GPU = torch.cuda.is_available()


def timed(function):
    if GPU:
        torch.cuda.synchronize()
    began = time.perf_counter()
    function()
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter() - began


def show(label, seconds):
    times = [1e3 * value for value in seconds]
    print(f"{label:<52} {statistics.median(times):7.1f} ms  ({min(times):.1f} to {max(times):.1f})", flush=True)


class Server:
    def __init__(self, cluster, folder, dtype):
        args = {"load_format": "dummy", "max_total_tokens": 16384}
        self.run = cluster.run
        self.replica = self.run(cluster.replica("sglang", folder, dtype=dtype, gpus=[0] * GPU, args=args))
        self._client = cluster.clients[self.replica.name]

    def post(self, route, **body):
        return self.run(self._client.call(route, body, Any, 300))

    def paused(self, update):
        self.post("/pause_generation", mode="retract")
        self.post("/begin_weight_update")
        update()
        self.post("/end_weight_update")
        self.post("/continue_generation", torch_empty_cache=False)

    def scramble(self):
        self.post("/weights_checker", action="reset_tensors")
        return self.checksum()

    def checksum(self):
        return [rank["checksums"] for rank in self.post("/weights_checker", action="checksum")["ranks"]]

    def send_buckets(self, weights, bucket_mb):
        """The route that RL frameworks use on one host: flatten a bucket, share it by IPC, and post its handle."""
        from sglang.srt.weight_sync.tensor_bucket import FlattenedTensorBucket

        buckets, size = [[]], 0
        for name, tensor in weights.items():
            if size and size + tensor.nbytes > bucket_mb << 20:
                buckets.append([])
                size = 0
            buckets[-1].append((name, tensor))
            size += tensor.nbytes
        for tensors in buckets:
            bucket = FlattenedTensorBucket(named_tensors=tensors)
            shared = {"flattened_tensor": bucket.get_flattened_tensor(), "metadata": bucket.get_metadata()}
            self.post(
                "/update_weights_from_tensor",
                serialized_named_tensors=[base64.b64encode(ForkingPickler.dumps(shared)).decode()],
                load_format="flattened_bucket",
                flush_cache=tensors is buckets[-1],
            )


def random_weights(config, dtype):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    options = {"dtype": getattr(torch, dtype), "device": "cuda" if GPU else "cpu"}
    return {name: torch.empty(tensor.shape, **options).normal_(0, 0.02) for name, tensor in model.state_dict().items()}


def measure_floor(nbytes, repeats):
    source, target = torch.zeros(2, nbytes, dtype=torch.uint8, device="cuda" if GPU else "cpu")
    show("one flat copy (the floor)", [timed(lambda: target.copy_(source)) for _ in range(repeats + 1)][1:])


def measure_pitstop(server, weights, repeats):
    fleet = Fleet([server.replica], timeout_s=300)
    with Publisher(weights) as publisher:
        show("Pitstop: attach, once", [timed(lambda: server.run(fleet.attach(publisher.address)))])
        publishes, refits = [], []
        for _ in range(repeats + 1):
            publishes.append(timed(publisher.publish))
            refits.append(server.run(fleet.refit(publisher.version)))
        del publishes[0], refits[0]
        show("Pitstop: publish, with digests (not paused)", publishes)
        show("Pitstop: stage and verify (not paused)", [refit.stage_s for refit in refits])
        show(f"Pitstop: pause to resume, over {publisher.transport}", [refit.stall_s for refit in refits])


def measure_stock(server, weights, bucket_mb, repeats):
    times = [timed(lambda: server.paused(lambda: server.send_buckets(weights, bucket_mb))) for _ in range(repeats + 1)]
    show(f"stock: pause to resume, buckets of {bucket_mb} MiB", times[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", choices=SHAPES, default="qwen3-8b")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    load_plugins()
    dtype = "bfloat16" if GPU else "float32"
    config = transformers.Qwen3Config(architectures=["Qwen3ForCausalLM"], eos_token_id=2, **SHAPES[options.shapes])

    with tempfile.TemporaryDirectory() as folder, Cluster(folder) as cluster:
        config.save_pretrained(folder)
        server = Server(cluster, folder, dtype)
        weights = random_weights(config, dtype)
        nbytes = sum(tensor.nbytes for tensor in weights.values())
        device = torch.cuda.get_device_name() if GPU else "CPU"
        print(f"{options.shapes}: {len(weights)} tensors, {nbytes / 1e9:.2f} GB; {device}, torch {torch.__version__}")
        print(f"median and range of {options.repeats}, after one to warm up")
        measure_floor(nbytes, options.repeats)
        torch.cuda.empty_cache()
        show("an update with no weights", [timed(lambda: server.paused(lambda: None)) for _ in range(options.repeats)])

        scrambled = server.scramble()
        measure_pitstop(server, weights, options.repeats)
        expected = server.checksum()
        assert expected != scrambled
        [sample] = server.run(server.replica.engine.generate(GenerateRequest([5, 6, 7], [0], 4, 1.0)))
        assert set(sample.versions) == {options.repeats + 1}

        if GPU:
            from sglang.srt.utils.patch_torch import monkey_patch_torch_reductions

            monkey_patch_torch_reductions()
        else:
            torch.multiprocessing.set_sharing_strategy("file_system")
        for bucket_mb in STOCK_BUCKET_MB:
            assert server.scramble() != expected
            measure_stock(server, weights, bucket_mb, options.repeats)
            assert server.checksum() == expected
            torch.cuda.empty_cache()
        print("SGLang's checksum is the same after every route")


if __name__ == "__main__":
    main()
