"""Writes the one page of `pitstop report`. Whatever comes from a run is in it only as JSON, which its scripts draw."""

import base64
import hashlib
import os
import string
import time
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from plotly.offline import get_plotlyjs

from pitstop.errors import InputError
from pitstop.report.comparison import compared_settings
from pitstop.report.record import Record, read_record
from pitstop.report.samples import EVERYTHING, Selection, embedded

SAMPLE_BYTES = 12_000_000  # of all the runs together
_SCRIPTS = (
    "text",
    "plot",
    "chart",
    "headline",
    "curves",
    "validation",
    "timeline",
    "group",
    "coverage",
    "samples",
    "settings",
    "main",
)


def write_page(runs: Sequence[Path], out: Path | None = None, selection: Selection = EVERYTHING) -> Path:
    out = out or runs[0] / ("report.html" if len(runs) == 1 else "comparison.html")
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out}: the name of the page must end in .html")
    room = SAMPLE_BYTES // len(runs)
    records = [read_record(run, name, room, selection) for run, name in zip(runs, _names(runs), strict=True)]
    _check_steps(selection, records)
    asked = {"steps": [(steps[0], steps[-1]) for steps in selection.steps], "search": selection.search}
    page = _page({"written": time.time(), "asked": asked, "runs": records, "settings": compared_settings(runs)})
    draft = out.with_name(f"{out.name}.{os.getpid()}.partial")  # a browser may be reloading the last one
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(page, encoding="utf-8")
        draft.replace(out)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}; choose another place with --out") from None
    finally:
        if draft.exists():
            draft.unlink()
    return out


def _names(runs: Sequence[Path]) -> list[str]:
    """Names each run by as little of the end of its path as tells them apart."""
    paths, depth = [run.resolve().parts for run in runs], 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return [str(Path(*path[-depth:])) for path in paths]


def _check_steps(selection: Selection, records: list[Record]) -> None:
    files = [samples for record in records for samples in (record.samples, record.validation_samples)]
    if selection.steps and not any(samples.steps_asked for samples in files):
        last = max((record.metrics.points[-1]["step"] for record in records if record.metrics.points), default=0)
        reason = f"the last step is {last}" if any(samples.steps for samples in files) else "none has been logged"
        raise InputError(f"--step names no step that has samples: {reason}")


def _page(data: dict[str, Any]) -> str:
    scripts = {"plotly": get_plotlyjs(), "script": "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)}
    digests = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts.values())
    return string.Template(_asset("page.html")).substitute(
        scripts,
        digests=" ".join(f"'sha256-{digest}'" for digest in digests),
        style=_asset("page.css"),
        data=embedded(data),
    )


def _asset(name: str) -> str:
    return resources.files("pitstop.report").joinpath("assets", name).read_text(encoding="utf-8")
