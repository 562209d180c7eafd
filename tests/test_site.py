"""The manual as it is read: on GitHub, and as a site opened from the disk in headless Chromium."""

import html
import importlib
import inspect
import io
import re
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.image import imread
from support import HERE, quietly

import betahat as bh

SOURCES = [HERE.parent / "README.md", *sorted(HERE.parent.glob("docs/**/*.md"))]
PHONE = {"width": 360, "height": 740}
PAPER = {"width": 642, "height": 900}  # A4 with margins of 2 cm, at 96 pixels an inch
# Text and pictures that pass the edge of the page, or of a box that hides or scrolls its contents.
CUT_OFF = """() => {
  const edge = document.documentElement.clientWidth + 1;
  return [...document.querySelectorAll("article, article *")]
    .filter(box => box.checkVisibility())
    .filter(box => box.getBoundingClientRect().right > edge || (
      getComputedStyle(box).overflowX != "visible" && box.scrollWidth > box.clientWidth + 1
    ))
    .map(box => box.outerHTML.slice(0, 80));
}"""
PARAMETERS = """() => Object.fromEntries(
  [...document.querySelectorAll(".doc-function, .doc-class")].map(entry => [
    entry.querySelector(".doc-heading").id,
    [...entry.querySelectorAll(":scope > .doc-contents > p > .doc-section-title")]
      .filter(title => title.textContent == "Parameters:")
      .flatMap(title => [...title.parentElement.nextElementSibling.children])
      .map(item => item.querySelector("b").textContent.replaceAll("*", "")),
  ])
)"""


def code_in_tables(rendered):
    cells = re.findall(r"<t[dh]\b.*?</t[dh]>", rendered, re.DOTALL)
    return [html.unescape(code) for code in re.findall("<code>(.*?)</code>", "".join(cells))]


def garbled(text):
    """Return the code in tables that the site or GitHub does not show as it would be typed."""
    markdown = pytest.importorskip("markdown")
    on_site = code_in_tables(markdown.markdown(text, extensions=["tables", "pymdownx.superfences"]))
    on_github = code_in_tables(MarkdownIt().enable(["table", "strikethrough"]).render(text))
    marked_up = {code for code in on_site if re.search(r"&#124;|</?(em|strong)>", code)}
    return marked_up | (set(on_site) ^ set(on_github))


@pytest.mark.parametrize(
    ("cell", "is_garbled"),
    [
        ("<code>y ~ x &#124; g</code>", False),
        (r"`y ~ x \| g`", True),  # the site shows the backslash
        ("`y ~ x | g`", True),  # GitHub ends the cell at the bar
        ("`y ~ x &#124; g`", True),
        ("<code>y ~ a*b*c &#124; g</code>", True),
    ],
)
def test_there_is_one_way_to_write_a_bar_in_a_table(cell, is_garbled):
    assert bool(garbled(f"| Write | For |\n|---|---|\n| {cell} | This |\n")) == is_garbled


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.name)
def test_code_in_tables_reads_the_same_on_the_site_and_on_github(source):
    assert not garbled(source.read_text("utf-8")), "Write a bar as in <code>x &#124; g</code>."


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    pytest.importorskip("material")
    folder = tmp_path_factory.mktemp("site")
    # Broken links are for `make docs` to report.
    command = [sys.executable, "-m", "mkdocs", "build", "--no-strict", "--site-dir", folder]
    subprocess.run(command, cwd=HERE.parent, check=True)
    return folder


