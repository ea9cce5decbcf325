import pytest

from pitstop.errors import InputError
from pitstop.launch.placement import spread
from pitstop.protocols import Claim, Node
from tests.support.cluster import config_for

NODES = [Node("head", 8, 0), Node("a", 32, 4), Node("b", 32, 4)]


def on_gpus(nodes=NODES, **settings):
    return spread(config_for("unused", device="cuda", **settings), nodes)


def where(assignments):
    return [(assignment.node.address, assignment.gpus) for assignment in assignments]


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
    assert placement.overlaps and placement.take_turns and sum(claim.gpus for claim in placement.claims) == 8


def test_on_cpus_the_engine_is_kept_apart_from_the_trainer():
    placement = spread(config_for("unused"), NODES)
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
