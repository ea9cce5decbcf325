"""Each family trains on each trainer and generates on each engine, with no setting, unless `check` refuses it.

Every test is a cell of the table in docs/models.md. With a GPU, cells run on it in bfloat16.
"""

import asyncio
import functools
import sys

import numpy as np
import pytest
import torch

from pitstop.backends import find_backend
from pitstop.config.load import load_config
from pitstop.controller.preflight.plan import make_plan
from pitstop.controller.preflight.servers import check_wrapper
from pitstop.errors import InputError
from pitstop.models.huggingface import ALL_EXPERTS, first_count, inspect_model
from pitstop.refit import Publisher
from pitstop.trajectory import Example, Sample, TokenSpan, Trajectory
from tests.support.cluster import PYTHONS, ROOT, Cluster, config_for
from tests.support.models import NEWER_FAMILIES, RELATIVES, load
from tests.support.rig import PROMPT, SMALL_ON_GPU, Rig, Setup, Trainer, gap
from tests.support.runs import assert_learned, train, write_project

pytestmark = pytest.mark.slow
GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", "bfloat16") if GPU else ("cpu", "float32")
TRAINERS, ENGINES = ("fsdp", "megatron"), ("builtin", "vllm", "sglang", "megatron")
RECURRENT = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h")
NOT_TRIED = RELATIVES.keys() - {"qwen2_5_vl"}  # on vLLM and SGLang
IN_CI = [("qwen3_5_moe", "fsdp", "builtin"), ("gemma3", "fsdp", "vllm"), ("qwen2_5_vl", "fsdp", "sglang")]
SCRAMBLED = 100  # the first version of the weights that no trainer has


def cell(family, trainer, engine):
    marks = [] if (family, trainer, engine) in IN_CI else [pytest.mark.all]
    if (
        family in RECURRENT and trainer == "fsdp" and engine in ("vllm", "sglang")
    ):  # the CPU rigs have no kernels for their layers
        marks = [pytest.mark.gpu]
    return pytest.param(family, trainer, engine, marks=marks)


CELLS = [
    cell(family, trainer, engine)
    for family in ("qwen3", "qwen3_moe", *NEWER_FAMILIES, *RELATIVES)
    for trainer in TRAINERS
    for engine in ENGINES
    if not (family in NOT_TRIED and trainer == "fsdp" and engine in ("vllm", "sglang"))
]


def python_of(backend):
    return sys.executable if GPU else PYTHONS.get(backend)


def config_of(source, trainer, engine="builtin"):
    backends = {"trainer": {"backend": trainer, "python": python_of(trainer)}, "engine": {"backend": engine}}
    return config_for(source, device=DEVICE, dtype=DTYPE, refit={"transport": "cuda_ipc" if GPU else "shm"}, **backends)


@pytest.fixture(scope="module")
def trainers(tmp_path_factory):
    """Keeps a family's trainer for its next engine."""
    with Cluster(tmp_path_factory.mktemp("logs")) as cluster:

        @functools.cache
        def trainer(source, backend):
            for process in cluster.processes.values():
                cluster.run(process.stop())
            ranks = cluster.run(cluster.trainer(config_of(source, backend)))
            return Trainer(cluster.run, ranks, tmp_path_factory.mktemp("saved"))

        yield trainer


def rounds(rig):
    """SGLang holds attention sinks in bfloat16 whatever the dtype."""
    return GPU or (rig.setup.family, rig.setup.backend) == ("gpt_oss", "sglang")


def size_of(rig, gaps):
    """Rounding may flip a router's choice, and then one token says little."""
    return (torch.cat(gaps).mean() if rounds(rig) else torch.cat(gaps).max()).item()


def gaps_of(rig, trainer, model):
    """Returns how far fresh samples are from plain transformers and from the trainer, and the samples."""
    samples = rig.run(rig.generate(stop_tokens=(), temperature=1.0))
    scored = trainer.run(trainer.ranks.forward([Example([Trajectory.of(PROMPT, sample)]) for sample in samples]))
    from_trainer = [torch.tensor(ours - sample.logprobs).abs() for ours, sample in zip(scored, samples, strict=True)]
    return [size_of(rig, [gap(model, sample, 1.0) for sample in samples]), size_of(rig, from_trainer)], samples


