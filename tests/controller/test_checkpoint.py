"""Which checkpoint a run goes on from, and what its folder then holds."""

import asyncio
import errno
import json
import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from pitstop.cli.export import export
from pitstop.controller.checkpoint import Checkpoints, Position, folder_of, newest_whole, write_manifest
from pitstop.errors import InputError
from pitstop.fleet.trainer_group import Restarts
from pitstop.run_folder import RunFolder
from tests.support.cluster import config_for
from tests.support.models import byte_tokenizer

DAMAGE = {
    "a changed byte": lambda folder: (folder / "model/weights").write_text("5"),
    "a missing file": lambda folder: (folder / "model/weights").unlink(),
    "a cut manifest": lambda folder: os.truncate(folder / "checkpoint.json", 20),
    "no manifest": lambda folder: (folder / "checkpoint.json").unlink(),
    "another position": lambda folder: (folder / "position.json").write_text('{"step": 4, "prompts": 1}'),
}


def opened(path):
    return RunFolder(config_for("unused", out=str(path)), None)


@pytest.fixture
def run(tmp_path):
    """It was killed in step 6, and has checkpoints of steps 2 and 4."""
    with opened(path := tmp_path / "run") as folder:
        folder.rewind(0)
        folder.append("metrics", [{"step": step} for step in range(1, 6)])
    with (path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "rew')
    for step in (2, 4):
        (model := folder_of(path, step) / "model").mkdir(parents=True)
        (model / "weights").write_text(str(step))
        write_manifest(model.parent, Position(step, 8 * step))
    return path


def test_half_a_checkpoint_is_none(run):
    (partial := folder_of(run, 6).with_suffix(".partial")).mkdir()
    assert newest_whole(run, pytest.fail) == Position(4, 32) and not partial.exists()


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(run, damage):
    DAMAGE[damage](folder_of(run, 4))
    assert newest_whole(run, (said := []).append) == Position(2, 16)
    assert "Falling back to step-000002" in said[0] and (run / "checkpoints/step-000004.damaged-1").is_dir()


def test_with_no_whole_checkpoint_the_run_stops_every_time_and_nothing_changes(run):
    for step in (2, 4):
        DAMAGE["a changed byte"](folder_of(run, step))
    before = sorted(run.rglob("*"))
    with pytest.raises(InputError, match=r"no whole checkpoint:\n  step-000004 is damaged.*\n  step-000002 is damaged"):
        newest_whole(run, pytest.fail)
    assert sorted(run.rglob("*")) == before
    for step in (2, 4):  # as earlier releases left them
        folder_of(run, step).rename(folder_of(run, step).with_suffix(f".damaged-{step}"))
    with pytest.raises(InputError, match="set aside earlier"):
        newest_whole(run, pytest.fail)


@pytest.mark.parametrize("code", [errno.EIO, errno.ESTALE, errno.EACCES, errno.EMFILE])
@pytest.mark.parametrize("call", ["open", "iterdir"])
def test_a_fault_of_the_storage_is_not_damage(run, monkeypatch, call, code):
    def failing(path, *arguments, **named):
        if next(faults, False):
            raise OSError(code, os.strerror(code), str(path))
        return working(path, *arguments, **named)

    working = getattr(Path, call)
    monkeypatch.setattr(Path, call, failing)
    monkeypatch.setattr("pitstop.controller.checkpoint._REREAD_S", 0)
    faults = iter([True] * 100)
    with pytest.raises(InputError, match=f"cannot read the checkpoints.*{os.strerror(code)}"):
        newest_whole(run, pytest.fail)
    faults = iter([True] * 2)
    assert newest_whole(run, pytest.fail) == Position(4, 32)


def test_the_trainers_restarts_are_counted_anew_after_twenty_further_steps():
    assert list(map(Restarts(1).take, [5, 25, 45, 64])) == [True, True, True, False]
    assert list(map(Restarts(2).take, [49, 49, 49])) == [True, True, False]  # each time from the checkpoint of step 0
    assert not Restarts(0).take(100)


def test_a_checkpoint_of_a_later_format_is_refused_and_left_alone(run):
    (folder_of(run, 4) / "checkpoint.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="has format 3"):
        newest_whole(run, pytest.fail)
    assert folder_of(run, 4).is_dir()


@pytest.mark.parametrize(("answers", "newest"), [(True, 6), (False, 4)])
def test_a_lost_trainers_checkpoint_is_finished_if_it_had_answered_and_else_given_up(run, answers, newest):
    async def checkpoint(folder):
        (folder / "model").mkdir(parents=True)

    async def lose_it(folder):
        asked, answer = asyncio.Event(), asyncio.Event()

        async def checkpointed():
            asked.set()
            await answer.wait()

        trainer = SimpleNamespace(checkpoint=checkpoint, checkpointed=checkpointed)
        async with Checkpoints(folder, trainer, 3, pytest.fail) as checkpoints:
            await checkpoints.take(Position(6, 48))
            checkpoints.seal()
            next_step = asyncio.create_task(checkpoints.written())
            await asked.wait()
            if answers:
                answer.set()
            next_step.cancel()
            with suppress(asyncio.CancelledError):
                await next_step
            await asyncio.wait_for(checkpoints.salvage(), 10)

    with opened(run) as folder:
        folder.tokenizer = byte_tokenizer()
        asyncio.run(lose_it(folder))
    assert newest_whole(run, pytest.fail).step == newest


def test_rows_after_the_checkpoint_move_to_the_logs(run):
    with opened(run) as folder:
        assert folder.rewind(4) == 2
    assert [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()] == [1, 2, 3, 4]
    assert (run / "logs/undone-metrics.jsonl").read_text() == '{"step": 5}\n{"step": 6, "rew\n'


def test_a_folder_is_neither_shared_nor_taken_over(run):
    with opened(run), pytest.raises(InputError, match="another run is using"), opened(run):
        pass
    with pytest.raises(InputError, match="holds other files"), opened(run.parent):
        pass


def test_export_takes_the_newest_or_the_chosen_checkpoint(run, tmp_path):
    for number, (source, step, weights) in enumerate([(run, None, "4"), (run, 2, "2"), (folder_of(run, 2), None, "2")]):
        export(source, out := tmp_path / f"new/{number}", step)
        assert (out / "weights").read_text() == weights


def test_export_takes_the_best_model(run, tmp_path):
    (best := run / "best").mkdir()
    for name in ("weights", "best.json"):
        (best / name).write_text("3")
    export(best, tmp_path / "out")
    assert (tmp_path / "out/weights").read_text() == "3"
    with pytest.raises(InputError, match="has only one model"):
        export(best, tmp_path / "other", 2)


def test_a_model_does_not_inherit_the_row_of_the_best_model_that_it_started_from(run, monkeypatch):
    monkeypatch.setattr("pitstop.run_folder.add_tokenizer", lambda *_, **__: None)
    with opened(run) as folder, folder.model(run / "model") as partial:
        (partial / "best.json").write_text("{}")
    assert list((run / "model").iterdir()) == []


def test_export_overwrites_nothing_and_copies_no_damage(run, tmp_path):
    DAMAGE["a changed byte"](folder_of(run, 4))
    for source, out, step, message in [
        (run, run, 2, "already exists"),
        (run, tmp_path / "out", 3, "only of 2, 4"),
        (run, tmp_path / "out", None, "is damaged"),
        (tmp_path, tmp_path / "out", None, "neither a run's folder"),
    ]:
        with pytest.raises(InputError, match=message):
            export(source, out, step)
    assert list(tmp_path.iterdir()) == [run]
