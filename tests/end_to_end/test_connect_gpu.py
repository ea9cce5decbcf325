"""Training scripts on a GPU refit vLLM and SGLang on it, under load."""

import asyncio
import os
import sys

import pytest

from pitstop.concurrency import together
from pitstop.messages import GenerateRequest, SamplingParams
from tests.support.cluster import Cluster
from tests.support.fp8 import ALIGNED
from tests.support.models import save_model
from tests.support.rig import SMALL_ON_GPU
from tests.support.scripts import Script

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
REQUEST = GenerateRequest(list(range(40, 110)), [0, 1], SamplingParams(max_tokens=24))


async def sampled_during(script, replicas):
    running = asyncio.ensure_future(asyncio.to_thread(script.run))

    async def ask(engine):
        samples = []
        while not running.done():
            if (script.out / "1").exists():  # its first refit is next
                samples += await engine.generate(REQUEST)
            await asyncio.sleep(0.05)
        return samples + await engine.generate(REQUEST)

    samples = await together(ask(replica.engine) for replica in replicas)
    await running
    return samples


def test_connect_and_vllms_factory_refit_from_the_gpu(tmp_path):
    model = save_model(tmp_path / "model", "qwen3", **ALIGNED, initializer_range=0.04)
    spec = {"python": sys.executable, "dtype": "bfloat16", "gpus": [0]}
    with Cluster(tmp_path) as cluster:
        starting = (cluster.replica(name, model, args=SMALL_ON_GPU[name], **spec) for name in ("vllm", "sglang"))
        both, env = cluster.run(together(starting)), os.environ | {"PITSTOP_TOKEN": cluster.token}
        # No script has the number of the last one's last version.
        for replicas, steps, options in [
            (both, 4, []),
            (both[:1], 3, ["--factory"]),
            (both, 2, ["--mode=streamed", "--in-flight=keep"]),
        ]:
            urls = [replica.url for replica in replicas]
            script = Script(model, tmp_path / str(steps), urls, 1, steps, [*options, "--device=cuda"], env)
            for samples in cluster.run(sampled_during(script, replicas)):
                script.check(samples, REQUEST, spanning=steps > 2, tolerance=0.2)
            print(options, script.lines)
