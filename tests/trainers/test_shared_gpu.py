"""Several trainer ranks on one GPU, started as a run starts them and joined by NCCL, against one rank."""

import asyncio
import sys
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from pitstop.concurrency import together
from pitstop.config.load import load_config
from pitstop.controller.deployment import deploy
from pitstop.controller.preflight.plan import make_plan
from pitstop.messages import LossSpec
from tests.support.cluster import MEGATRON_PYTHON
from tests.support.examples import TEMPERATURE, episodes, examples_from
from tests.support.runs import write_project

pytestmark = pytest.mark.slow
LR = 1e-3
LAYOUTS = {
    "one rank": [],
    "fsdp": ["trainer.ranks=2"],
    "cp": ["trainer.cp=2"],
    "megatron": ["trainer.backend=megatron", "trainer.tp=2"],
}


async def two_updates(plan, folder):
    """Returns each update's logprobs and gradient norm, and then the weights."""
    examples = examples_from([(prompt, tokens, [0.0] * len(tokens), a) for prompt, tokens, a in episodes()])
    logprobs, norms = [], []
    folder.mkdir()
    async with deploy(plan, folder) as deployment:
        trainer = (await deployment.start_trainer()).trainer
        for _ in range(2):
            logprobs += await trainer.forward_backward(examples, LossSpec(temperature=TEMPERATURE))
            norms.append(await trainer.optim_step(LR))
        await trainer.save(folder / "model")
    return np.concatenate(logprobs), norms, load_file(folder / "model/model.safetensors")


@pytest.fixture(
    scope="module", params=[pytest.param("cpu", marks=pytest.mark.all), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def trained(request, tmp_path_factory, model_folder):
    """Trains in every layout at once. On a CPU the ranks use gloo, which tests only this file."""
    project = write_project(tmp_path_factory.mktemp("project"), model_folder())
    python = MEGATRON_PYTHON if request.param == "cpu" else sys.executable
    common = [f"device={request.param}", "dtype=float32", "cluster.oversubscribe=true", "trainer.micro_batch_tokens=40"]
    with ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr("torch.cuda.device_count", lambda: 1)  # so that the ranks share one, however many there are
        plans = {}
        for name, layout in LAYOUTS.items():
            own = [f"trainer.python={python}"] if name == "megatron" else []
            plans[name] = make_plan(load_config(project / "run.toml", [*common, *layout, *own]))
            stack.callback(plans[name].close)
        patch.undo()
        results = asyncio.run(together(two_updates(plan, project / name) for name, plan in plans.items()))
    return dict(zip(LAYOUTS, results, strict=True))


@pytest.mark.parametrize("layout", ["fsdp", "cp", "megatron"])
def test_two_ranks_get_the_logprobs_gradient_norms_and_weights_of_one(trained, layout, model_folder):
    logprobs, norms, weights = trained[layout]
    expected_logprobs, expected_norms, expected_weights = trained["one rank"]
    np.testing.assert_allclose(logprobs, expected_logprobs, atol=2e-3)
    np.testing.assert_allclose(norms, expected_norms, rtol=1e-3)
    # Adam magnifies the rounding of a gradient near zero, so the updates are compared as a whole.
    start = load_file(f"{model_folder()}/model.safetensors")
    update = torch.cat([(expected_weights[name] - start[name]).flatten() for name in start])
    error = torch.cat([(weights[name] - expected_weights[name]).flatten() for name in start])
    print(f"{layout}: norms {norms} against {expected_norms}; the update differs by {error.norm() / update.norm():.1e}")
    assert update.abs().max() > LR and error.norm() < 0.02 * update.norm()
