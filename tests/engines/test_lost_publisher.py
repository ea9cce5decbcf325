"""A publisher is killed during a `cuda_ipc` refit, while the engine generates and has the publisher's memory mapped."""

import asyncio
import collections
import itertools
import multiprocessing
import time
from contextlib import contextmanager
from typing import Any

import pytest
import torch
from safetensors.torch import load_file

from pitstop.errors import WorkerError
from pitstop.messages import GenerateRequest, SamplingParams, ScoreRequest
from pitstop.refit import Publisher, RefitError
from pitstop.refit.publisher.server import stage_replica
from tests.support.cluster import Cluster
from tests.support.models import load, logprobs_of, save_model

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
SIZES = {"hidden_size": 1024, "intermediate_size": 8192, "num_hidden_layers": 4, "initializer_range": 0.03}
PROMPT = list(range(40, 60))
BEFORE = None  # in place of a delay: the publisher is gone, and its memory in other hands, before the phase starts
KILLS = list(itertools.product(["staged", "streamed"], ["stage", "commit"], [BEFORE, 0, 0.002, 0.04]))
PROCESSES = multiprocessing.get_context("forkserver")


def publish(pipe, folder, mode, version):
    weights = {name: tensor.bfloat16() for name, tensor in load_file(f"{folder}/model.safetensors", "cuda").items()}
    with Publisher(weights, "cuda_ipc", mode=mode, bucket_mb=1) as publisher:
        pipe.send(publisher.address)
        pipe.recv()
        pipe.send(publisher.publish(version))
        time.sleep(600)


class Victim:
    """An engine, and two models for it to serve by turns."""

    def __init__(self, cluster, backend, folders):
        self.run, self._folders, self._backend = cluster.run, folders, backend
        args = {"max_total_tokens": 4096} if backend == "sglang" else {}
        self.replica = self.run(cluster.replica(backend, folders[0], dtype="bfloat16", gpus=[0], args=args))
        self._client, self._models = cluster.clients[self.replica.name], [load(each).cuda() for each in folders]

    @contextmanager
    def offered(self, mode, version):
        ours, theirs = PROCESSES.Pipe()
        publisher = PROCESSES.Process(target=publish, args=(theirs, self._folders[version % 2], mode, version))
        publisher.start()
        theirs.close()
        try:
            self.run(self.replica.attach(address := ours.recv()))
            ours.send("publish")
            ours.recv()
            yield publisher, address
        finally:
            publisher.kill()
            publisher.join()

    def refit(self, version):
        with self.offered("staged", version):
            self.run(self.replica.refit(version))

    def fingerprint(self):
        """Equal only for the very same weights."""
        if self._backend == "sglang":
            reply = self.run(self._client.call_json("/weights_checker", {"action": "checksum"}, Any, 60))
            return [rank["checksums"] for rank in reply["ranks"]]
        return self.run(self.replica.engine.score(ScoreRequest(PROMPT, [list(range(259))])))[0].tolist()

    async def ask(self, tokens):
        return asyncio.ensure_future(
            self.replica.engine.generate(GenerateRequest(PROMPT, [1, 2], SamplingParams(tokens, 1.0)))
        )

    @torch.no_grad()
    def versions_of(self, asked):
        """Those that label its tokens, each of which must have come from that version."""
        self.run(asyncio.wait([asked], timeout=120))
        for sample in asked.result():
            expected = [logprobs_of(model, PROMPT, sample.tokens).tolist() for model in self._models]
            for place, (version, logprob) in enumerate(zip(sample.versions, sample.logprobs, strict=True)):
                assert logprob == pytest.approx(expected[version % 2][place], abs=0.2)
        return {version for sample in asked.result() for version in sample.versions}

    async def refit_and_kill(self, publisher, address, version, phase, delay):
        """Returns whether the engine says that it is torn."""

        async def killing(during, call):
            if during == phase and delay is BEFORE:
                publisher.kill()
                publisher.join()
                torch.full((torch.cuda.mem_get_info()[0] // 2,), 255, dtype=torch.uint8, device="cuda")
                torch.cuda.empty_cache()
            elif during == phase:
                asyncio.get_running_loop().call_later(delay, publisher.kill)
            await call

        try:
            await killing("stage", stage_replica(address, self.replica.name, 1, version, 20))
            await killing("commit", self.replica.engine.commit(version, 20))
        except (RefitError, WorkerError) as error:
            return "only partly written" in str(error)
        return False


@pytest.mark.parametrize("backend", ["builtin", "sglang"])
def test_the_engine_is_left_whole_or_out_of_service_and_the_next_publisher_mends_it(backend, tmp_path):
    PROCESSES.set_forkserver_preload([__name__])
    folders = [save_model(tmp_path / str(seed), seed=seed, tie_word_embeddings=False, **SIZES) for seed in (0, 1)]
    with Cluster(tmp_path) as cluster:
        victim, whole, outcomes = Victim(cluster, backend, folders), [], collections.Counter()
        for served in (0, 1):
            victim.refit(served)
            whole.append(victim.fingerprint())
        assert whole[0] != whole[1]

        for mode, phase, delay in KILLS:
            with victim.offered(mode, new := served + 1) as (publisher, address):
                across = victim.run(victim.ask(200))
                torn = victim.run(victim.refit_and_kill(publisher, address, new, phase, delay))
            after = victim.run(victim.ask(2))
            if torn:
                assert not victim.run(asyncio.wait([after], timeout=3))[0]
                victim.refit(new)
            [served] = victim.versions_of(after)
            assert served == new or (served == new - 1 and not torn)
            assert victim.versions_of(across) <= {new - 1, served} and victim.fingerprint() == whole[served % 2]
            outcomes[mode, "out of service" if torn else "new" if served == new else "old"] += 1

    print(backend, dict(outcomes))
    assert {outcome for mode, outcome in outcomes if mode == "staged"} == {"old", "new"}
    assert outcomes["streamed", "out of service"] and outcomes["streamed", "old"]
