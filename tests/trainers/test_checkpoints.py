"""Checkpoints of real FSDP2 and Megatron ranks, through the calls that a controller makes."""

import asyncio
import itertools
import json
import math
import os
import pickle
import random
import shutil

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pitstop.errors import WorkerError
from pitstop.messages import LossSpec
from pitstop.trainers.messages import OptimStep
from pitstop.trajectory import Example, Sample, Trajectory
from tests.support.cluster import PYTHONS, Cluster, config_for
from tests.support.models import VOCABULARY, load
from tests.support.tensors import assert_same_bits

pytestmark = pytest.mark.slow
LR = 3e-3
VERSIONS = itertools.count()
PPO = {"name": "ppo", "kl": 0.1}  # so there are a value model and a reference too
CASES = {  # a family, a dtype, the trainer's settings, the layout that writes, and other layouts that read
    "fsdp": ("llama", "float32", {"offload": True}, {"ranks": 2}, [{"ranks": 3}]),
    "fsdp-lora": ("llama", "float32", {"lora_rank": 1, "offload": True}, {"ranks": 2}, [{"ranks": 1}]),
    "fsdp-half-experts": ("qwen3_moe", "bfloat16", {}, {"ranks": 1}, []),
    "megatron": ("llama", "float32", {"backend": "megatron", "offload": True}, {"pp": 2}, [{"tp": 2}, {"ranks": 3}]),
    "megatron-half-experts": ("qwen3_moe", "bfloat16", {"backend": "megatron"}, {"ep": 2}, [{"ranks": 1}]),
}


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


def start(cluster, model, dtype="float32", algorithm=PPO, **trainer):
    trainer |= {"python": PYTHONS.get(trainer.get("backend")), "weight_decay": 0.1, "timeout_s": 120}
    return cluster.run(cluster.trainer(config_for(model, dtype=dtype, algorithm=algorithm, trainer=trainer)))


def examples_of(step):
    draws, examples = random.Random(step), []
    for _ in range(4):
        prompt, tokens = ([draws.randrange(VOCABULARY) for _ in range(6)] for _ in range(2))
        advantages, returns = ([draws.gauss(0, 1) for _ in tokens] for _ in range(2))
        trajectory = Trajectory.of(prompt, Sample.of(tokens, [0.0] * 6, [0] * 6))
        examples.append(Example([trajectory], 1 / 24, advantages, returns=returns))
    return examples


async def train(ranks, *steps, roles=("policy", "value")):
    for step in steps:
        for role in roles:
            await ranks.forward_backward(examples_of(step), LossSpec(), role)
            assert await ranks.optim_step(LR, role) > 0
        await ranks.publish(next(VERSIONS))  # which offloads


async def skip_an_update(ranks):
    """One example overflows, so of several data-parallel ranks only one meets it."""
    first, *others = examples_of(9)
    for role in ("policy", "value"):
        huge = msgspec.structs.replace(first, advantages=np.full(6, 1e60), returns=np.full(6, 1e60))
        await ranks.forward_backward([huge, *others], LossSpec(), role)
        assert math.isnan(await ranks.optim_step(LR, role))


async def outputs(ranks, roles=("policy", "value", "reference")):
    return {role: torch.tensor(np.stack(await ranks.forward(examples_of(0), role))) for role in roles}


def weights_in(folder):
    return {
        f"{file.relative_to(folder)}/{name}": tensor
        for file in folder.rglob("*.safetensors")
        for name, tensor in load_file(file).items()
    }


