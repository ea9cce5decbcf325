"""A replica's layout: what its keys mean, where its ranks go, what they hold, and what is refused."""

import socket

import hypothesis
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pitstop.config.layout import ReplicaLayout
from pitstop.config.load import load_config
from pitstop.config.schema import EngineConfig
from pitstop.controller.preflight import plan as planning
from pitstop.controller.preflight.memory.workload import Server, Workload
from pitstop.controller.rehearsal.settings import ways_of
from pitstop.engines.common.ports import first_nodes_ports
from pitstop.errors import InputError
from pitstop.launch.placement import place, this_machine
from pitstop.messages import EngineSpec
from pitstop.models.size import ModelSize
from pitstop.protocols import Node
from tests.support.cluster import ROOT, config_for
from tests.support.models import config_of


@pytest.fixture
def plan(model_folder, monkeypatch):
    monkeypatch.setattr(planning, "check_servers", lambda *_: None)  # it would start each engine's interpreter

    def make(family, backend, settings):
        engine = [f"engine.{each}" for each in (f"backend={backend}", *settings.split())]
        overrides = [f"model={model_folder(family)}", "device=cpu", *engine]
        return planning.make_plan(load_config(ROOT / "examples/quickstart.toml", overrides))

    return make


@pytest.mark.parametrize(
    ("settings", "layout"),
    [({"ep": 8}, (1, 8, 8)), ({"tp": 2, "ep": 8}, (2, 4, 8)), ({"tp": 8, "ep": 2}, (8, 1, 2)), ({"dp": 2}, (1, 2, 1))],
)
def test_a_replica_gets_as_many_groups_as_its_ep_needs(settings, layout):
    assert EngineConfig(**settings).layout == ReplicaLayout(*layout)


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_the_plan_gives_a_replica_all_its_ranks_and_prints_its_layout(plan, backend):
    made = plan("qwen3_moe", backend, "tp=2 ep=4")
    assert made.summary["engine"] == f"{backend}, 1 replica, tp 2, dp 2, ep 4"
    assert made.placement.replicas[0][0].ranks == ways_of(made.config) == 4


@pytest.mark.parametrize(
    ("family", "backend", "settings", "message"),
    [
        ("qwen3_moe", "builtin", "ep=2", "no expert parallelism for engine.ep; remove it, or use vllm or sglang"),
        ("qwen3_moe", "megatron", "dp=2", "no data parallelism for engine.dp; use engine.replicas"),
        ("llama", "vllm", "tp=2 ep=2", "the model has no experts"),
        ("qwen3_moe", "sglang", "ep=3", "does not divide the model's 4 experts"),
        ("qwen3_moe", "sglang", "ep=2 dp=3", "does not divide a replica's tp x dp = 3 ranks"),
        ("qwen3_moe", "vllm", "tp=4 ep=2", "set it to 4, or use sglang"),
        ("mixtral", "sglang", "ep=2", "no data-parallel attention for mixtral; use engine.replicas"),
        ("gpt_oss", "sglang", "ep=2", "remove it, or use vllm"),
        ("qwen3_moe", "vllm", "args.enable_expert_parallel=true", "use engine.ep"),
        ("qwen3_moe", "sglang", "args.attn_dp_size=2", "use engine.dp"),
    ],
)
def test_a_layout_that_cannot_run_is_refused_with_what_to_use(plan, family, backend, settings, message):
    with pytest.raises(InputError, match=message):
        plan(family, backend, settings)


def test_vllm_spreads_the_groups_of_an_moe_over_nodes_but_not_those_of_a_dense_model(plan, monkeypatch):
    monkeypatch.setattr(planning, "_nodes", lambda *_: [Node(f"127.0.0.{last}", 1, 0) for last in (1, 2, 3)])
    assert len(plan("qwen3_moe", "vllm", "dp=2").placement.replicas[0]) == 2
    with pytest.raises(InputError, match=r"span 2 nodes, which vllm cannot with a dense model's engine\.dp"):
        plan("llama", "vllm", "dp=2")


@hypothesis.settings(max_examples=30)
@given(tp=st.sampled_from([1, 2, 4, 8, 16]), dp=st.integers(1, 6), gpus=st.sampled_from([2, 4, 6, 8]))
def test_each_node_has_whole_tensor_parallel_groups_or_an_equal_share_of_one(tp, dp, gpus):
    nodes = [Node(str(index), 8, gpus) for index in range(tp * dp + 1)]
    [parts] = place(config_for("unused", device="cuda", engine={"tp": tp, "dp": dp}), nodes).replicas
    [size] = {len(part.gpus) for part in parts}
    assert len({(part.node, gpu) for part in parts for gpu in part.gpus}) == tp * dp
    assert (size % tp == 0 or tp % size == 0) and (len(parts) == 1) == (tp * dp <= gpus)


def test_a_replica_needs_a_gpu_for_each_rank_of_each_group():
    with pytest.raises(InputError, match=r"engine\.tp x engine\.dp = 4 needs 4 GPUs, and 2 can be seen"):
        place(config_for("unused", device="cuda", engine={"tp": 2, "dp": 2}), [this_machine(2)])


def test_groups_share_the_experts_and_the_episodes_and_each_has_the_other_weights():
    size, work = ModelSize.of(config_of("qwen3_moe")), Workload(2**20, 2**21, 2**21)

    def server(**layout):
        config = config_for("unused", engine=layout, refit={"transport": "shm"})
        return Server.of(config, "engine", object, size, work, 2**36, None)

    one, groups = server(), server(dp=2, ep=2)
    assert one.weights - groups.weights == 4 * size.experts // 2 and server(tp=2, ep=2).weights == one.weights // 2
    assert groups.episode == one.episode and groups.cache.wanted == one.cache.wanted // 2


def test_the_ports_that_an_engine_derives_are_held_for_it():
    spec = EngineSpec(model="unused", dtype="float32")
    with first_nodes_ports(spec, 14) as (host, first), socket.socket() as stranger:
        with pytest.raises(OSError, match="in use"):
            stranger.bind((host, first + 13))
        socket.create_server((host, first + 13)).close()  # as the engine does, with SO_REUSEADDR
