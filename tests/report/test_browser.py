"""The page in Chromium, opened as a file. Every test fails if the page asks for anything or logs an error."""

import json
import math
import shlex
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

from pitstop.cli import app
from pitstop.report.page import write_page
from pitstop.run_folder import thumbnail_path
from tests.report.folders import (
    RARE_TASK,
    WORST_STEP,
    append,
    metrics_row,
    sample_rows,
    write_evaluations,
    write_large_run,
    write_run,
    write_sft_run,
)
from tests.support.pictures import picture

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
PATIENCE_MS = 90_000  # a page of 17 MB on a busy machine
MARKUP = "</script><!--<script><img src=x onerror=alert(1)><b>bold</b> &amp; $data %{x} \u2028é😀"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")]


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        page = browser.new_page(offline=True)
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        yield page
        browser.close()


@pytest.fixture
def opened(tab):
    events, urls = [], []
    listeners = {
        "request": lambda request: events.append(request.url),
        "console": lambda message: message.type == "error" and events.append(message.text),
        "pageerror": lambda error: events.append(error.stack),
        "dialog": lambda dialog: (events.append(dialog.message), dialog.dismiss()),
    }

    def open_page(*runs, width=1280):
        """Opens the page of those runs, or a page that is written already."""
        urls.append((runs[0] if runs[0].is_file() else write_page(runs)).as_uri())
        tab.goto("about:blank")  # or the same address would keep its place
        tab.set_viewport_size({"width": width, "height": 900})
        tab.goto(urls[-1])
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert events == urls


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """The page of a run of 230 steps of 512 samples."""
    run = write_large_run(tmp_path_factory.mktemp("runs") / "a large run")
    yield write_page([run])
    shutil.rmtree(run)


def suggested(page, out):
    """Runs the command that the page suggests, and returns the page that it writes."""
    program, *arguments = shlex.split(page.locator("#found code").last.inner_text())
    assert program == "pitstop" and CliRunner().invoke(app, [*arguments, "--out", str(out)]).exit_code == 0
    return out


def tab_to(page, selector):
    for _ in range(40):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"Tab does not reach {selector}")


def x_range(plot):
    return plot.evaluate("plot => plot.layout.xaxis.range")


def chart(page, metric, by="metric"):
    plot = page.locator(f"[data-{by}='{metric}'] .js-plotly-plot")
    expect(plot.locator(".ytick").first).to_be_visible()
    return plot


def drawn(page, metric, by="metric"):
    return chart(page, metric, by).evaluate("plot => plot.data.map(({x, y}) => [x, y])")


def point_at(page, point):
    """A layer of plotly's lies over the points and takes the mouse."""
    point.hover(force=True)
    expect(page.locator(".hoverlayer text").first).to_be_visible()


def test_a_run_has_its_curves_its_timeline_and_a_browser_of_samples(tmp_path, opened):
    page = opened(write_run(tmp_path / "first"))
    expect(page.locator("header")).to_contain_text("finished, 3 steps")
    assert drawn(page, "reward/mean") == [[[1, 2, 3], [0.25, 0.4, 0.5]], [[0, 3], pytest.approx([0.1, 0.8])]]
    for metric in ("completion/tokens", "entropy", "logprob_gap/mean"):
        assert drawn(page, metric) == [[[1, 2, 3], [metrics_row(step)[metric] for step in (1, 2, 3)]]]
    expect(page.locator(".tiles .card", has_text="Logprob gap")).to_contain_text("mean; worst step")
    expect(page.locator(".tiles .card", has_text="Trained")).to_contain_text("12,002 tokens/s")
    expect(page.locator(".tiles .card", has_text="MFU")).to_contain_text("20%mean; best step 30%")
    expect(page.locator("#timeline .bars .point")).to_have_count(12)
    bars = page.locator("#timeline .plot").evaluate("plot => plot.data.map(({name, base, x}) => [name, base[1], x[1]])")
    assert bars == [["generation", 10, 4], ["rollout", 10, 4], ["train", 14, 5], ["refit", 19, 1]]

    shown = page.locator(".sample pre")
    expect(shown).to_have_text([row["completion"] for step in (3, 2, 1) for row in sample_rows(step)])
    expect(page.locator("#found")).to_have_text(
        "24 samples in 6 groups. This page has all of the run's 24 training samples."
    )
    point_at(page, chart(page, "entropy").locator(".point").nth(1))
    page.mouse.down()
    page.mouse.up()
    page.get_by_role("button", name="Samples of step 2").click()
    expect(shown.first).to_have_text("answer 2.0.0")
    page.select_option("#order", "highest")
    page.fill("#least", "2")
    expect(shown).to_have_text(["answer 2.0.3", "answer 2.0.2"])
    page.fill("#search", "answer 3")
    page.get_by_role("button", name="Search all steps: 2 more").click()
    expect(shown).to_have_text(["answer 3.0.3", "answer 3.0.2"])
    page.fill("#search", "")
    page.select_option("#kind", "cut")
    expect(shown).to_have_text(["answer 1.0.2", "answer 2.0.2", "answer 3.0.2"])
    page.fill("#search", "ANSWER 1.")
    expect(page.locator("mark")).to_have_text(["answer 1."])
    page.fill("#search", "(")
    expect(page.locator("#groups")).to_have_text("No sample in this page matches.")


