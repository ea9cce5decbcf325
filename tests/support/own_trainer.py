"""Someone else's training script, which refits running servers by Pitstop's public names alone.

It saves each version under `out`, and prints a line of JSON for each thing that happens on each rank.
"""

import argparse
import functools
import json
import math
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


def say(**fields):
    os.write(1, f"\nsaid {json.dumps(fields)}\n".encode())


def said(output):
    return [json.loads(line.removeprefix("said ")) for line in output.splitlines() if line.startswith("said ")]


def steps(model, given, rank):
    """Yields after each update. The last one leaves a NaN on the last rank alone."""
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for step in range(1, given.steps + 1):
        tokens = torch.randint(250, (2, 16), device=given.device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        whole = {name: each.full_tensor() if given.ranks > 1 else each for name, each in model.state_dict().items()}
        if rank == 0:
            model.save_pretrained(given.out / str(step), state_dict={k: v.cpu().clone() for k, v in whole.items()})
        yield
        time.sleep(0.3)  # for the servers' clients to sample from this version
    if rank == given.ranks - 1:
        weight = model.model.norm.weight.data
        (weight.to_local() if given.ranks > 1 else weight)[0] = math.nan
    yield


def through_connect(model, given, rank):
    import pitstop
    from pitstop.refit import Publisher

    with (
        Publisher(model, mode=given.mode) as publisher,
        pitstop.connect(given.urls, publisher, in_flight=given.in_flight) as servers,
    ):
        for _ in steps(model, given, rank):
            try:
                refit = servers.refit(publisher.publish())
                say(rank=rank, version=refit.version, bytes=refit.bytes, stall_s=refit.stall_s)
            except pitstop.PitstopError as error:
                say(rank=rank, error=str(error))


def through_the_factory(model, given, rank):
    import requests
    from vllm.distributed.weight_transfer import (
        HTTPVLLMWeightSyncClient,
        ModuleSource,
        ParamMeta,
        WeightSource,
        WeightTransferTrainerFactory,
    )

    from pitstop import PitstopError
    from pitstop.api.vllm import PitstopTrainerInitInfo

    def post(route):
        if rank == 0:
            headers = {"Authorization": f"Bearer {os.environ.get('PITSTOP_TOKEN')}"}
            requests.post(given.urls[0] + route, headers=headers, timeout=120).raise_for_status()

    class Whole(WeightSource):
        """Yields only whole tensors, in float64, and all in one buffer."""

        def __init__(self, factor=1.0):
            self.factor = factor

        @functools.cached_property
        def metadata(self):
            return [ParamMeta(name, torch.float64, each.shape) for name, each in model.named_parameters()]

        def iter_full(self):
            buffer = torch.empty(max(each.numel() for each in model.parameters()), dtype=torch.float64)
            for name, each in ModuleSource(model).iter_full():
                yield name, buffer[: each.numel()].view(each.shape).copy_(each.detach()).mul_(self.factor)

    def start(source, **options):
        client = HTTPVLLMWeightSyncClient(given.urls[0])
        info = PitstopTrainerInitInfo(rank=rank, **options)
        return WeightTransferTrainerFactory.trainer_init(info, client=client, source=source)

    other = transformers.AutoConfig.from_pretrained(given.model, rms_norm_eps=0.5)
    for refused in (lambda: start(ModuleSource(model), config=other), lambda: start(Whole(1e39)).send_weights()):
        try:
            refused()
        except PitstopError as error:
            say(rank=rank, error=str(error))
    engine = start(Whole() if given.whole else ModuleSource(model))
    for version, _ in enumerate(steps(model, given, rank), 1):
        try:
            if version == 1:
                engine.stage()
            post("/pause?mode=keep")
            engine.send_weights()
            say(rank=rank, version=version)
        except PitstopError as error:
            say(rank=rank, error=str(error))
        post("/resume")
    engine.shutdown()


def train(rank, given):
    torch.set_num_threads(1)
    model = transformers.AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32).to(given.device)
    if given.ranks > 1:
        dist.init_process_group("gloo", f"file://{given.out}/meeting", rank=rank, world_size=given.ranks)
        fully_shard(model, mesh=init_device_mesh(given.device, (given.ranks,)))
    (through_the_factory if given.factory else through_connect)(model, given, rank)
    if given.ranks > 1:
        dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("out", type=Path)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--factory", action="store_true")
    parser.add_argument("--whole", action="store_true", help="gives the factory a source without shards")
    for name, default in {"steps": 2, "ranks": 1, "mode": "staged", "in-flight": "recompute", "device": "cpu"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    given = parser.parse_args()
    given.out.mkdir(exist_ok=True)
    if given.ranks == 1:
        train(0, given)
    else:
        torch.multiprocessing.start_processes(train, (given,), given.ranks, start_method="fork")


if __name__ == "__main__":
    main()
