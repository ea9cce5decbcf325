"""Real engines in FP8: refits leave the weights of the quantised checkpoint, and a run learns."""

import os
import subprocess
import sys
from typing import Any

import pytest
import torch
from safetensors.torch import load_file

from pitstop.concurrency import together
from pitstop.messages import GenerateRequest, SamplingParams
from pitstop.models.quantization import write_quantised
from pitstop.refit import Publisher
from tests.support.cluster import PYTHONS, Cluster
from tests.support.fp8 import ALIGNED, ALIGNED_EXPERTS, quantised_checkpoint
from tests.support.models import byte_tokenizer, logprobs_of, random_model, save_model
from tests.support.planted import verify
from tests.support.rig import PROMPT
from tests.support.runs import assert_learned, rows, train, write_project
from tests.support.tensors import assert_same_bits

pytestmark = pytest.mark.slow
SIZES = {"qwen3": ALIGNED, "qwen3_moe": ALIGNED_EXPERTS | {"num_experts": 8}}
SMALL = {  # so that several servers fit on a GPU, and start soon
    "vllm": {"enforce_eager": True, "kv_cache_memory_bytes": 2**28, "gpu_memory_utilization": 0.03, "max_num_seqs": 64},
    "sglang": {"max_total_tokens": 8192, "max_running_requests": 64},
}


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.all), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def steps_of(model):
    """Returns three versions of float32 weights, each a small step from the last."""
    versions, weights = [], model.state_dict()
    for _ in range(3):
        versions.append(weights := {name: each + 2e-5 * torch.randn_like(each) for name, each in weights.items()})
    return versions


@pytest.mark.parametrize("family", SIZES)
@pytest.mark.parametrize("backend", SMALL)
def test_three_refits_leave_the_weights_of_a_server_that_loaded_the_checkpoint(backend, family, device, tmp_path):
    sizes = SIZES[family] | {"initializer_range": 0.05}
    started_from, model = save_model(tmp_path / "other", family, seed=1, **sizes), random_model(family, **sizes)
    versions = steps_of(model)
    model.load_state_dict(versions[-1])
    model.bfloat16().save_pretrained(saved := tmp_path / "saved")
    byte_tokenizer().save_pretrained(saved)
    write_quantised(saved, checkpoint := tmp_path / "fp8")
    half = load_file(saved / "model.safetensors")
    assert_same_bits(load_file(checkpoint / "model.safetensors"), quantised_checkpoint(half))
    model.to(device, torch.float32)

    def post(replica, route, action):
        return cluster.run(cluster.clients[replica.name].call_json(route, {"action": action}, Any, 120))

    def checksums(replica):
        if backend == "vllm":
            return post(replica, "/weight_checker", "checksum")["checksums"]
        return post(replica, "/weights_checker", "raw_checksum")["ranks"][0]["checksums"]

    def greedy(replica):
        return cluster.run(replica.engine.generate(GenerateRequest(PROMPT, [0], SamplingParams(32, 0.0))))[0]

    spec = {"gpus": [0], "args": SMALL[backend]} if device == "cuda" else {"python": PYTHONS[backend]}
    with Cluster(tmp_path) as cluster:
        starting = [(started_from, "fp8"), (str(checkpoint), None)]
        refitted, loaded = cluster.run(
            together(cluster.replica(backend, path, dtype="bfloat16", quantization=q, **spec) for path, q in starting)
        )
        assert refitted.info.quantization == loaded.info.quantization == "fp8"
        expected, sent = checksums(loaded), {}
        assert any("weight_scale_inv" in name for name in expected)
        for delta in ("off", "on"):
            with Publisher(model, dtype=torch.bfloat16, quantization="fp8", delta=delta) as publisher:
                cluster.run(refitted.attach(publisher.address))
                for weights in versions:
                    model.load_state_dict(weights)
                    sent[delta] = cluster.run(refitted.refit(publisher.publish())).bytes
                    found = checksums(refitted)
                    wrong = [name for name in found | expected if found.get(name) != expected.get(name)]
                    assert bool(wrong) == (weights is not versions[-1]), wrong
        in_fp8 = sum(each.nbytes for each in quantised_checkpoint(half).values())
        print(f"{len(expected)} checksums are equal; of the checkpoint's {in_fp8} bytes, refits sent {sent} by delta")
        assert sent["off"] == pytest.approx(in_fp8, rel=1e-3) and 0 < sent["on"] < in_fp8 / 10
        assert list(greedy(refitted).tokens) == list(greedy(loaded).tokens)
        [sample] = cluster.run(refitted.engine.generate(GenerateRequest(PROMPT, [0], SamplingParams(64, 1.0))))
    gap = (logprobs_of(model, PROMPT, sample.tokens).cpu() - torch.tensor(sample.logprobs)).abs().mean().item()
    print(f"the gap is {gap:.3f}")
    assert gap < 0.2


@pytest.mark.parametrize(
    ("trainer", "backend", "settings"),
    [
        ("fsdp", "vllm", "cluster.colocate=true trainer.offload=true"),
        ("fsdp", "vllm", "trainer.lora_rank=16 trainer.lr=1e-2"),
        ("megatron", "sglang", "cluster.colocate=false"),
    ],
    ids=["colocated", "lora", "megatron"],
)
def test_a_run_learns(trainer, backend, settings, device, tmp_path):
    project = write_project(tmp_path, save_model(tmp_path / "model", "qwen3", **ALIGNED, initializer_range=0.05))
    overrides = [f"device={device}", "dtype=bfloat16", "engine.quantization=fp8", "trainer.lr=2e-3", *settings.split()]
    for role, name in (("trainer", trainer), ("engine", backend)):
        python = PYTHONS.get(name, sys.executable) if device == "cpu" else sys.executable
        overrides += [f"{role}.backend={name}", f"{role}.python={python}"]
    if device == "cuda":
        overrides += [f"engine.args.{key}={str(value).lower()}" for key, value in SMALL[backend].items()]
    result = train(project, *overrides)
    assert_learned(project, result, "cuda_ipc" if device == "cuda" else "shm", gap=3)
    print([(row["reward/mean"], round(row["logprob_gap/mean"], 3)) for row in rows(project, "metrics")])
    assert f"{backend} in FP8" in result.stdout and "importance weights up to 2" in result.stdout


FROM_THE_FACTORY = """
import sys, torch, transformers
from pitstop.api.vllm import PitstopTrainerInitInfo
from vllm.distributed.weight_transfer import HTTPVLLMWeightSyncClient, ModuleSource, WeightTransferTrainerFactory

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
info, client = PitstopTrainerInitInfo(rank=0, quantization="fp8"), HTTPVLLMWeightSyncClient(sys.argv[2])
WeightTransferTrainerFactory.trainer_init(info, client=client, source=ModuleSource(model)).send_weights()
"""


@pytest.mark.parametrize("device", ["cpu"], indirect=True)
@pytest.mark.all
def test_vllms_trainer_factory_refits_a_server_in_fp8(device, tmp_path):
    first, second = (save_model(tmp_path / str(seed), "qwen3", seed, **ALIGNED) for seed in (0, 1))
    with Cluster(tmp_path) as cluster:
        replica = cluster.run(cluster.replica("vllm", first, PYTHONS["vllm"], "bfloat16", quantization="fp8"))
        command = [PYTHONS["vllm"], "-c", FROM_THE_FACTORY, second, replica.url]
        subprocess.run(command, env=os.environ | {"PITSTOP_TOKEN": cluster.token}, check=True)
        assert verify(second, "--at", replica.url, token=cluster.token).code == 0