@pytest.mark.parametrize("case", CASES)
def test_a_restored_trainer_skips_an_update_and_goes_on_as_if_never_interrupted(case, cluster, model_folder, tmp_path):
    family, dtype, settings, layout, others = CASES[case]
    run, model, checkpoint = cluster.run, model_folder(family), tmp_path / "checkpoint"
    first = start(cluster, model, dtype, **settings, **layout)
    original = run(outputs(first))
    run(train(first, 1, 2))
    run(first.save(tmp_path / "saved"))
    run(first.checkpoint(checkpoint))
    run(train(first, 3, 4))
    run(first.checkpointed())
    run(first.save(tmp_path / "end"))
    expected = run(outputs(first))

    assert_same_bits(weights_in(checkpoint / "model"), weights_in(tmp_path / "saved"))
    config = json.loads((checkpoint / "model/config.json").read_text())
    assert (config["dtype"], config["architectures"]) == (dtype, [type(plain := load(checkpoint / "model")).__name__])
    assert (plain.lm_head.weight is plain.model.embed_tokens.weight) == (family == "llama")
    assert (checkpoint / "model/adapter").exists() == ("lora_rank" in settings)
    assert torch.equal(expected["reference"], original["reference"])

    for reader in (layout, *others):
        restored = start(cluster, model, dtype, **settings, **reader)
        run(restored.restore(checkpoint))
        run(skip_an_update(restored))
        run(restored.save(tmp_path / "restored"))
        assert_same_bits(weights_in(tmp_path / "restored"), weights_in(tmp_path / "saved"))
        run(train(restored, 3, 4))
        if reader is layout:
            run(restored.save(tmp_path / "again"))
            assert_same_bits(weights_in(tmp_path / "again"), weights_in(tmp_path / "end"))
            assert_same_bits(run(outputs(restored)), expected)
        else:
            for role, actual in run(outputs(restored)).items():
                assert (actual - expected[role]).abs().mean() < (1e-4 if dtype == "float32" else 0.05), role


@pytest.mark.parametrize("backend", ["fsdp", "megatron"])
def test_the_trainer_goes_on_through_writes_that_stall_or_fail_and_folders_that_do_not_fit(
    backend, cluster, model_folder, tmp_path
):
    run, policy = cluster.run, ["policy"]
    ranks = start(cluster, model_folder(), algorithm={}, backend=backend, ranks=2)
    run(ranks.checkpoint(untrained := tmp_path / "untrained"))
    run(train(ranks, 1, roles=policy))
    run(ranks.checkpointed())
    expected = run(outputs(ranks, policy))

    async def work_while_the_write_stalls(pipe):
        pipe.parent.mkdir(parents=True)
        os.mkfifo(pipe)  # opening it waits for a reader
        await ranks.checkpoint(pipe.parents[1])
        waiting = asyncio.ensure_future(ranks.checkpointed())
        await ranks.forward_backward(examples_of(2), LossSpec())
        updates = [
            client.call("/optim_step", OptimStep(LR, "policy"), float, 120) for client in cluster.clients.values()
        ]
        busy = asyncio.ensure_future(updates[0])  # until the other rank joins it
        await ranks.ping()
        await ranks.ping()
        assert not busy.done()
        await asyncio.gather(busy, updates[1])
        assert not waiting.done()
        await asyncio.to_thread(pipe.read_bytes)
        with pytest.raises(WorkerError, match="rank 1"):
            await waiting

    run(work_while_the_write_stalls(tmp_path / "stalled/trainer/__1_0.distcp"))

    for number, file in enumerate(["trainer/__0_0.distcp", "trainer/__1_0.distcp", "model/config.json"]):
        (link := tmp_path / f"full-{number}" / file).parent.mkdir(parents=True)
        link.symlink_to("/dev/full")
        run(ranks.checkpoint(link.parents[1]))
        with pytest.raises(WorkerError, match="No space left"):
            run(ranks.checkpointed())
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked/model").touch()  # rank 0 fails while the other has weights to send it
    run(ranks.checkpoint(tmp_path / "blocked"))
    with pytest.raises(WorkerError, match=r"rank 0: .*File exists"):
        run(ranks.checkpointed())

    with pytest.raises(WorkerError, match=r"cannot restore .*missing.*No such file"):
        run(ranks.restore(tmp_path / "missing"))
    index = shutil.copytree(untrained, tmp_path / "foreign") / "trainer/.metadata"
    metadata = pickle.loads(index.read_bytes())
    del metadata.state_dict_metadata[next(name for name in metadata.state_dict_metadata if "exp_avg/" in name)]
    for content, message in [(metadata, "another model.*policy/exp_avg/"), (print, "refers to builtins.print")]:
        index.write_bytes(pickle.dumps(content))
        with pytest.raises(WorkerError, match=message):
            run(ranks.restore(index.parents[1]))

    run(ranks.checkpoint(tmp_path / "whole"))
    run(ranks.checkpointed())
    run(ranks.restore(untrained))
    run(train(ranks, 1, roles=policy))
    assert_same_bits(run(outputs(ranks, policy)), expected)
