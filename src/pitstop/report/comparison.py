"""Words the settings of a page's runs so that any two which differ also read differently, without showing a secret."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pitstop.report.record import read_settings
from pitstop.report.settings import HIDDEN, public_value
from pitstop.run_folder import Change, read_marker

_ABSENT = object()


def compared_settings(runs: Sequence[Path]) -> list[dict[str, str]]:
    """Returns the settings of each run as text. Values that look alike and are not get numbers, as in `(hidden 2)`."""
    configs, markers = list(map(read_settings, runs)), list(map(read_marker, runs))
    shown: list[dict[str, str]] = [{} for _ in runs]

    contents = [_contents(marker.identity) for marker in markers]
    for key in dict.fromkeys(key for each in contents for key in each):
        values = [each.get(key, _ABSENT) for each in contents]
        if len(kinds := _distinct(values)) > 1:
            for texts, value in zip(shown, values, strict=True):
                texts[key] = "not recorded" if value is _ABSENT else f"content {kinds.index(value) + 1}"

    for key in dict.fromkeys(key for config in configs for key in config):
        kinds = _distinct([config.get(key, _ABSENT) for config in configs])
        for texts, config, marker in zip(shown, configs, markers, strict=True):
            if key in config:
                text = _text(key, config[key])
                if len(alike := [value for value in kinds if _text(key, value) == text]) > 1:
                    text = f"{text.removesuffix(HIDDEN)} (hidden {alike.index(config[key]) + 1})".lstrip()
                texts[key] = text + _history(key, marker.changes)
    return shown


def _contents(identity: dict[str, Any]) -> dict[str, Any]:
    """Returns the digests of what a run has read, since one path may hold other files from one run to the next."""
    models = {f"the files of the {role}": model.get("parts") for role, model in identity.get("models", {}).items()}
    tasks = identity.get("tasks") and (identity["tasks"], identity.get("columns"))
    return {key: value for key, value in (models | {"the training tasks": tasks}).items() if value}


def _distinct(values: list[Any]) -> list[Any]:
    return [value for place, value in enumerate(values) if value is not _ABSENT and value not in values[:place]]


def _history(key: str, changes: list[Change]) -> str:
    return "".join(
        f"\n{'the default' if change.was is None else _text(key, change.was)} before step {change.step}"
        for change in reversed(changes)
        if change.key == key
    )


def _text(key: str, value: Any) -> str:
    value = public_value(key, value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
