import pytest

from pitstop.errors import InputError
from pitstop.launch.placement import place
from tests.support.cluster import config_for


def placed(gpus, ranks, replicas, tp):
    return place(
        config_for("m", device="cuda", trainer={"ranks": ranks}, engine={"replicas": replicas, "tp": tp}), gpus
    )


def gpus_of(groups):
    return [assignment.gpus for group in groups for assignment in group]


def test_processes_get_their_own_gpus_while_there_are_enough():
    placement = placed(8, ranks=4, replicas=2, tp=2)
    assert (gpus_of([placement.ranks]), gpus_of(placement.replicas)) == ([[0], [1], [2], [3]], [[4, 5], [6, 7]])
    assert placement.share(placement.replicas[0][0]) == 1


@pytest.mark.parametrize(
    ("gpus", "ranks", "replicas", "tp", "expected", "share"),
    [(1, 1, 1, 1, [[0]], 0.7 / 2), (1, 1, 2, 1, [[0], [0]], 0.7 / 3), (4, 3, 2, 2, [[0, 1], [2, 3]], 0.7 / 2)],
)
def test_replicas_share_gpus_when_there_are_too_few(gpus, ranks, replicas, tp, expected, share):
    placement = placed(gpus, ranks, replicas, tp)
    assert gpus_of(placement.replicas) == expected and placement.share(placement.replicas[0][0]) == share


def test_colocated_replicas_start_on_the_trainers_gpus_and_get_most_of_each_if_it_offloads():
    settings = {"trainer": {"ranks": 4, "offload": True}, "engine": {"replicas": 2, "tp": 2}}
    placement = place(config_for("m", device="cuda", cluster={"colocate": True}, **settings), 8)
    assert gpus_of(placement.replicas) == [[0, 1], [2, 3]] and 0.5 < placement.share(placement.replicas[0][0]) < 1


def test_two_trainer_ranks_never_share_a_gpu():
    with pytest.raises(InputError, match="needs 2 GPUs, and 1 can be seen"):
        placed(1, ranks=2, replicas=1, tp=1)


@pytest.mark.parametrize(("gpus", "expected", "share"), [(8, [[4, 5]], 1), (4, [[0, 1]], 0.7 / 2)])
def test_a_teacher_takes_the_gpus_that_are_left(gpus, expected, share):
    settings = {"trainer": {"ranks": 2}, "engine": {"replicas": 2}, "teacher": {"model": "t", "tp": 2}}
    placement = place(config_for("m", device="cuda", **settings), gpus)
    assert gpus_of(placement.teachers) == expected and placement.share(placement.teachers[0][0]) == share
