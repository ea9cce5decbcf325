import asyncio

import psutil
import pytest

from pitstop.errors import UnreachableError
from pitstop.rpc import Empty
from tests.support.cluster import Cluster, config_for

pytestmark = pytest.mark.slow


def rank_process(rank, folder):
    def is_it(process):
        command = " ".join(process.cmdline())
        return "keeper.py" not in command and str(folder) in command and f'"rank":{rank},' in command

    return next(filter(is_it, psutil.Process().children(recursive=True)))


def test_a_rank_answers_health_checks_only_while_it_reaches_the_others(tmp_path, model_folder):
    with Cluster(tmp_path) as cluster:
        config = config_for(model_folder(), trainer={"ranks": 2}, cluster={"patience_s": 1})
        trainer = cluster.run(cluster.trainer(config))
        cluster.run(trainer.ping())

        (other := rank_process(1, tmp_path)).suspend()
        cluster.run(asyncio.sleep(1))
        with pytest.raises(UnreachableError, match="did not answer"):
            cluster.run(trainer._clients[0].call("/ping", Empty(), Empty, 1))
        other.resume()
        cluster.run(trainer.ping())
