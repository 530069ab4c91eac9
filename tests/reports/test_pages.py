"""The pages of diagnose and compare, as Chromium shows them."""

import math
from dataclasses import replace

import numpy as np
import pytest
from support import llama_cpp, peers

import qdiff
from qdiff.cli import main
from qdiff.reports.html.page import tag
from qdiff.reports.html.plot import Axis

MARKUP = '</div><script>document.title = "ran"</script><img src="x.png"> & \x1b[31m\u202e'
# Labels that leave their plot, and whether the page is wider than the window.
SPILLS = """() => {
    const spills = [...document.querySelectorAll("svg text")].filter(text => {
        const [a, b] = [text, text.ownerSVGElement].map(e => e.getBoundingClientRect());
        return text.textContent && (a.left < b.left - 1 || a.right > b.right + 1);
    }).map(text => text.textContent);
    return document.documentElement.scrollWidth > innerWidth ? [...spills, "the page"] : spills;
}"""


@pytest.fixture(scope="module")
def browser():
    with peers.package("playwright.sync_api").sync_playwright() as playwright:
        no_network = "--host-resolver-rules=MAP * ~NOTFOUND"
        chromium = playwright.chromium.launch(
            executable_path=peers.program("chromium"), args=["--disable-gpu", no_network]
        )
        yield chromium.new_page(offline=True)
        chromium.close()


@pytest.fixture
def show(browser):
    """Opens a page, and checks what must hold for all of them."""
    requests, complaints = [], []
    browser.on("request", lambda request: requests.append(request.url))
    browser.on("console", lambda message: complaints.append(message.text))

    def open_page(path):
        browser.goto(path.as_uri())
        assert (requests, complaints) == ([path.as_uri()], [])
        assert browser.locator("script, img, link, iframe").count() == 0
        for width in (380, 1100):
            browser.set_viewport_size({"width": width, "height": 800})
            assert browser.evaluate(SPILLS) == []
        return browser

    return open_page


@pytest.fixture(scope="module")
def model(seeded):
    return seeded("llama", "Q8_0")


@pytest.fixture(scope="module")
def wrong(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("runs") / "wrong.safetensors"
    with llama_cpp.engine(model, "--rope-freq-base 1000 -ub 16") as engine:
        engine.run(MARKUP, 12, taps=True).save(path)
    return path


def test_a_diagnosis_shows_the_bug_where_it_is(show, model, wrong, tmp_path):
    html = tmp_path / "page.html"
    assert main(["diagnose", str(wrong), "-m", str(model), "-t", "1", "--html", str(html)]) == 1
    page = show(html)
    assert page.locator(".verdict h2 > *").all_text_contents() == [
        "bug",
        "rope-base",
        "layer 0, rope_q",
    ]
    failing = [cell.get_attribute("title").split(":")[0] for cell in page.locator("td.bad").all()]
    assert failing == [f"blk.{layer}.{op}" for op in ("rope_q", "rope_k") for layer in (0, 1)]
    assert page.locator(".heat").count() == 2
    assert page.locator("circle").count() == 12  # The prompt's tokens were no choices.
    assert page.locator("mark.fork").count() == 1

    page.get_by_text("The prompt, ").click()
    shown = MARKUP.replace("\x1b", "\\x1b").replace("\u202e", "\\u202e")
    assert shown in page.locator("details .text").inner_text()
    assert page.title() == "qdiff diagnose"


def test_a_diagnosis_from_logits_shows_the_roundings_and_the_bugs_tried(show, model, tmp_path):
    run = qdiff.record(qdiff.load(model, "candle-cpu", threads=1), "Hello", 8)
    qdiff.save_html(qdiff.diagnose(run, model, threads=1), tmp_path / "page.html", model, run)
    page = show(tmp_path / "page.html")
    assert "candle-cpu (emulated)" in page.locator("header").inner_text()
    assert page.locator(".verdict strong").text_content() == "expected"
    assert page.get_by_text("ruled out", exact=True).count() > 0
    assert page.locator("circle.good").count() >= 1


def test_a_comparison_marks_the_fork_in_each_text_and_in_the_plot(show, model, wrong, tmp_path):
    html = tmp_path / "page.html"
    command = ["compare", "llamacpp-cpu", str(wrong), "-m", str(model), "-t", "1"]
    assert main([*command, "--html", str(html)]) == 1
    page = show(html)
    texts = page.locator("section", has=page.get_by_role("heading", name="Texts"))
    first, second = texts.locator("mark.fork").all_text_contents()
    assert (first, second) != ("", "")
    assert texts.locator("h3").first.text_content() == "llamacpp-cpu (emulated)"
    assert page.locator("svg").first.locator("text", has_text="fork").count() == 1
    assert page.locator(".verdict strong").all_text_contents() == ["bug", "expected", "bug"]


@pytest.mark.parametrize("kind", ["identical", "nan", "text"])
def test_runs_with_little_to_plot_still_make_a_page(show, model, tmp_path, kind):
    run = qdiff.record(qdiff.load(model, "f32", threads=1), "Hello", 1)
    if kind == "identical":
        found = qdiff.compare(model, ["exact", "exact"], "Hello", 1, threads=1)
    else:
        run = replace(run, logits=run.logits * np.nan if kind == "nan" else None)
        found = qdiff.diagnose(run, model, threads=1)
    qdiff.save_html(found, tmp_path / "page.html", model, run)
    assert show(tmp_path / "page.html").locator(".verdict strong").text_content() == found.verdict


def test_an_unwritable_page_is_refused_before_the_work(model, tmp_path, capsys):
    assert main(["compare", "-m", str(model), "-p", "Hi", "--html", str(tmp_path)]) == 2
    printed = capsys.readouterr()
    assert (printed.out, "cannot write" in printed.err) == ("", True)


def test_attributes_are_text_too():
    assert tag("p", "<", title='"><b>') == '<p title="&#34;&gt;&lt;b&gt;">&lt;</p>'


@pytest.mark.parametrize("make", [Axis.linear, Axis.logarithmic])
@pytest.mark.parametrize("values", [[], [0], [3, 3], [math.nan, math.inf, 1e-30, 5]])
def test_an_axis_has_a_place_for_any_value(make, values):
    axis = make("x", values)
    assert axis.ticks
    assert all(0 <= axis.fraction(value) <= 1 for value in [*values, -1, 0])