def test_runs_stand_side_by_side_on_a_phone_and_their_markup_stays_text(tmp_path, opened):
    name = "<b>x &amp; <a href='y'>%{x}"
    marked = write_run(tmp_path / name, 1, finished=False, model=MARKUP, trainer={"lr": 0.5})
    call = {"function": {"name": "add", "arguments": MARKUP}}
    transcript = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "<i>", "content": "x" * 900}]
    append(marked, "metrics", [metrics_row(2) | {"rewards/<i>mine": 1.0}])
    append(marked, "rollouts", sample_rows(2, prompt=[{"role": "user", "content": MARKUP}], completion=MARKUP)[:1])
    append(marked, "rollouts", sample_rows(2, transcript=transcript)[:1])
    write_evaluations(marked, (0, 1, 2), sets=(name, "other"), best=1)
    page = opened(marked, write_run(tmp_path / "plain", trainer={"lr": 0.25}), width=360)

    assert [steps for steps, _ in drawn(page, "entropy")] == [[1, 2], [1, 2, 3]]
    assert page.locator(".group").first.locator("pre").all_text_contents() == [
        MARKUP,
        MARKUP,
        f"→ add({MARKUP})",
        "x" * 900,
    ]
    expect(page.locator("#headline th .key")).to_have_text([name, "plain"])
    expect(page.locator("#settings > .card tr", has_text="trainer.lr").locator("td")).to_have_text(["0.5", "0.25"])
    expect(page.locator("[data-metric='rewards/<i>mine'] h3")).to_contain_text("<i>mine")
    point_at(page, chart(page, "entropy").locator(".point").first)
    expect(chart(page, "entropy").locator(".hoverlayer")).to_contain_text(name)
    expect(page.locator("#sets .charts h3").nth(1)).to_contain_text(name)
    expect(page.locator("img, main a, pre *")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.select_option("#run", label="plain")
    expect(page.locator(".sample pre").first).to_have_text("answer 3.0.0")


def test_a_run_that_is_still_going_shows_what_it_has(tmp_path, opened):
    run = write_run(tmp_path / "going", 0, finished=False)
    page = opened(run)
    expect(page.locator(".empty")).to_have_text(["No step has ended yet."] * 2 + ["No samples yet."])

    append(run, "metrics", [metrics_row(1), metrics_row(2, entropy=math.nan, grad_norm=math.inf), metrics_row(3)])
    append(run, "rollouts", sample_rows(3, reward=math.nan, advantage=math.nan))
    for name in ("metrics", "rollouts"):
        with (run / f"{name}.jsonl").open("a") as file:
            file.write('{"step": 4, "rew')
    page = opened(run)
    expect(page.locator("header")).to_contain_text("at step 3 of 100")
    assert drawn(page, "entropy") == [[[1, 3], [1, 1 / 3]]]
    expect(page.locator("#notes li")).to_contain_text(["entropy was NaN or infinite, first at step 2", "grad_norm"])
    expect(page.locator(".sample")).to_have_count(8)
    assert "NaN" not in page.locator("#groups").inner_text()


def test_a_large_run_has_the_worst_and_the_best_of_every_step_and_says_what_it_lacks(large, opened):
    page = opened(large)
    assert large.stat().st_size < 20e6
    found, first = page.locator("#found"), page.locator(".group").first
    expect(found).to_contain_text(
        "3,680 of the run's 117,760 training samples, with the worst and the best group of every"
    )
    page.select_option("#order", "lowest")
    expect(first.locator("h3")).to_contain_text(f"Step {WORST_STEP} task 50")
    expect(first.locator(".sample b").first).to_have_text("-5")
    expect(first).not_to_contain_text("shortened")
    for bound, reward in (("#most", "-1"), ("#least", "2")):
        page.fill(bound, reward)
        expect(found).to_contain_text("230 samples in 230 groups.")
        page.fill(bound, "")
    page.select_option("#step", "100")
    expect(found).to_contain_text(
        "16 of step 100's 512 training samples, with its worst and its best group, all of them shortened"
    )

    page = opened(suggested(page, large.with_name("step.html")))
    expect(found).to_contain_text("512 samples in 64 groups.")
    expect(found).to_be_in_viewport()
    page.select_option("#step", "100")
    expect(found).to_have_text("512 samples in 64 groups. This page has all of step 100's 512 training samples.")
    page.locator("[data-metric='entropy'] .plot").focus()
    for key in ("End", "Enter"):
        page.keyboard.press(key)
    expect(found).to_contain_text("This page has no samples of step 230. For those: pitstop report")


def test_a_search_that_the_page_cannot_finish_names_a_command_that_finds_every_match(large, opened):
    page = opened(large)
    page.fill("#search", "the rare WORDS")
    expect(page.locator("#found")).to_contain_text("0 samples in 0 groups. This page has 3,680 of the run's 117,760")

    page = opened(suggested(page, large.with_name("search.html")))
    expect(page.locator("#found")).to_contain_text("230 samples in 230 groups.")
    expect(page.locator("#found")).to_contain_text("those that have “the rare WORDS”, and has all 230")
    hit = page.locator(".group").nth(1)
    expect(hit.locator("h3")).to_contain_text(f"Step 229 task {RARE_TASK}")
    hit.scroll_into_view_if_needed()
    expect(hit.locator("mark")).to_be_in_viewport()  # though it is far down a box that scrolls
    expect(hit.locator(".sample")).to_have_count(1)
    hit.get_by_text("The group's 7 other samples").press("Enter")
    expect(hit.locator(".sample")).to_have_count(8)


def test_the_headline_and_the_curves_of_a_large_run_do_not_mislead(large, opened):
    page = opened(large)
    first, last = (sum(step / 500 + step % 2 / 4 for step in range(start, start + 23)) / 23 for start in (1, 208))
    expect(page.locator(".tiles .card").first).to_have_text(
        f"Reward{first:.3} → {last:.3}mean of steps 1\u201323 → 208\u2013230"
    )

    plot = chart(page, "entropy")
    everything, box = x_range(plot), plot.bounding_box()
    middle = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    for undo in (lambda: page.mouse.dblclick(*middle), page.get_by_role("button", name="Undo zoom").click):
        page.mouse.move(*middle)
        page.mouse.down()
        page.mouse.move(middle[0] + 60, middle[1], steps=3)
        page.mouse.up()
        expect(page.get_by_role("button", name="Undo zoom")).to_be_visible()
        assert x_range(plot) != everything
        page.mouse.move(*middle)
        expect(plot.locator(".hoverlayer text").first).to_be_visible()
        page.wait_for_timeout(350)  # or plotly would count the drag as a double click's first
        undo()
        expect(page.get_by_role("button", name="Undo zoom")).to_be_hidden()
        assert x_range(plot) == everything and page.evaluate("scrollY") == 0

    page.get_by_text("Other metrics").click()
    for metric, label in {
        "lr": "1e-6",
        "grad_norm": "0.5",
    }.items():  # the first is constant, and so is the second's trend
        expect(chart(page, metric).locator(".ytick")).to_have_text(["0", label])


def test_the_keyboard_alone_reads_the_curves_the_timeline_and_the_samples_on_a_phone(large, opened):
    page = opened(large, width=360)
    tab_to(page, "[data-metric='entropy'] .plot")
    for key in ("Home", "ArrowRight", "ArrowRight", "ArrowRight"):
        page.keyboard.press(key)
    expect(chart(page, "entropy").locator(".hoverlayer")).to_contain_text("0.25")

    tab_to(page, "#timeline [type=range]")
    bars = page.locator("#timeline .plot")
    expect(page.locator(".readout")).to_contain_text(
        "Step 230: generation 4 s, waiting 4 s, training 5 s, refit 1 s, validation 3 s"
    )
    for key in ("Home", "PageUp", "PageUp", *["ArrowRight"] * 4):
        page.keyboard.press(key)
    expect(page.locator(".readout")).to_contain_text(
        "Step 50: generation 4 s, waiting 4 s, training 2 s, checkpoint 3 s"
    )
    start, seconds = bars.evaluate(
        "plot => plot.data.filter(({name}) => name == 'checkpoint').map(t => [t.base[0], t.x[0]])[0]"
    )
    assert x_range(bars)[0] < start < start + seconds < x_range(bars)[1] < start + 50
    expect(page.locator(".tiles .wide")).to_contain_text("checkpoint 1%")
    tab_to(page, "#timeline [type=checkbox]")
    page.keyboard.press("Space")
    assert x_range(bars) == [0, 2303]

    tab_to(page, "#search")
    page.keyboard.type("question 57.50\n")
    expect(page.locator(".group h3")).to_contain_text(["Step 57 task 50"])
    tab_to(page, ".sample .messages")
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_each_validation_set_has_its_curves_its_best_row_and_its_samples(tmp_path, opened):
    run = write_run(tmp_path / "run", 6, finished=False)
    write_evaluations(run, range(7), sets=("math", "math/a", "openai/aime"), best=4)
    page = opened(run)
    steps, scores = list(range(7)), [0.25] * 4 + [0.75, 0.25, 0.25]
    assert drawn(page, "openai/aime", by="set") == [[steps, scores], [steps, [score + 0.125 for score in scores]]]
    expect(page.locator("[data-set='math'] .legend span")).to_have_text(["avg@2", "pass@2"])
    assert chart(page, "math", by="set").evaluate("plot => plot.layout.annotations.map(({x, text}) => [x, text])") == [
        [4, "★ best"]
    ]
    expect(page.locator(".tiles .card", has_text="Best model")).to_contain_text("step 4openai/aime/reward/mean 0.75")
    expect(page.locator(".evaluations > .card tr:has(td) th")).to_have_text(["0", "4 ★ best", "6"])
    page.select_option("#measure", label="reward")
    expect(page.locator(".evaluations > .card .best mark")).to_have_text("0.75")

    page.locator(".evaluations > .card .best button").click()
    expect(page.locator("#found")).to_have_text(
        "12 samples in 6 groups. This page has all of step 4's 12 validation samples."
    )
    page.select_option("#source", label="Validation: math")
    expect(page.locator("#found")).to_contain_text("all of step 4's 8 math samples")
    page.locator("[data-set='openai/aime'] .plot").focus()
    for key in ("Home", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    page.fill("#search", "try 1.1.")
    expect(page.locator("#groups pre")).to_have_text(["openai/aime question 1", "try 1.1.0", "try 1.1.1"])


def test_an_sft_run_has_its_losses_and_no_rewards_or_samples(tmp_path, opened):
    page = opened(write_sft_run(tmp_path / "sft"))
    training, validation = drawn(page, "loss")
    assert (
        training[1][:2] == [4, 2]
        and validation[0] == [0, 5, 10, 15, 20]
        and [validation] == drawn(page, "All tasks", "set")
    )
    expect(page.locator(".tiles .card", has_text="Validation loss")).to_contain_text("6 → 0.286")
    expect(page.locator("#timeline .ytick")).to_have_text(["Trainer"])
    expect(page.locator("#timeline .bars .point")).to_have_count(20)
    assert not {"Reward", "reward", "Samples", "samples.", "NaN", "undefined"} & set(
        page.locator("body").inner_text().split()
    )


def test_runs_that_differ_in_what_is_hidden_differ_and_the_secrets_stay_out(tmp_path, opened):
    def run(name, secret, weights):
        engine = {"args": {"api_key": secret, "chat_template": "/Same/Path"}, "urls": [f"http://host/v1?key={secret}"]}
        folder = write_run(tmp_path / name, engine=engine)
        identity = {"models": {"model": {"parts": {"weights": weights}}}}
        (folder / "run.json").write_text(json.dumps({"format": 3, "identity": identity}))
        return folder

    runs = [run("a", "sk-One", "1f"), run("b", "sk-Two", "1f"), run("c", "sk-One", "2e")]
    page = opened(*runs)
    expect(page.locator("#settings > .card tr:has(td)")).to_have_text(
        [
            "the files of the modelcontent 1content 1content 2",
            "engine.urls" + "".join(f'["http://host/v1"] (hidden {number})' for number in (1, 2, 1)),
            "engine.args.api_key(hidden 1)(hidden 2)(hidden 1)",
        ]
    )
    assert not any(secret in (runs[0] / "comparison.html").read_text() for secret in ("sk-One", "sk-Two", "/Same/Path"))


@pytest.mark.all
def test_a_learning_rate_is_not_drawn_as_0_beside_a_far_higher_one(tmp_path, opened):
    runs = [write_run(tmp_path / name, 0) for name in "ab"]
    for run, lr in zip(runs, (1e-6, 1e-3), strict=True):
        append(run, "metrics", [{"step": step, "loss": 1.0, "lr": lr} for step in (1, 2)])
    expect(chart(opened(*runs), "lr").locator(".ytick")).to_have_text(["1e-6", "1e-5", "1e-4", "0.001"])


@pytest.mark.all
def test_a_stored_run_of_format_2_has_a_page(tmp_path, opened):
    page = opened(write_page([Path(__file__).parents[1] / "stored/format-2/fsdp"], tmp_path / "stored.html"))
    assert drawn(page, "reward/mean") == [[[1, 2], [3.875, 2.25]]]
    expect(page.locator(".sample")).to_have_count(16)
    expect(page.locator("#validation")).to_be_hidden()


def test_an_episode_shows_its_turns_tool_calls_and_branches(opened, tmp_path):
    def said(role, content, **more):
        return {"role": role, "content": content, **more}

    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    transcript = [said("assistant", "", tool_calls=[call]), said("tool", "2"), said("assistant", "It is 2.")]
    branches = [
        {"shared": 2, "messages": [said("assistant", "Again.", tool_calls=[call])]},
        {"shared": 0, "messages": [said("system", "Sum up."), said("assistant", "Two.")]},
        "damaged",
    ]
    run = write_run(tmp_path / "run", 1, finished=False)
    append(run, "rollouts", sample_rows(2, observation="Count.", transcript=transcript, branches=branches)[:1])
    sample = opened(run).locator(".sample", has_text="It is 2.")

    assert sample.locator(".message").all_text_contents() == [
        "resetCount.",
        'turn 1→ add({"a": 1})',
        "tool2",
        "turn 2It is 2.",
        "branch 2goes on from turn 1 of the first",
        'turn 2Again.\n→ add({"a": 1})',
        "branch 3starts anew",
        "systemSum up.",
        "turn 1Two.",
    ]
    expect(sample.locator("> small")).to_contain_text("4 turns · 2 tool calls · 3 branches")
    expect(sample.locator(".branch")).to_have_count(2)


def test_an_image_is_shown_where_the_run_has_kept_its_thumbnail(opened, tmp_path):
    run, kept, lost = write_run(tmp_path / "run"), "a" * 32, "b" * 32
    append(run, "rollouts", sample_rows(4, prompt=f"<image:{kept}><image:{lost}>Which?"))
    thumbnail_path(run, kept).parent.mkdir()
    thumbnail_path(run, kept).write_bytes(picture(format="JPEG"))
    prompt = opened(run).locator(".prompt").first
    expect(prompt).to_have_text("<image:aaaaaa><image:bbbbbb>Which?")
    expect(prompt.locator("img")).to_have_js_property("naturalWidth", 96)
