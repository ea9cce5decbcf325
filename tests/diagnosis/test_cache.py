"""The search for a stale cache, and for the cause of a run's logprob gap, on engines that are one table."""

import asyncio

import pytest

from pitstop.controller import gap_cause
from pitstop.diagnosis.cache import check_cache
from pitstop.diagnosis.findings import Outcome
from pitstop.errors import LogprobGapError, WorkerError
from pitstop.fleet.replica import Replica
from pitstop.messages import EngineInfo
from pitstop.models.same_model import config_of
from tests.controller.table import TOKENS, TableEngine, random_table
from tests.controller.test_train_step import MIXED, step

PROMPTS = [[1, 2, 3, 4, 5], [6, 7, 8, 9, 10]]


class Stale(TableEngine):
    """Samples some prompts, or all, from another table than it scores with."""

    def __init__(self, prompts=None):
        super().__init__(random_table())
        self._prompts, self._old = prompts, TableEngine(random_table(1))

    async def generate(self, request):
        stale = self._prompts is None or request.prompt.tolist() in self._prompts
        return await (self._old if stale else super()).generate(request)


class Updated(TableEngine):
    """Gets new weights after each sample, and does not change its version."""

    async def generate(self, request):
        samples = await super().generate(request)
        self.table = random_table(len(self.requests))
        return samples


def found(engine):
    return asyncio.run(check_cache(engine, PROMPTS, "yours", TOKENS, EngineInfo(1, "float32")))


def test_a_gap_on_known_prompts_is_a_stale_cache_and_one_on_all_prompts_is_not():
    assert found(TableEngine(random_table()))[:2] == ("cache", Outcome.SAME)
    assert "stale: on 1 of 2 prompts" in found(Stale(PROMPTS[1:])).text
    assert found(Stale())[:2] == ("sampling", Outcome.DIFFERS)


def test_an_update_between_sampling_and_scoring_is_not_taken_for_either():
    assert found(Updated(random_table()))[:2] == ("cache", Outcome.UNKNOWN)


@pytest.fixture
def failure(model_folder, monkeypatch):
    """Gives the error of a step on these engines, whose weights pass the readback."""

    async def read_back(*_):
        pass

    def failure(*engines):
        with pytest.raises(LogprobGapError, match="logprobs differ from the trainer's") as caught:
            step([MIXED] * len(engines), engines)
        return " ".join(str(caught.value).split())

    monkeypatch.setattr(gap_cause, "config_of", lambda _: config_of(model_folder()))
    monkeypatch.setattr(Replica, "read_back", read_back)
    return failure


def test_each_replica_that_fails_the_logprob_check_gets_its_own_cause(failure):
    said = failure(Stale([[0]]), TableEngine(random_table()), TableEngine(random_table(5)))
    first, second = said.split("engine-2's")
    assert "The cause: it has the right weights, and a stale cache" in first and "engine-1" not in said
    assert "The cause: it computes another model" in second


def test_an_examination_that_fails_or_hangs_or_cannot_begin_hides_nothing(failure, monkeypatch):
    async def refuse(_):
        raise WorkerError("it will not score")

    monkeypatch.setattr(gap_cause, "DEADLINE_S", 0.05)
    engine = TableEngine(random_table(5))
    for engine.score, words in [(refuse, "it will not score"), (lambda _: asyncio.sleep(100), "given up after 0.05 s")]:
        said = failure(engine)
        assert words in said and "The cause was not found" in said
    monkeypatch.setattr(Replica, "released", True)
    assert "cluster.colocate=false" in failure(engine)
