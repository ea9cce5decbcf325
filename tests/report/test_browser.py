"""The page in Chromium, opened as a file. Every test fails if the page asks for anything or logs an error."""

import math
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from pitstop.report.page import write_page
from tests.report.folders import append, metrics_row, sample_rows, write_run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
MARKUP = "</script><!--<script><img src=x onerror=alert(1)><b>bold</b> &amp; $data %{x} \u2028é😀"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on the PATH")]


@pytest.fixture(scope="module")
def tab():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM, args=["--host-resolver-rules=MAP * ~NOTFOUND"])
        yield browser.new_page(offline=True)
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
        urls.append(write_page(runs).as_uri())
        tab.set_viewport_size({"width": width, "height": 900})
        tab.goto(urls[-1])
        return tab

    for event, listener in listeners.items():
        tab.on(event, listener)
    yield open_page
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert events == urls


def chart(page, metric):
    plot = page.locator(f"[data-metric='{metric}'] .js-plotly-plot")
    expect(plot.locator(".point").first).to_be_visible()
    return plot


def drawn(page, metric):
    return chart(page, metric).evaluate("plot => plot.data.map(({x, y}) => [x, y])")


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
    expect(shown).to_have_text([row["completion"] for row in sample_rows(3)])
    point_at(page, chart(page, "entropy").locator(".point").nth(1))
    page.mouse.down()
    page.mouse.up()
    expect(shown.first).to_have_text("answer 2.0.0")
    page.select_option("#order", "highest")
    page.fill("#least", "2")
    expect(shown).to_have_text(["answer 2.0.3", "answer 2.0.2"])
    page.select_option("#step", "all")
    page.select_option("#kind", "cut")
    expect(shown).to_have_text(["answer 1.0.2", "answer 2.0.2", "answer 3.0.2"])
    page.fill("#search", "ANSWER 1.")
    expect(page.locator("mark")).to_have_text(["answer 1."])
    page.fill("#search", "(")
    expect(page.locator("#groups")).to_have_text("No sample matches.")


def test_runs_stand_side_by_side_on_a_phone_and_their_markup_stays_text(tmp_path, opened):
    name = "<b>x &amp; <a href='y'>%{x}"
    marked = write_run(tmp_path / name, 1, finished=False, model=MARKUP, trainer={"lr": 0.5})
    call = {"function": {"name": "add", "arguments": MARKUP}}
    transcript = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "<i>", "content": "x" * 900}]
    append(marked, "metrics", [metrics_row(2) | {"rewards/<i>mine": 1.0}])
    append(marked, "rollouts", sample_rows(2, prompt=[{"role": "user", "content": MARKUP}], completion=MARKUP)[:1])
    append(marked, "rollouts", sample_rows(2, transcript=transcript)[:1])
    page = opened(marked, write_run(tmp_path / "plain", trainer={"lr": 0.25}), width=360)

    assert [steps for steps, _ in drawn(page, "entropy")] == [[1, 2], [1, 2, 3]]
    assert page.locator("#groups pre").all_text_contents() == [MARKUP, MARKUP, f"→ add({MARKUP})", "x" * 900]
    expect(page.locator("#headline tr:has(td) th")).to_have_text([name, "plain"])
    expect(page.locator("#settings > .card tr", has_text="trainer.lr").locator("td")).to_have_text(["0.5", "0.25"])
    expect(page.locator("[data-metric='rewards/<i>mine'] h3")).to_contain_text("<i>mine")
    point_at(page, chart(page, "entropy").locator(".point").first)
    expect(chart(page, "entropy").locator(".hoverlayer")).to_contain_text(name)
    expect(page.locator("img, main a, pre *")).to_have_count(0)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.select_option("#run", label="plain")
    expect(page.locator(".sample pre").first).to_have_text("answer 2.0.0")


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
