"""Reports in headless Chromium."""

import base64
import io
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from matplotlib.image import imread

import betahat as bh

SWEEP = """slider => {
  const stops = [];
  for (let place = 0; place <= slider.max; place++) {
    slider.value = place;
    slider.dispatchEvent(new Event("input"));
    const slots = [...document.querySelectorAll("[data-show]")];
    const point = document.getElementById("point");
    stops.push({
      ...Object.fromEntries(slots.map(slot => [slot.dataset.show, slot.textContent])),
      x: point.cx.baseVal.value,
      y: point.cy.baseVal.value,
    });
  }
  return stops;
}"""
SIDEWAYS = """async () => {
  for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame);
  return [...document.querySelectorAll(".scroll, .wide div")].map(box => ({
    scrolls: box.scrollWidth > box.clientWidth,
    says: box.previousElementSibling.checkVisibility(),
    fades: getComputedStyle(box).maskImage != "none",
  }));
}"""


@pytest.fixture
def show(browser, tmp_path):
    """Open a report, and afterwards check that it asked for nothing and nothing went wrong."""
    page, path = browser.new_page(), tmp_path / "report.html"
    requests, complaints = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", complaints.append)

    def opened(report):
        report.save(path)
        page.goto(path.as_uri())
        return page

    yield opened
    page.close()
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    assert not complaints


def test_the_slider_starts_at_the_fits_threshold_and_is_exact_at_each_stop(show):
    data = bh.example("default")
    fit = bh.logit("default ~ balance + student", data).with_threshold(0.1234567891)
    page = show(bh.report(fit, data))
    assert page.inner_text("output") == "0.123457"
    page.locator("#threshold").press("ArrowRight")
    assert page.inner_text("output") == "0.13"

    chance, truth = fit.predict_proba(data)[:, 1], (data["default"] == "Yes").to_numpy()
    stops = page.locator("#threshold").evaluate(SWEEP)
    assert len(stops) > 101
    for stop in stops:
        counts = np.bincount(2 * truth + (chance > float(stop["threshold"])), minlength=4)
        assert [stop[cell] for cell in ("tn", "fp", "fn", "tp")] == [f"{n:,}" for n in counts]
        tn, fp, fn, tp = counts
        assert stop["sensitivity"] == f"{tp / (tp + fn):.2%}"
        assert stop["precision"] == (f"{tp / (tp + fp):.2%}" if tp + fp else "undefined")
        point = 100 * fp / (fp + tn), 100 * fn / (tp + fn)
        assert (stop["x"], stop["y"]) == pytest.approx(point, abs=0.01)


def test_names_and_levels_stay_text_and_the_page_fits_a_phone(show):
    column, levels = "<i>$x{{7*7}}$ 收入", ["</script><u>'\"{0}", "_" + "long" * 30]
    classes = ["<!--<s>", "</svg><img src=x.png>"]
    rng = np.random.default_rng(0)
    data = {column: rng.normal(size=90), "g": rng.choice(levels, 90), "y": rng.choice(classes, 90)}
    title = "</title><marquee>"
    page = show(bh.report(bh.logit(f"y ~ `{column}` + g", data), data, title=title))
    page.set_viewport_size({"width": 360, "height": 740})
    assert page.title() == title
    assert all(name in page.inner_text("body") for name in [column, *levels, *classes])
    assert page.locator("i, u, s, marquee, img:not([src^='data:'])").count() == 0
    assert page.locator("script").count() == 1
    page.locator("#threshold").press("End")
    assert page.inner_text("[data-show=tp]") == "0"
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    sources = page.evaluate("[...document.images].map(image => image.src.split(',')[1])")
    labels = {
        text for s in sources for text in ElementTree.fromstring(base64.b64decode(s)).itertext()
    }
    assert {column, levels[0], *classes} <= labels


def test_a_comparisons_slider_counts_out_of_fold_predictions(show):
    compared = bh.compare("Direction ~ Lag1 + Lag2", "example:smarket", ["logit", "qda"], folds=3)
    page = show(bh.report(compared, threshold=0.52))
    expected = compared.roc().confusion(0.52)
    assert page.inner_text("[data-show=fp]") == f"{expected.fp:,}"
    assert set(page.locator(".rows").all_inner_texts()) == {"out-of-fold rows"}


@pytest.fixture(scope="module")
def large():
    """A report with a table of over 200 rows, long names, a wide plot and a slider."""
    rng = np.random.default_rng(0)
    towns = [f"Northridge_Heights_and_the_Meadows_{k:03}" for k in range(210)]
    data = {"Neighborhood": np.repeat(towns, 12), "income": rng.normal(4e5, 1e5, 2520)}
    data["sold"] = np.arange(2520) % 12 < rng.integers(3, 9, 210).repeat(12)
    return bh.report(bh.logit("sold ~ .", data), data)


