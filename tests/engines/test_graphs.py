"""The built-in engine's CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from pitstop.engines.builtin import graphs
from pitstop.engines.builtin.runner import TransformersRunner
from pitstop.engines.serving.args import Args
from pitstop.engines.serving.scheduler import Scheduler
from pitstop.refit import Receiver
from pitstop.refit.conformance import Subject
from pitstop.refit.transports import Settings
from pitstop.refit.transports.cuda_ipc import CudaIpc
from tests.engines.test_builtin import assert_sampled_from, drain, request, watch_inputs
from tests.support.models import random_model

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda")


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe"])
def test_graphs_do_most_steps_and_follow_new_weights_a_growing_cache_and_a_release(family, monkeypatch):
    monkeypatch.setattr(graphs, "MAX_GRAPHS", 2)
    runner = TransformersRunner(model := random_model(family).to("cuda", torch.bfloat16))
    scheduler, calls = Scheduler(runner, Args()), watch_inputs(model)
    for seed, rows in enumerate([3, 3, 11, 11]):
        scheduler.retract()
        model.load_state_dict(random_model(family, seed).state_dict())
        sequences = scheduler.add(request(100, range(rows), 170)) + scheduler.add(request(7, range(2), 60))
        calls.clear()
        drain(scheduler)
        assert len(calls) < 12
        assert_sampled_from(model, sequences, mean_gap=0.08)
        if seed == 2:
            runner.release()


def test_a_model_that_waits_for_the_gpu_goes_without_graphs_and_says_so(caplog):
    model = random_model(rope_parameters={"rope_type": "dynamic", "factor": 2.0}).cuda()
    scheduler = Scheduler(TransformersRunner(model), Args())
    sequences = scheduler.add(request())
    drain(scheduler)
    assert "without CUDA graphs" in caplog.text
    assert_sampled_from(model, sequences)


def assert_recorded_around(interruption):
    counter = torch.zeros((), device=DEVICE)

    def step(_):
        counter.add_(1)
        if torch.cuda.is_current_stream_capturing():
            interruption()
        counter.add_(2)

    replayed = graphs.Graphs(step, DEVICE)
    for _ in range(3):
        replayed("key")
    assert counter.item() == 9


@pytest.mark.parametrize(("transport", "delta"), [("cuda_ipc", "off"), ("shm", "off"), ("nixl", "on")])
def test_another_thread_can_attach_stage_and_close_while_a_graph_is_recorded(transport, delta):
    subject = Subject(transport, "cuda")

    def follow():
        torch.cuda.set_stream(torch.cuda.Stream())
        with Receiver(target := subject.weights(100), publisher.address) as receiver:
            for seed in (1, 1001):
                publisher.publish(seed)
                receiver.stage()
                receiver.commit()
                subject.expect(target, seed)

    with subject.publisher(delta=delta) as publisher, ThreadPoolExecutor(1) as thread:
        assert_recorded_around(lambda: thread.submit(follow).result())


def test_the_recording_thread_can_free_a_snapshot():
    regions = [CudaIpc(Settings("127.0.0.1")).allocate(1 << 20, DEVICE)]
    assert_recorded_around(regions.clear)
