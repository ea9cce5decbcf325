import pytest

from pitstop.errors import InputError
from pitstop.launch.placement import place, this_machine
from pitstop.protocols import Claim, Node
from tests.support.cluster import config_for

NODES = [Node("head", 8, 0), Node("a", 32, 4), Node("b", 32, 4)]


def on_gpus(nodes=NODES, **settings):
    return place(config_for("unused", device="cuda", **settings), nodes)


def where(assignments):
    return [(assignment.node.address, assignment.gpus) for assignment in assignments]


def on_this_machine(gpus, ranks, replicas, tp):
    return on_gpus([this_machine(gpus)], trainer={"ranks": ranks}, engine={"replicas": replicas, "tp": tp})


def gpus_of(groups):
    return [assignment.gpus for group in groups for assignment in group]


def test_processes_get_their_own_gpus_while_there_are_enough():
    placement = on_this_machine(8, ranks=4, replicas=2, tp=2)
    assert (gpus_of([placement.ranks]), gpus_of(placement.replicas)) == ([[0], [1], [2], [3]], [[4, 5], [6, 7]])
    assert not placement.overlaps


@pytest.mark.parametrize(
    ("gpus", "ranks", "replicas", "tp", "expected"),
    [(1, 1, 1, 1, [[0]]), (1, 1, 2, 1, [[0], [0]]), (4, 3, 2, 2, [[0, 1], [2, 3]])],
)
def test_replicas_share_gpus_when_there_are_too_few(gpus, ranks, replicas, tp, expected):
    placement = on_this_machine(gpus, ranks, replicas, tp)
    assert gpus_of(placement.replicas) == expected and placement.overlaps


def test_colocated_replicas_start_on_the_trainers_gpus():
    settings = {"trainer": {"ranks": 4, "offload": True}, "engine": {"replicas": 2, "tp": 2}}
    placement = on_gpus([this_machine(8)], cluster={"colocate": True}, **settings)
    assert gpus_of(placement.replicas) == [[0, 1], [2, 3]]


def test_two_trainer_ranks_do_not_share_a_gpu_unasked():
    with pytest.raises(InputError, match=r"needs 2 GPUs, and 1 can be seen.*cluster\.oversubscribe"):
        on_this_machine(1, ranks=2, replicas=1, tp=1)


@pytest.mark.parametrize(
    ("gpus", "trainer", "expected", "most"),
    [
        (1, {"ranks": 2}, [0, 0], 2),
        (1, {"tp": 2, "pp": 2}, [0, 0, 0, 0], 4),
        (2, {"ranks": 3}, [0, 1, 0], 2),
        (2, {"tp": 4}, [0, 1, 0, 1], 2),
        (4, {"ranks": 2}, [0, 1], 1),
    ],
)
def test_oversubscribed_ranks_go_round_the_gpus(gpus, trainer, expected, most):
    placement = on_gpus([this_machine(gpus)], trainer=trainer, cluster={"oversubscribe": True})
    assert gpus_of([placement.ranks]) == [[gpu] for gpu in expected] and placement.ranks_per_gpu == most


@pytest.mark.parametrize(
    ("nodes", "settings", "message"),
    [
        (NODES, {}, "is for one machine"),
        ([this_machine(1)], {"engine": {"tp": 2}}, "not to a replica's"),
        ([this_machine(0)], {}, "0 can be seen; lower it or set device=cpu$"),
    ],
)
def test_what_cannot_be_oversubscribed_is_refused(nodes, settings, message):
    with pytest.raises(InputError, match=message):
        on_gpus(nodes, cluster={"oversubscribe": True}, **settings)


@pytest.mark.parametrize(("gpus", "expected"), [(8, [[4, 5]]), (4, [[0, 1]])])
def test_a_teacher_takes_the_gpus_that_are_left(gpus, expected):
    settings = {"trainer": {"ranks": 2}, "engine": {"replicas": 2}, "teacher": {"model": "t", "tp": 2}}
    placement = on_gpus([this_machine(gpus)], **settings)
    assert gpus_of(placement.teachers) == expected


def test_this_machine_takes_more_ranks_than_it_has_cpus_and_a_clusters_node_does_not():
    machine = this_machine()
    config = config_for("unused", trainer={"ranks": machine.cpus}, engine={"tp": machine.cpus + 1})
    placement = place(config, [machine])
    assert len(placement.ranks) == machine.cpus and [each.ranks for each in placement.servers] == [machine.cpus + 1]
    assert not placement.claims and not placement.remote
    with pytest.raises(InputError, match=f"{machine.cpus + 1} missing"):
        place(config, [Node("a", machine.cpus, 0)])


def test_a_replica_never_has_two_ranks_on_one_gpu():
    with pytest.raises(InputError, match=r"engine\.tp = 4 needs 4 GPUs, and 2 can be seen"):
        on_this_machine(2, ranks=1, replicas=1, tp=4)


def test_a_run_that_fits_on_one_node_takes_only_that():
    placement = on_gpus(trainer={"ranks": 2}, engine={"tp": 2})
    assert where(placement.ranks + placement.servers) == [("a", [0]), ("a", [1]), ("a", [2, 3])]
    assert placement.claims == (Claim("a", 4, 4),) and placement.remote and not placement.overlaps


def test_a_replica_goes_whole_to_the_node_that_has_room():
    placement = on_gpus(trainer={"ranks": 2}, engine={"tp": 4})
    assert list(map(where, placement.replicas)) == [[("b", [0, 1, 2, 3])]]


def test_colocated_roles_span_nodes_on_the_same_gpus():
    placement = on_gpus(trainer={"ranks": 8, "offload": True}, engine={"tp": 8}, cluster={"colocate": True})
    assert list(map(where, placement.replicas)) == [[("a", [0, 1, 2, 3]), ("b", [0, 1, 2, 3])]]
    assert placement.overlaps and sum(claim.gpus for claim in placement.claims) == 8


def test_on_cpus_the_engine_is_kept_apart_from_the_trainer():
    placement = place(config_for("unused"), NODES)
    assert where(placement.ranks + placement.servers) == [("head", []), ("a", [])]


@pytest.mark.parametrize(
    ("ranks", "tp", "nodes", "message"),
    [
        (8, 4, NODES, "needs 12 GPUs .* 8 free: 4 missing.* or set cluster.colocate = true"),
        (1, 1, [Node("a", 8, 1, busy_gpus=3)], "1 missing. a has 1 and 3 in use"),
        (2, 4, [Node("a", 8, 4), Node("b", 8, 1)], "1 missing"),
        (5, 3, [Node("a", 8, 4), Node("b", 8, 3)], "1 missing"),
    ],
)
def test_a_shortage_says_what_is_missing(ranks, tp, nodes, message):
    with pytest.raises(InputError, match=message):
        on_gpus(nodes, trainer={"ranks": ranks}, engine={"tp": tp})
