import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from pitstop.cli import app
from pitstop.report.comparison import compared_settings
from pitstop.report.record import read_record
from pitstop.report.settings import HIDDEN, public_settings
from pitstop.report.timeline import timeline_of
from tests.report.folders import EPOCH, append, metrics_row, sample_rows, write_run


def report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)])


def data_of(result):
    assert result.exit_code == 0, result.output
    page = Path(result.stdout.strip()).read_text(encoding="utf-8")
    return json.loads(page.partition('id="data">')[2].partition("</script>")[0])["runs"]


def spans(rows, phase):
    return [(span.start, span.seconds, span.lane) for span in timeline_of(rows).spans if span.phase == phase]


def test_the_help_imports_no_heavy_library():
    code = "import sys, pitstop.cli; print(*{'torch', 'numpy', 'plotly', 'pydantic', 'aiohttp'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], check=True, capture_output=True).stdout.strip() == b""


def test_runs_of_one_name_are_told_apart_and_the_page_goes_where_asked(tmp_path):
    runs = [write_run(tmp_path / parent / "run") for parent in "ab"]
    assert report(runs[0]).stdout == f"{runs[0]}/report.html\n"
    assert report(*runs).stdout == f"{runs[0]}/comparison.html\n"
    assert [run["name"] for run in data_of(report(*runs, "--out", tmp_path / "new/both.html"))] == ["a/run", "b/run"]


@pytest.mark.parametrize(
    ("file", "content", "arguments", "message"),
    [
        ("run.json", '{"format": 99}', ["run"], "format 99"),
        ("run.json", '{"format": 1}', ["run"], "format 1, and this Pitstop reads from 2 on"),
        ("run.json", "{", ["run"], "run.json is damaged"),
        ("run.json", "[]", ["run"], "gives no format"),
        ("config.toml", "=", ["run"], "config.toml is damaged"),
        ("other", "", ["absent"], "absent is not a folder"),
        ("other", "", ["."], "These are: run"),
        ("other", "", ["run", "--out", "run/other"], "must end in .html"),
        ("other", "", ["run", "--out", "run/other/page.html"], "cannot write"),
        ("other", "", ["run", "--step", "last"], "--step last: give a step such as 57"),
        ("other", "", ["run", "--step", "3-2"], "--step 3-2: give a step"),
        ("other", "", ["run", "--step", "4-9"], "no step that has samples: the last step is 3"),
    ],
)
def test_a_mistake_is_named_and_changes_nothing(tmp_path, monkeypatch, file, content, arguments, message):
    monkeypatch.chdir(tmp_path)
    (write_run(tmp_path / "run") / file).write_text(content)
    before = {path: path.read_bytes() for path in tmp_path.glob("run/*")}
    result = report(*arguments)
    assert result.exit_code == 1 and message in result.stderr
    assert {path: path.read_bytes() for path in tmp_path.glob("run/*")} == before


def test_a_long_run_fits_the_stated_size_and_keeps_its_ends_and_its_spikes(tmp_path):
    run, steps = write_run(tmp_path / "long", 0), 4500
    more = {f"another/metric_{index}": 1 / 3 for index in range(30)}
    append(run, "metrics", (metrics_row(step) | more for step in range(1, steps)))
    append(run, "metrics", [metrics_row(steps) | {"logprob_gap/max": 7.0}])
    for step in range(1, steps + 1):
        append(run, "rollouts", sample_rows(step, completion="<think>" * 100))
    [record] = data_of(report(run))
    assert 15e6 < (run / "report.html").stat().st_size < 20e6
    last = record["metrics"]["points"][-1]
    assert (last["step"], last["logprob_gap/max"]) == (steps, 7.0)
    rows = steps - record["metrics"]["points"][-2]["step"]
    assert rows > 1 and last["entropy"] == pytest.approx(sum(1 / (steps - back) for back in range(rows)) / rows)
    groups = record["samples"]["groups"]
    assert (groups[0]["step"], groups[-1]["step"]) == (1, steps)
    assert {len(group["samples"]) for group in groups} == {4}
    assert max(after["step"] - before["step"] for before, after in itertools.pairwise(groups)) <= 4
    assert record["samples"]["totals"] == {"": 36_000} and not record["samples"]["has_extremes"]


def test_damaged_lines_are_counted_and_the_rest_is_read(tmp_path):
    run = write_run(tmp_path / "run", 1)
    for name, rows in {"metrics": [metrics_row(2)], "rollouts": sample_rows(2)}.items():
        with (run / f"{name}.jsonl").open("ab") as file:
            file.write(b"\n\0\0\xff\n[1]\n" + b"[" * 100_000 + b"\n")
        append(run, name, rows)
    record = read_record(run, "run", room=10**6)
    assert [point["step"] for point in record.metrics.points] == [1, 2] and len(record.samples.groups) == 4
    assert record.notes == [f"Damaged lines left out of {name}.jsonl: 3." for name in ("metrics", "rollouts")]


