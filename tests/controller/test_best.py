"""The rows of evaluations and the best model, across kills at every moment."""

import asyncio
import io
import json
import random
import shutil
from pathlib import Path

import pytest
from rich.console import Console

from pitstop import run_folder
from pitstop.config.load import config_from_dict
from pitstop.controller.checkpoint import checkpoints_of, folder_of, step_of
from pitstop.controller.evaluation import best
from pitstop.controller.evaluation.history import EvalHistory
from pitstop.controller.metrics import MetricsLogger
from pitstop.errors import InputError
from pitstop.report.progress import Progress
from pitstop.report.trackers import Trackers
from pitstop.run_folder import RunFolder

PARTS = ("a", "b")  # the files of a model


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(run_folder.RunFolder, "complete", lambda *_: None)
    monkeypatch.setattr("os.fsync", lambda _: None)


def go_on(out, rows, at=0, metric="score"):
    """Resumes after step `at`, and takes a step for each later one of the `rows`, with a checkpoint every third.

    Returns what it said.
    """
    config = config_from_dict({"model": "m", "out": out, "data.train": "t", "eval.every": 1, "eval.keep_best": metric})
    said = io.StringIO()
    progress = Progress(len(rows), Console(file=said))

    async def steps():
        history = EvalHistory(config, MetricsLogger(folder, progress, Trackers(config, at, print), False))
        for step, row in list(enumerate(rows))[at:]:
            if step and step % 3 == 0:
                folder_of(out, step).mkdir(parents=True, exist_ok=True)

            async def save(path, weights=f"{step} {row}"):
                for part in PARTS:
                    (path / part).write_text(weights)

            if history.is_due(step):
                await history.record(step, random.random(), {"tasks": 1} | row, [{"of": row}], save)

    with RunFolder(config, None) as folder:
        folder.rewind(at)
        best.restore_best(folder, metric, progress.say)
        asyncio.run(steps())
    return said.getvalue()


def scored(*scores, metric="score"):
    return [{metric: score} for score in scores]


def read(out, name):
    return list(run_folder.RowFile(out / f"{name}.jsonl"))


def in_best(out):
    """Returns the step and the metrics of the model in best/, which must be whole."""
    [weights] = {(out / "best" / part).read_text() for part in PARTS}
    assert weights.startswith(f"{json.loads((out / 'best/best.json').read_text())['step']} ")
    return weights


@pytest.mark.parametrize("in_one_step", [True, False], ids=["exchanged", "renamed twice"])
def test_after_a_kill_at_any_moment_each_row_comes_once_and_best_is_the_best_row(tmp_path, monkeypatch, in_one_step):
    out, killed = tmp_path / "out", []
    if not in_one_step:
        monkeypatch.setattr(best, "_RENAME_EXCHANGE", -1)  # refused, as on NFS

    with monkeypatch.context() as patch:

        def kill_before(owner, name):
            def call(*arguments, real=getattr(owner, name), **options):  # noqa: B008
                killed.append(shutil.copytree(out, tmp_path / str(len(killed))))
                return real(*arguments, **options)

            patch.setattr(owner, name, call)

        for owner, name in [(Path, "rename"), (Path, "write_text"), (shutil, "rmtree"), (RunFolder, "append")]:
            kill_before(owner, name)
        kill_before(best, "_exchange")
        go_on(out, first := scored(1, 2, 0, 3, 4, 5, 0, 6))
    assert in_best(out) == "7 {'score': 6}" and len(killed) > 50

    for copy in killed:
        if (copy / "best").exists():
            in_best(copy)
        at = max(map(step_of, checkpoints_of(copy)), default=0)
        kept = min(len(read(copy, "eval")), at + 1) if at else 0
        rows = first[:kept] + scored(*[-1] * (8 - kept))  # whatever is done again goes badly
        go_on(copy, rows, at)
        assert [(row["step"], row["score"]) for row in read(copy, "eval")] == [
            (n, r["score"]) for n, r in enumerate(rows)
        ]
        assert [row["of"] for row in read(copy, "eval_samples")] == rows
        winner = max(range(8), key=lambda step: rows[step]["score"])
        assert in_best(copy) == f"{winner} {rows[winner]}"


def test_a_beaten_model_is_kept_only_while_a_checkpoint_could_bring_it_back(tmp_path):
    rows = scored(1, 2, 3, 0, 4, 5, 0, 6, 7, 0)
    go_on(tmp_path, rows[:9])
    assert sorted(path.name for path in (tmp_path / "earlier-best").iterdir()) == ["step-000002", "step-000005"]
    shutil.rmtree(folder_of(tmp_path, 6))  # as if it were damaged
    go_on(tmp_path, rows[:4], at=3)
    assert in_best(tmp_path) == "2 {'score': 3}" and not (tmp_path / "earlier-best").exists()


def test_a_lower_loss_is_better_and_neither_a_tie_nor_nan_wins(tmp_path):
    go_on(tmp_path, scored(float("nan"), 3, 1, 1, 2, float("nan"), metric="sets/a/loss"), metric="sets/a/loss")
    assert in_best(tmp_path).startswith("2 ")


def test_a_metric_that_is_changed_on_resuming_ranks_the_models_that_were_kept(tmp_path):
    rows = [{"score": score, "other": other} for score, other in [(1, 0), (0, 9), (2, 1), (0, 0), (0, 2), (5, 0)]]
    go_on(tmp_path, rows[:4])
    assert "step 1 has the best other so far, but its model was not kept" in go_on(tmp_path, rows, 3, "other")
    assert in_best(tmp_path).startswith("4 ")


def test_a_metric_that_the_first_evaluation_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match="'rewards/f/ac' is not in the evaluation; the nearest are rewards/f/acc"):
        go_on(tmp_path, scored(1, metric="rewards/f/acc"), metric="rewards/f/ac")


def test_a_folder_called_best_that_the_user_made_is_never_replaced(tmp_path):
    go_on(tmp_path, scored(1), metric=None)
    (tmp_path / "best").mkdir()
    (tmp_path / "best/mine").touch()
    with pytest.raises(InputError, match="which it has not written"):
        go_on(tmp_path, scored(1))
    assert (tmp_path / "best/mine").exists()
