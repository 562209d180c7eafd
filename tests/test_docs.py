"""Every example in the manual, the docstrings and `examples/` runs."""

import doctest
import importlib
import os
import pkgutil
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest
from support import HERE, quietly

import betahat as bh

ROOT = HERE.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?:<!-- needs: (\w+) -->\n+)?```(python|sh)\n(.*?)```", re.DOTALL)
MODULES = [
    module.name
    for module in pkgutil.walk_packages(bh.__path__, "betahat.")
    if not module.name.endswith("__main__")
]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    matplotlib.use("Agg")
    with quietly():
        yield
    importlib.import_module("matplotlib.pyplot").close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run(page):
    namespace = {"__name__": "example"}
    for needs, language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if needs == "spark" and not shutil.which("java"):
            continue
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
            continue
        for command in re.findall(r"^betahat .*", code.replace("\\\n", ""), re.MULTILINE):
            done = subprocess.run(command, shell=True, capture_output=True, text=True)
            assert done.returncode == 0, f"{command}\n{done.stderr}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", BLOCK.sub("", page.read_text("utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstring_examples_give_what_they_show():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 50
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_script_runs(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


def test_the_reference_is_made_from_the_docstrings():
    render = runpy.run_path(str(ROOT / "docs" / "make_reference.py"))["render"]
    assert (ROOT / "docs" / "reference.md").read_text("utf-8") == render(), "Run `make docs`."


def test_every_public_name_is_in_the_manual():
    manual = "".join(page.read_text("utf-8") for page in PAGES if page.name != "reference.md")
    assert [name for name in bh.__all__ if not re.search(rf"[`.]{name}\b", manual)] == []