@pytest.fixture(scope="module")
def visit(browser, site):
    """Open a page, and afterwards check that nothing left the site's folder or went wrong."""

    @contextmanager
    def visiting(name="index.html", **settings):
        page, faults = browser.new_page(**settings), []

        def is_outside(url):
            return not url.startswith((f"{site.as_uri()}/", "data:"))

        def note_failure(request):
            if request.failure != "net::ERR_ABORTED":  # as the icon's is when the next page opens
                faults.append(f"{request.url}: {request.failure}")

        page.route(is_outside, lambda route: route.abort())
        page.on("request", lambda request: is_outside(request.url) and faults.append(request.url))
        page.on("requestfailed", note_failure)
        page.on("console", lambda message: faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.goto((site / name).as_uri())
        yield page
        page.close()
        assert faults == []

    return visiting


def search(page, query):
    """Type a query into an empty box, and return the line that counts the results."""
    box, count = page.get_by_role("textbox", name="Search"), page.locator(".md-search-result__meta")
    for text, wanted in ("", "Type to start"), (query, "matching"):
        box.fill(text)
        box.press("End")  # the theme listens for keys
        count.filter(has_text=wanted).wait_for()
    return count.inner_text()


def bare(text):
    return "".join(text.lower().split()).replace("'", '"')


@pytest.fixture(scope="module")
def front_page(visit):
    with visit() as page:
        yield page


@pytest.mark.parametrize(
    "query",
    [
        "a:b",
        'vcov="HC3"',
        "vcov = 'hc3'",
        "(1 | g)",
        "(1|g)",
        "log(y)",
        "--by",
        "sampling_weights",
        "y ~ x",
        "Cook's distance",
    ],
)
def test_search_finds_code_as_it_is_typed(front_page, query):
    search(front_page, query)
    first = front_page.locator(".md-search-result__link:has(mark)").first
    assert bare(first.locator("mark").first.inner_text()) == bare(query)


def test_search_does_not_take_an_interaction_for_an_operator(front_page):
    search(front_page, "weight:year")
    marks = " ".join(front_page.locator(".md-search-result mark").all_inner_texts()).lower()
    assert "weight" in marks and "year" in marks


@pytest.mark.parametrize(
    ("query", "wanted"),
    [
        ("lasso", "penalized.html"),
        ("ols", "reference/functions.html#betahat.ols"),
        ("cross validation", "choosing.html"),
        ("regression quantile", "quantile.html"),
        ("quantile regression zzzz", "quantile.html"),
    ],
)
def test_search_puts_a_topics_own_page_near_the_top(front_page, query, wanted):
    search(front_page, query)
    links = front_page.locator(".md-search-result__item:nth-child(-n+3) > a").all()
    assert any(wanted in link.get_attribute("href") for link in links)


@pytest.mark.parametrize(
    "query", ["zzzz:qqqq", "((((((((", "\\" * 9, "*+?[", "<zzzz qqqq=zzzz>", "zzzz" * 2000], ids=len
)
def test_search_says_when_nothing_matches(front_page, query):
    assert search(front_page, query) == "No matching documents"


def test_search_shows_angle_brackets_as_text(front_page):
    search(front_page, "bh.<name>")
    assert front_page.locator(".md-search-result mark").first.inner_text() == "bh.<name>"


def test_a_phone_can_search_and_use_the_menu(visit):
    with visit("reference/plots.html", viewport=PHONE) as page:
        page.click(".md-header__button[for=__search]")
        search(page, "quantile regression")
        page.locator(".md-search-result__link").first.click()
        page.wait_for_url("**/quantile.html*")
        page.click(".md-header__button[for=__drawer]")
        page.locator(".md-nav--primary a[href='glm.html']").click()
        page.wait_for_url("**/glm.html")


def test_every_page_fits_a_phone_and_prints_whole(visit, site):
    paths = sorted(set(site.rglob("*.html")) - {site / "404.html"})
    assert len(paths) > 30
    faults = {}
    with visit() as page:
        for path in paths:
            page.goto(path.as_uri())
            page.emulate_media(media="screen")
            page.set_viewport_size(PHONE)
            if page.evaluate("document.documentElement.scrollWidth") > PHONE["width"]:
                faults[f"{path.name} on a phone"] = "The whole page scrolls sideways"
            page.emulate_media(media="print")
            page.set_viewport_size(PAPER)
            if cut_off := page.evaluate(CUT_OFF):
                faults[f"{path.name} on paper"] = cut_off[:3]
    assert faults == {}


def brightness(element):
    return imread(io.BytesIO(element.screenshot()))[..., :3].mean()


def test_pages_and_pictures_are_dark_in_the_dark_but_not_on_paper(visit):
    with visit("gallery.html", color_scheme="dark") as page:
        picture = page.locator("article img").first
        assert max(brightness(page), brightness(picture)) < 0.35
        page.emulate_media(media="print")
        assert min(brightness(page), brightness(picture)) > 0.7
        page.emulate_media(media="screen")
        page.get_by_title("Switch to light mode").click()
        assert min(brightness(page), brightness(picture)) > 0.7


def test_the_copy_button_gives_code_that_runs(visit, capsys):
    with visit(permissions=["clipboard-read"]) as page:
        page.locator(".highlight", has_text="import betahat").get_by_title("Copy").first.click()
        exec(page.evaluate("navigator.clipboard.readText()"), {})
    assert "ShelveLoc[Good]" in capsys.readouterr().out


def test_calls_with_a_bar_run_when_copied_from_a_table(visit):
    rng, groups = np.random.default_rng(0), np.arange(200) // 10
    with visit("which-model.html", permissions=["clipboard-read"]) as page:
        copied = []
        for code in page.locator("td code", has_text="|").all():
            code.select_text()
            page.keyboard.press("ControlOrMeta+C")
            copied.append(page.evaluate("navigator.clipboard.readText()"))
    assert len(copied) >= 3
    for call in copied:
        data = dict.fromkeys(re.findall(r"\w+", call), groups)
        data |= {name: rng.normal(size=200) for name in "wxz"}
        data |= {"y": rng.integers(2, size=200), "year": np.arange(200) % 10}
        with quietly():
            fit = eval(call, {"bh": bh, "data": data})
        assert np.isfinite(fit["x"]["estimate"]), call


@pytest.mark.parametrize(
    ("name", "module"),
    [("functions", "betahat"), ("plots", "betahat.plot"), ("estimators", "betahat.sklearn")],
)
def test_the_reference_lists_every_parameter(visit, name, module):
    with visit(f"reference/{name}.html") as page:
        listed = page.evaluate(PARAMETERS)
    public, missing = importlib.import_module(module), {}
    for each in public.__all__:
        value = getattr(public, each)
        if inspect.isfunction(value) or hasattr(value, "get_params"):
            wanted = set(inspect.signature(value).parameters)
            missing[each] = wanted - set(listed[f"{module}.{each}"])
    assert len(missing) > 10
    assert {each: names for each, names in missing.items() if names} == {}
