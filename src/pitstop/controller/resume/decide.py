"""Decides whether a command may go on with the run in its folder, and from where. `check` and `train` share it."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from pitstop.concurrency import RunSync
from pitstop.config.schema import Config
from pitstop.controller.checkpoint import Position, newest_whole
from pitstop.controller.evaluation.best import restore_best
from pitstop.controller.preflight.length import how_to_go_on
from pitstop.controller.preflight.plan import Plan
from pitstop.controller.resume.identity import Identity, adjustable_settings, differences, identity, reads
from pitstop.controller.resume.migration import from_format_2
from pitstop.errors import InputError
from pitstop.run_folder import FORMAT, START_ANEW, Marker, RunFolder, check_unused, holds_a_run, read_marker

Say = Callable[[str], None]


def marker_for(plan: Plan, now: Identity, run: RunSync, say: Say) -> Marker:
    """Returns the marker with which the folder goes on. It refuses a folder that holds another run."""
    path = Path(plan.config.out)
    if not holds_a_run(path):
        return Marker(FORMAT, msgspec.to_builtins(now))
    marker = read_marker(path)
    if marker.format == 2:
        marker = from_format_2(marker, plan, now, say)
    if marker.format != FORMAT:
        raise InputError(f"{path} already holds a run, of format {marker.format}, which cannot go on; {START_ANEW}")
    try:
        was = msgspec.convert(marker.identity, Identity)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} already holds a run, whose run.json is damaged ({error}); {START_ANEW}") from None
    signatures = [run(reward.signature()) for reward in plan.rewards]

    def is_read(column: str) -> bool:  # an environment is handed the whole task
        return plan.config.environment.own_code or plan.has_class or any(reads(each, column) for each in signatures)

    if changed := list(differences(was, now, is_read)):
        raise InputError(
            f"{path} already holds a run with other settings: {'; '.join(changed)}. To start anew, {START_ANEW}"
        )
    return msgspec.structs.replace(marker, identity=msgspec.to_builtins(now))


def has_finished(config: Config, marker: Marker, say: Say) -> bool:
    if marker.finished == config.steps:
        say(f"this run has already taken its {config.steps} steps; {how_to_go_on(config)} to go on")
    return marker.finished == config.steps


def check_folder(plan: Plan, run: RunSync, say: Say) -> None:
    """Refuses what `train` would refuse, and says what it would do. It changes nothing."""
    config, path = plan.config, Path(plan.config.out)
    check_unused(path)
    if not holds_a_run(path):
        return
    marker = marker_for(plan, identity(plan), run, say)
    if not has_finished(config, marker, say):
        at = _starting_point(config, marker, say, tidy=False)
        _describe(at, marker.resumed(at.step, adjustable_settings(config)), say)


def rewind(config: Config, folder: RunFolder, say: Say) -> Position:
    """Takes the folder back to its newest whole checkpoint, and records the settings that change from there on."""
    at = _starting_point(config, folder.marker, say, tidy=True)
    folder.marker = folder.marker.resumed(at.step, adjustable_settings(config))
    if undone := folder.rewind(at.step):
        say(f"{undone} steps have no checkpoint and will be taken again; their rows are now in logs/")
    restore_best(folder, config.eval.keep_best, say)
    _describe(at, folder.marker, say)
    return at


def _starting_point(config: Config, marker: Marker, say: Say, tidy: bool) -> Position:
    path = Path(config.out)
    at = newest_whole(path, say, tidy)
    if (reached := max(at.step, marker.finished)) > config.steps:
        length = f"epochs = {config.epochs:g} and steps come to" if config.epochs else "steps ="
        raise InputError(f"the run in {path} has already taken {reached} steps, and {length} {config.steps}")
    if marker.finished and not at.step:
        raise InputError(
            f"the run in {path} has finished and has no checkpoint to go on from; to train its model further, set "
            f"model={path / 'model'} and another out=..."
        )
    return at


def _describe(at: Position, marker: Marker, say: Say) -> None:
    if at.step:
        say(f"resuming from the checkpoint of step {at.step}")
    for change in marker.changes:
        if change.step > at.step:
            say(str(change))