def test_batches_generated_at_the_same_time_get_a_lane_each():
    early = {"time/generation_began": EPOCH + 10, "time/generation_ended": EPOCH + 22}
    assert spans([metrics_row(1), metrics_row(2) | early, metrics_row(3)], "generation") == [
        (0, 4, 0),
        (0, 12, 1),
        (20, 4, 0),
    ]


def test_the_night_before_a_run_was_resumed_is_closed_up():
    rows = [metrics_row(1), metrics_row(3602) | {"step": 2}]
    assert timeline_of(rows).pauses == [(10, 36_000)] and spans(rows, "train") == [(4, 5, 0), (14, 5, 0)]


def test_a_step_without_its_clock_times_is_left_off_the_timeline():
    rows = [metrics_row(1), metrics_row(2) | {"time/began": None}, metrics_row(3)]
    assert spans(rows, "train") == [(4, 5, 0), (24, 5, 0)]


def test_the_trainers_time_has_no_gap_without_a_name_and_a_long_evaluation_is_no_pause():
    rows = [metrics_row(1) | {"time/train": 1.0, "time/checkpoint": 3.0}, metrics_row(12) | {"step": 2}]
    timeline = timeline_of(rows, [{"step": 1, "time/began": EPOCH + 20, "time/eval": 98.0}])
    assert not timeline.pauses
    assert [(span.phase, span.start, span.seconds) for span in timeline.spans if span.phase != "generation"][:8] == [
        ("rollout", 0, 4),
        ("train", 4, 1),
        ("checkpoint", 5, 3),
        ("other", 8, 1),
        ("refit", 9, 1),
        ("validation", 10, 98),
        ("other", 108, 2),
        ("rollout", 110, 4),
    ]


def test_a_step_that_waited_for_a_refit_before_an_evaluation_starts_after_that_evaluation():
    rows = [metrics_row(1), metrics_row(2) | {"time/began": EPOCH + 25, "time/step": 12.0, "time/refit": 3.0}]
    timeline = timeline_of(rows, [{"step": 1, "time/began": EPOCH + 22, "time/eval": 5.0}])
    assert [(span.start, span.seconds) for span in timeline.spans[-3:]] == [(17, 4), (21, 5), (26, 1)]


def test_a_setting_that_changed_on_resuming_differs_from_one_that_always_had_that_value(tmp_path):
    runs = [write_run(tmp_path / name, trainer={"lr": 0.5}) for name in "ab"]
    change = {"step": 3, "key": "trainer.lr", "was": 0.25, "now": 0.5}
    (runs[0] / "run.json").write_text(json.dumps({"format": 3, "changes": [change]}))
    assert [each["trainer.lr"] for each in compared_settings(runs)] == ["0.5\n0.25 before step 3", "0.5"]


def test_the_arguments_of_a_command_and_of_a_taskset_are_hidden():
    given = {"command": ["node", "/agent.js", "--login", "sk-One"], "verifiers_args": {"taskset": {"key": "two"}}}
    shown = public_settings({"environment": given})
    assert list(shown.values()) == [["node", "/agent.js", "(hidden)"], "(hidden)"]


@pytest.mark.parametrize(
    ("key", "value", "shown"),
    [
        ("command", ["env", "LOGIN=one", "node", "/agent.js"], ["env", HIDDEN]),
        ("mcp", "python /server.py --login one", f"python /server.py {HIDDEN}"),
        ("mcp", ["/mcp.json", "mcp-remote https://host/one"], ["/mcp.json", f"mcp-remote {HIDDEN}"]),
        (
            "mcp",
            ["https://host/s/one/mcp", "http://me:two@host/mcp?three"],
            [f"https://host/{HIDDEN}", "http://host/mcp"],
        ),
    ],
)
def test_what_may_hold_the_key_of_a_program_or_of_an_mcp_server_is_hidden(key, value, shown):
    assert public_settings({"environment": {key: value}}) == {f"environment.{key}": shown}


def test_settings_are_shown_without_secrets():
    engine = {"urls": ["http://me:word@host:1/v1?key=word"], "args": ["--api-key", "word", "--max-tokens=8", "--eager"]}
    assert public_settings({"engine": engine, "teacher": {"args": {"extra": "sk-Word", "dtype": "half"}}}) == {
        "engine.urls": ["http://host:1/v1"],
        "engine.args.api_key": HIDDEN,
        "engine.args.max_tokens": "8",
        "engine.args.eager": True,
        "teacher.args.extra": HIDDEN,
        "teacher.args.dtype": "half",
    }