async def refit_under_load(rig, version):
    generating = asyncio.ensure_future(rig.generate(samples=2, max_tokens=30, stop_tokens=()))
    await asyncio.sleep(0.02)
    await rig.replica.refit(version)
    return await generating


def scramble(rig, folder, seed):
    with Publisher(load(folder).to(DEVICE), dtype=getattr(torch, DTYPE)) as publisher:
        rig.follow(publisher.address)
        rig.run(rig.replica.refit(publisher.publish(SCRAMBLED + seed)))


@pytest.mark.parametrize(("family", "trainer", "engine"), CELLS)
def test_a_saved_model_is_served_and_refitted(
    family, trainer, engine, trainers, model_folder, tmp_path, record_property, monkeypatch
):
    record_property("cell", ("families", family, trainer, engine))
    config, model = config_of(model_folder(family), trainer, engine), inspect_model(model_folder(family))
    try:
        for kind, settings in (("trainer", config.trainer), ("engine", config.engine)):
            check_wrapper(backend := find_backend(kind, settings.backend), model)
            backend.check(settings, model.config)
    except InputError as refusal:
        assert "megatron" in (trainer, engine) and "fsdp" in str(refusal)
        return record_property("refused", str(refusal))

    trainer = trainers(config.model, trainer)
    if GPU and not first_count(model.config, ALL_EXPERTS):  # the experts of SGLang's rig cannot be in a CUDA graph
        monkeypatch.setenv("SGLANG_RIG_OVERLAP", "1")
    trainer.learn([Sample(np.arange(8), np.full(8, -6.0), [TokenSpan(0, 8, 0)])], 0)
    version, saved = trainer.publish()
    spec = {"gpus": [0], "colocated": True, "args": SMALL_ON_GPU.get(engine, {})} if GPU else {}
    with Cluster(tmp_path) as cluster:
        replica = cluster.run(cluster.replica(engine, str(saved), python_of(engine), DTYPE, **spec))
        rig = Rig(Setup(engine, 1, family), cluster, replica)
        gaps, _ = gaps_of(rig, trainer, load(saved))
        native, earlier, checksums = rig.checksums(), load(config.model), []
        for seed in (1, 2, 3):
            scramble(rig, model_folder(family, seed), seed)
            assert native is None or rig.checksums() != native
            rig.follow(trainer.run(trainer.ranks.address()))
            if seed == 2:  # on a GPU, the engine loses all that it had loaded or derived
                rig.run(replica.release())
            in_flight, trained = rig.run(refit_under_load(rig, version)), load(saved)
            checksums.append(rig.checksums())
            more, samples = gaps_of(rig, trainer, trained)
            late = [gap(trained, sample)[torch.tensor(sample.versions) == version] for sample in in_flight]
            gaps += [*more, size_of(rig, [*late, *(gap(trained, sample, 1.0) for sample in samples)])]
            print(f"gaps as loaded and after each refit: {gaps}")
            assert max(gaps) < (0.08 if rounds(rig) else 1e-3)
            assert size_of(rig, [gap(earlier, sample, 1.0) for sample in samples]) > 2 * more[0]
            trainer.learn(samples, version)
            earlier, (version, saved) = trained, trainer.publish()
    assert checksums[0] == native  # the first refit is of the model that the engine started from
    return record_property("gap", max(gaps))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("dtype=float32", 'linear attention of qwen3_next in float32; set dtype = "bfloat16"'),
        ("engine.tp=4", "does not divide the 2 heads of the model's recurrent layers"),
    ],
)
def test_check_refuses_a_hybrid_that_vllm_could_not_start(setting, message, model_folder):
    settings = [f"model={model_folder('qwen3_next')}", "device=cpu", "engine.backend=vllm", setting]
    with pytest.raises(InputError, match=message):
        make_plan(load_config(ROOT / "examples/quickstart.toml", [*settings, f"engine.python={python_of('vllm')}"]))


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_hybrid_learns_with_the_cache_that_the_plan_gives_it(engine, model_folder, tmp_path):
    """Only compiling is turned off, to save minutes."""
    settings = [f"engine.backend={engine}", "cluster.gpu_memory_gib=8", "trainer.compile=false"]
    settings += ["engine.args.enforce_eager=true", "engine.args.gdn_prefill_backend=triton"] if engine == "vllm" else []
    project = write_project(tmp_path, model_folder("qwen3_5"))
    assert_learned(project, train(project, *settings), "cuda_ipc", gap=1)
