"""Which samples a page holds, and how it shortens them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pitstop.errors import InputError
from pitstop.report.groups import find_groups, read_group
from pitstop.report.record import read_record
from pitstop.report.samples import EVERYTHING, Selection, embedded
from pitstop.report.transcripts import length, mentions, shortened
from pitstop.run_folder import RowFile
from tests.report.folders import append, sample_rows, write_evaluations, write_run


def held(run, room=10**6, selection=EVERYTHING):
    return read_record(run, "run", room, selection).samples


def test_a_transcript_just_over_its_limit_loses_just_that_much():
    messages = [("assistant", "a" * 15_000), *[("tool", "t" * 70)] * 15]
    short = shortened(messages, 16_000)
    assert short[1:] == messages[1:] and short[0][1] == "a" * 7475 + "\n[… 50 characters left out …]\n" + "a" * 7475


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.integers(0, 3000), min_size=1, max_size=150), st.integers(300, 20_000), st.data())
def test_a_shortened_transcript_is_near_its_limit_and_keeps_its_ends_and_what_was_searched_for(lengths, limit, data):
    texts = ["x" * each for each in lengths]
    place = data.draw(st.integers(0, len(texts) - 1))
    split = data.draw(st.integers(0, lengths[place]))
    texts[place] = texts[place][:split] + "Needle" + texts[place][split:]
    texts[0], texts[-1] = "^" + texts[0], texts[-1] + "$"
    messages = [("tool", text) for text in texts]
    short = shortened(messages, limit, "needle")
    assert mentions(short, "needle") and short[-1][1].endswith("$") and (len(texts) == 1 or short[0][1].startswith("^"))
    assert short == messages if length(messages) <= limit else length(short) < 1.25 * limit + 250


@pytest.mark.parametrize("letter", "a<😀")
def test_huge_samples_lose_their_middle_and_fill_their_room(tmp_path, letter):
    run = write_run(tmp_path / "run", 0)
    for step in range(1, 6):
        append(run, "rollouts", sample_rows(step, completion="first " + letter * 20_000 + " last"))
    samples = held(run, room=300_000)
    texts = [sample["messages"][0][1] for group in samples.groups for sample in group["samples"]]
    assert all(text.startswith("first") and text.endswith("last") for text in texts) and "left out" in texts[5]
    assert {group["step"] for group in samples.groups} == {1, 2, 3, 4, 5} and 270_000 < len(embedded(samples)) < 301_000


def test_the_runs_extremes_are_held_even_where_most_steps_are_not(tmp_path):
    run = write_run(tmp_path / "run", 0)
    for step in range(1, 201):
        rows = sample_rows(step)
        rows[5] |= {78: {"reward": -5}, 134: {"reward": 9}, 182: {"versions": [0] * 99}}.get(step, {})
        append(run, "rollouts", rows)
    samples = held(run, room=20_000)
    assert {(78, "1"), (134, "1"), (182, "1"), (1, "0"), (200, "0")} <= {(g["step"], g["task"]) for g in samples.groups}
    assert len(samples.step_totals) < 30 and samples.step_totals[78] == {"": 8} and not samples.has_extremes


def test_short_samples_stay_whole_and_within_their_room(tmp_path):
    run = write_run(tmp_path / "run", 0)
    append(run, "rollouts", ({"step": step, "task_id": 0, "completion": "4"} for step in range(1000)))
    samples = held(run, room=100_000)
    assert len(embedded(samples.groups)) < 101_000 and not samples.has_extremes
    assert not any(sample["shortened"] for group in samples.groups for sample in group["samples"])


def test_steps_and_a_search_narrow_each_other_and_reach_thinking_calls_and_validation(tmp_path):
    run = write_run(tmp_path / "run", 0, finished=False)
    call = {"function": {"name": "add", "arguments": {"a": "ÉTÉ"}}}
    for step, message in enumerate([{"content": "été"}, {"reasoning_content": "Été"}, {"tool_calls": [call]}, {}], 1):
        append(run, "rollouts", [*sample_rows(step)[:7], sample_rows(step, transcript=[message])[7]])
    samples = held(run, selection=Selection.parsed(["2-3", "4"], "été"))
    assert [(group["step"], len(group["samples"])) for group in samples.groups] == [(2, 4), (3, 4)]
    assert samples.asked == 2 and samples.totals == {"": 32}
    write_evaluations(run, (0, 4))
    validation = read_record(run, "run", 10**6, Selection.parsed(["0"], "AIME question 1")).validation_samples
    assert [(group["step"], group["set"], group["task"]) for group in validation.groups] == [(0, "openai/aime", "1")]


def test_groups_keep_the_size_that_their_step_had(tmp_path):
    run = write_run(tmp_path / "run", 0, rollout={"samples": 2})
    change = {"step": 2, "key": "rollout.samples", "was": 4, "now": 2}
    (run / "run.json").write_text(json.dumps({"format": 3, "changes": [change]}))
    append(run, "rollouts", [*sample_rows(1, task_id=0), *sample_rows(2, task_id=0)[:4]])
    assert [len(group["samples"]) for group in held(run).groups] == [4, 4, 2, 2]


def test_rows_that_only_python_parses_or_that_have_odd_fields_are_held(tmp_path):
    run = write_run(tmp_path / "run", 0)
    odd = [{"completion": "\ud800"}, {"reward": float("nan")}, {"versions": None, "rewards": 1}, {"prompt": {"a": 1}}]
    append(run, "rollouts", [row | changes for row, changes in zip(sample_rows(1), odd, strict=False)])
    [group] = held(run).groups
    assert [(each.get("reward"), each["tokens"]) for each in group["samples"]] == [(0, 1), (None, 2), (2, 0), (3, 4)]


def test_a_file_that_is_cut_back_while_it_is_read_is_named(tmp_path):
    file = RowFile(write_run(tmp_path / "run") / "rollouts.jsonl")
    *_, last = find_groups(file, lambda _: 4, "")
    file.path.write_text("")
    with pytest.raises(InputError, match="changed while it was read"):
        read_group(file, last)
