import asyncio
from types import SimpleNamespace

import pytest

from pitstop.errors import WorkerError
from pitstop.fleet.trainer_group import TrainerGroup, TrainerLostError


@pytest.mark.parametrize("stuck", [False, True])
def test_one_ranks_error_is_a_lost_trainer_only_if_another_is_stuck(stuck, monkeypatch):
    monkeypatch.setattr("pitstop.fleet.trainer_group.GRACE_S", 0.01)
    stopped = []

    async def ping():
        await asyncio.sleep(60 if stuck else 0)

    async def stop():
        stopped.append(True)

    async def give_up():
        raise WorkerError("a rank is still inside an earlier call")

    process = SimpleNamespace(failure=lambda: asyncio.sleep(60), stop=stop)
    with pytest.raises(WorkerError, match="has not answered" if stuck else "earlier call") as error:
        asyncio.run(TrainerGroup(SimpleNamespace(ping=ping), process, 0.3).watching(give_up()))
    assert isinstance(error.value, TrainerLostError) == bool(stopped) == stuck
