import numpy as np
import pytest
import torch

from pitstop.config.schema import TrainerConfig
from pitstop.messages import TrainerSpec
from pitstop.models.flops import ModelFlops
from pitstop.trainers import usage
from pitstop.trainers.lora_targets import adapter_of
from pitstop.trajectory import Sample, Trajectory
from tests.support.cluster import config_for
from tests.support.models import random_model

GROUP = [Trajectory.of([1, 2, 3, 4], Sample.of(tokens, [0.0] * 3, [0] * 3)) for tokens in ([5, 6, 7], [8, 9, 7])]


@pytest.fixture
def model(tmp_path):
    (config := random_model().config).save_pretrained(tmp_path)
    return config


def meter_for(folder, shared=True, device="cpu", **trainer):
    config = config_for(str(folder), trainer=trainer)
    spec = TrainerSpec(config=config, model=str(folder), rank=0, gpu=None, rendezvous="", host="")
    return usage.UsageMeter(spec, torch.device(device), shared)


def test_entropies_count_until_the_first_update_of_a_step(tmp_path, model):
    meter = meter_for(tmp_path)
    for _ in range(2):
        meter.add_entropies(np.array([1, np.nan, 2]))
        meter.updated = True
        meter.add_entropies(np.array([4.0]))
        assert meter.take().entropy == (3, 2)


@pytest.mark.parametrize(("shared", "common"), [(True, 4), (False, 0)])
def test_each_pass_counts_what_it_computed(tmp_path, model, monkeypatch, shared, common):
    monkeypatch.setattr(usage, "_peak_by_gpu", lambda _: {"a GPU": 1e12})
    meter, work = meter_for(tmp_path, shared, lora_rank=2), ([6, 6], [0, common])
    meter.add([GROUP, [], GROUP], "policy", backward=True)  # micro-batches share nothing with each other
    meter.add([GROUP], "reference", backward=False)
    meter.add([GROUP], "value", backward=True)
    adapter = adapter_of(TrainerConfig(lora_rank=2), model)
    plain, adapted, used = ModelFlops.of(model), ModelFlops.of(model, adapter), meter.take()
    assert used.tokens == 2 * (12 - common) and used.peak_flops == {"a GPU": 1e12}
    assert used.flops == 2 * adapted.training(*work, 6) + plain.forward(*work, 6) + plain.training(*work, 0)
    assert meter.take().flops == 0


def test_a_model_that_cannot_be_counted_still_has_its_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(usage, "_peak_by_gpu", lambda _: {"a GPU": 1e12})
    meter = meter_for(tmp_path)  # it has no config
    meter.add([GROUP], "policy", backward=True)
    assert meter.take() == usage.Usage(tokens=8)


@pytest.mark.gpu
def test_the_peak_of_memory_is_that_since_the_last_call(tmp_path, model):
    meter = meter_for(tmp_path, device="cuda:0")
    torch.empty(2**30, dtype=torch.uint8, device="cuda:0")
    torch.cuda.empty_cache()
    assert meter.take().peak_bytes >= 2**30 + meter.take().peak_bytes
