import io

import pytest
from rich.console import Console

from pitstop.report.progress import Progress

ROW = {
    "reward/mean": 0.5,
    "rewards/[red]mine": 0.5,
    "logprob_gap/mean": 2e-5,
    "logprob_gap/max": 0.3,
    "groups/tied": 1,
    "time/step": 10,
    "time/rollout": 3,
    "time/train": 6,
    "time/refit": 1,
    "refit/stall_s": 0.05,
}


def shown(terminal):
    console = Console(file=io.StringIO(), force_terminal=terminal, width=120)
    with Progress(5, console) as progress:
        for step in (1, 2, 3):
            progress.stepped(ROW | {"step": step})
    return console.file.getvalue()


@pytest.mark.parametrize("terminal", [False, True])
def test_each_step_shows_its_reward_and_where_the_time_went(terminal):
    line = "step 2/5  reward 0.500 ([red]mine 0.50)  gap 2e-05  10.0 s (rollout 3.0, train 6.0, refit 1.0)  stall 50 ms"
    text = shown(terminal)
    assert line in text and text.count("nothing is being learned") == 1
    assert ("\x1b" in text) == ("train 60%" in text) == terminal


def test_a_step_shows_its_throughput_and_only_a_known_mfu():
    console, rates = Console(file=io.StringIO()), {"tokens/generated_per_s": 23_456.7, "tokens/trained_per_s": 800}
    with Progress(5, console) as progress:
        progress.stepped(ROW | rates | {"step": 1, "mfu": 0.412})
        progress.stepped(ROW | rates | {"step": 2})
    first, second = console.file.getvalue().splitlines()
    assert first.endswith("tokens/s 23,457 generated, 800 trained  MFU 41%") and second.endswith("800 trained")


def test_skipped_updates_are_counted_on_the_console():
    console = Console(file=io.StringIO())
    with Progress(5, console) as progress:
        for step, skipped in [(1, 2), (2, 0), (3, 1)]:
            progress.stepped(ROW | {"step": step, "updates/skipped": skipped})
    text = console.file.getvalue()
    assert "step 3 skipped 1 of its updates (3 so far)" in text and "step 2 skipped" not in text
