"""Checks of `pitstop.connect` on two real ranks, for `ranks.run_cases`."""

import time

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pitstop
from pitstop.refit import Publisher
from tests.support.models import random_model
from tests.support.ranks import serve_cases


def every_rank_hears_of_a_refusal(url):
    with Publisher(DistributedDataParallel(random_model(rms_norm_eps=0.5))) as publisher:
        with pytest.raises(pitstop.ServersError, match="rms_norm_eps") as error:
            pitstop.connect(url, publisher)
        assert list(error.value.failures) == [url]
        with pytest.raises(pitstop.PitstopError, match="write it as http://host:port"):
            pitstop.connect("nowhere", publisher)


def no_rank_waits_for_a_first_that_has_gone(url):
    with Publisher(random_model()) as publisher, pitstop.connect(url, publisher) as servers:
        if dist.get_rank():
            with pytest.raises(pitstop.PitstopError, match="publisher rank 0"):
                servers.refit(publisher.publish())


def a_rank_that_does_not_publish_is_named(url):
    with Publisher(random_model()) as publisher, pitstop.connect(url, publisher, timeout_s=3) as servers:
        if dist.get_rank() == 0:
            publisher.publish()
        with pytest.raises(pitstop.PitstopError, match=r"publisher rank 1.*every rank must publish"):
            servers.refit(1)


def the_first_rank_may_connect_alone(url):
    with Publisher(DistributedDataParallel(random_model(seed=8))) as publisher:
        if dist.get_rank() == 0:
            with pitstop.connect(url, publisher) as servers:
                servers.refit(publisher.publish())
        else:
            publisher.publish()
        dist.barrier()


def no_rank_changes_a_streamed_model_early(url):
    model = random_model(seed=9)
    with Publisher(model, mode="streamed") as publisher, pitstop.connect(url, publisher) as servers:
        version = publisher.publish()
        time.sleep(0.3 if dist.get_rank() == 0 else 0)
        assert servers.refit(version).servers[url].mode == "streamed"
        for parameter in model.parameters():
            parameter.data.zero_()


CHECKS = [
    every_rank_hears_of_a_refusal,
    no_rank_waits_for_a_first_that_has_gone,
    a_rank_that_does_not_publish_is_named,
    the_first_rank_may_connect_alone,
    no_rank_changes_a_streamed_model_early,
]

if __name__ == "__main__":
    serve_cases(lambda folder, device, url: globals()[folder.name](url))
