"""Supervised fine-tuning on one GPU, against plain transformers in float32."""

import pytest
import torch

from pitstop.config.load import load_config
from pitstop.models.huggingface import inspect_model
from pitstop.rollout.demonstrations import Demonstrations
from pitstop.tasks.data.dataset import read_tasks
from tests.support.demonstrations import write_project
from tests.support.models import load, logprobs_of
from tests.support.runs import rows, train

pytestmark = [pytest.mark.slow, pytest.mark.gpu]
RUNS = {"fsdp": "", "megatron": "trainer.backend=megatron", "lora": "trainer.lora_rank=8 trainer.lr=1e-2"}


def loss_and_norm(project, folder):
    config, model = load_config(project / "run.toml"), load(folder)
    episodes = map(
        Demonstrations(config, inspect_model(config.model)).episode,
        read_tasks(config.data.train, config.data, supervised=True),
    )
    segments = [segment for episode in episodes for segment in episode.segments]
    loss = -torch.cat([logprobs_of(model, s.tokens[:1], s.tokens[1:])[s.mask[1:]] for s in segments]).mean()
    return loss.item(), torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(model.parameters()))).item()


@pytest.mark.parametrize("kind", RUNS)
def test_it_learns_the_replies(kind, tmp_path, model_folder):
    project = write_project(tmp_path, model_folder("qwen3"))
    evaluation = ["data.eval=rows.jsonl", "eval.every=6", "eval.keep_best=loss"]
    result = train(project, "epochs=12", "cluster.gpu_memory_gib=8", *evaluation, *RUNS[kind].split())
    print(result.stdout)
    assert result.returncode == 0, result.stderr
    assert "bfloat16 on cuda" in result.stdout and "snapshot" not in result.stdout
    first, *_, last = rows(project, "metrics")
    loss, norm = loss_and_norm(project, project / "model")
    assert first["loss"] == pytest.approx(loss, rel=0.01) and last["loss"] < 0.7 * loss
    assert kind == "lora" or first["grad_norm"] == pytest.approx(norm, rel=0.05)
    best = min(row["loss"] for row in rows(project, "eval"))
    assert loss_and_norm(project, project / "out/best")[0] == pytest.approx(best, abs=0.05)