@pytest.fixture(scope="module")
def broad():
    """A report whose confusion matrix is far wider than paper."""
    rng = np.random.default_rng(0)
    codes = np.arange(900) % 18
    data = {"kind": [f"species_number_{k}" for k in codes], "x": rng.normal(codes)}
    return bh.report(bh.lda("kind ~ x", data), data)


def pixels(element):
    return imread(io.BytesIO(element.screenshot()))[..., :3].mean(axis=2)


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="Poppler is not installed")
@pytest.mark.parametrize(("which", "least"), [("large", 211 * 7), ("broad", 18 * 19)])
def test_every_cell_and_plot_is_printed_whole(show, tmp_path, request, which, least):
    page = show(request.getfixturevalue(which))
    rows = page.evaluate(
        "[...document.querySelectorAll('.scroll tbody tr')]"
        ".map(row => [...row.cells].map(cell => cell.textContent))"
    )
    assert sum(map(len, rows)) >= least
    page.emulate_media(color_scheme="dark")
    page.pdf(path=tmp_path / "report.pdf", format="A4")
    command = ["pdftotext", "-raw", tmp_path / "report.pdf", "-"]
    printed = "".join(subprocess.check_output(command, encoding="utf-8").split())
    assert [row for row in rows if "".join("".join(row).split()) not in printed] == []

    page.emulate_media(media="print")
    page.set_viewport_size({"width": 688, "height": 1016})  # A4 within the margins
    boxes = page.evaluate(
        "[...document.querySelectorAll('table, img, svg')].map(x => x.getBoundingClientRect())"
    )
    assert max(box["right"] for box in boxes) <= 688
    assert pixels(page.locator("img").first)[0, 0] == 1  # white, whatever the screen's theme


def test_a_narrow_table_shows_each_name_beside_any_of_its_numbers(show, large):
    page = show(large)
    page.set_viewport_size({"width": 390, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    table = page.locator(".scroll").first
    row = table.locator("tbody tr").nth(1)
    for scroll, cell in [(0, row.locator("td").first), (9999, row.locator("td").last)]:
        table.evaluate("(table, left) => { table.scrollLeft = left; }", scroll)
        name, number = row.locator("th").bounding_box(), cell.bounding_box()
        assert 0 <= name["x"] < name["x"] + name["width"] <= number["x"] + 1
        assert number["x"] + number["width"] <= 390
    assert row.locator("th").evaluate("name => name.scrollWidth <= name.clientWidth")


@pytest.mark.parametrize("which", ["large", "broad"])
def test_a_wide_screen_shows_every_column_and_a_phone_says_what_scrolls(show, request, which):
    page = show(request.getfixturevalue(which))
    for width in (1920, 390):
        page.set_viewport_size({"width": width, "height": 900})
        boxes = page.evaluate(SIDEWAYS)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert any(box["scrolls"] for box in boxes) == (width == 390)
        assert all(box["scrolls"] == box["says"] == box["fades"] for box in boxes)
    table = page.locator(".scroll.cut").first.element_handle()
    table.evaluate("table => { table.scrollLeft = 9999; }")
    page.wait_for_function("table => !table.classList.contains('cut')", arg=table)


@pytest.mark.parametrize(("width", "height"), [(390, 664), (1920, 1080)])
@pytest.mark.parametrize("edge", ["start", "end"])
def test_the_roc_curve_is_in_view_while_its_slider_moves(show, large, width, height, edge):
    page = show(large)
    page.set_viewport_size({"width": width, "height": height})
    page.locator("#threshold").evaluate("(slider, block) => slider.scrollIntoView({block})", edge)
    page.locator("#threshold").press("ArrowRight")
    for part in ("#threshold", "#chooser svg"):
        box = page.locator(part).bounding_box()
        assert -1 <= box["y"] < box["y"] + box["height"] <= height + 1, part


@pytest.mark.parametrize("forced", ["none", "active"])
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_text_and_plots_stand_out_in_every_theme(show, large, theme, forced):
    page = show(large)
    page.emulate_media(color_scheme=theme, forced_colors=forced)
    for part in ["h1", ".rows", ".wrong", ".scroll tbody th", "svg text", "polyline", "img"]:
        shades = pixels(page.locator(part).first)
        ground = np.median(shades)
        assert (ground < 0.3) if theme == "dark" else (ground > 0.8), part
        assert np.abs(shades - ground).max() > 0.4, part
