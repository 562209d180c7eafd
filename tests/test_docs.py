"""Every example in the manual, the docstrings and `examples/` runs, and prints what is shown."""

import doctest
import importlib
import math
import pkgutil
import re
import runpy
from decimal import Decimal

import matplotlib
import pytest
from support import HERE, quietly

import betahat as bh
from betahat.base.display import Displayed
from betahat.results.fit import Fit

ROOT = HERE.parent
MANUAL = runpy.run_path(str(ROOT / "docs" / "make_outputs.py"))
PAGES = MANUAL["PAGES"]
NUMBER = re.compile(r"(-?\d+(?:\.\d+)?(?:e[-+]\d+)?)")
MODULES = [
    module.name
    for module in pkgutil.walk_packages(bh.__path__, "betahat.")
    if not module.name.endswith("__main__")
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("Agg")
    with quietly():
        yield
    importlib.import_module("matplotlib.pyplot").close("all")


def same_number(shown, printed):
    """Counts must be equal. Other numbers may differ in the last digit, or past the fourth."""
    last_place = max(Decimal(text).as_tuple().exponent for text in (shown, printed))
    slack = 1.5 * 10.0**last_place if "." in shown and "." in printed else 0
    return math.isclose(float(shown), float(printed), rel_tol=1e-4 * bool(slack), abs_tol=slack)


def same_output(shown, printed):
    """Compare words exactly and numbers nearly, whatever the spacing."""
    ours, theirs = NUMBER.split(shown), NUMBER.split(printed)
    words_agree = [text.split() for text in ours[::2]] == [text.split() for text in theirs[::2]]
    return words_agree and all(map(same_number, ours[1::2], theirs[1::2]))


@pytest.mark.parametrize(
    ("printed", "same"),
    [
        ("slope   0.7571 p 2.43e-20\non 285", True),
        ("slope 0.7572 p 2.44e-20 on 285", True),
        ("slope 0.7591 p 2.43e-20 on 285", False),
        ("slope -0.7571 p 2.43e-20 on 285", False),
        ("slope 0.7571 p 2.43e-21 on 285", False),
        ("slope 0.7571 p 2.43e-20 on 286", False),
        ("slant 0.7571 p 2.43e-20 on 285", False),
        ("slope 0.7571 p 2.43e-20", False),
    ],
)
def test_outputs_may_differ_only_by_rounding(printed, same):
    assert same_output("slope 0.7571 p 2.43e-20 on 285", printed) == same


@pytest.mark.parametrize(
    ("page", "with_spark"),
    [pytest.param(page, False, id=page.name) for page in PAGES]
    + [
        pytest.param(page, True, id=f"{page.name} with Spark", marks=pytest.mark.slow)
        for page in PAGES
        if "<!-- needs: spark -->" in page.read_text("utf-8")
    ],
)
def test_page_examples_give_what_they_show(page, with_spark, tmp_path):
    text = page.read_text("utf-8")
    for example, printed, figure in MANUAL["run_examples"](text, tmp_path, with_spark):
        if example["output"] is not None:
            assert same_output(example["output"], printed), f"Run `make outputs`:\n{printed}"
        if example["picture"]:
            assert figure is not None, example["picture"]
            assert (page.parent / example["picture"]).stat().st_size < 50_000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstring_examples_give_what_they_show():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 50
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_script_runs(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


def test_every_function_is_in_the_reference():
    listed = (ROOT / "docs" / "reference" / "functions.md").read_text("utf-8").split()
    assert [name for name in bh.__all__ if f"betahat.{name}" not in listed] == ["plot"]


def test_every_result_is_in_the_reference():
    listed = (ROOT / "docs" / "reference" / "results.md").read_text("utf-8").split()
    results = {
        f"{value.__module__}.{value.__name__}"
        for module in MODULES
        for value in vars(importlib.import_module(module)).values()
        if isinstance(value, type) and issubclass(value, Displayed | Fit) and value is not Displayed
        if any(not name.startswith("_") for name in vars(value))
    }
    assert len(results) > 30
    assert results - set(listed) == set()


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES)
    assert [name for name in bh.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []


def test_the_readme_lists_every_page():
    readme, *pages = PAGES
    linked = re.findall(r"\(docs/([\w-]+\.md)", readme.read_text("utf-8"))
    assert {page.name for page in pages} - set(linked) == {"index.md"}
