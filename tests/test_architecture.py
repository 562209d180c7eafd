"""The paths and names in docs/architecture.md exist, and its layers are the import contract's."""

import ast
import re
import tomllib
from collections import defaultdict
from functools import cache

import pytest
from support import HERE

ROOT = HERE.parent
SOURCE = ROOT / "src" / "betahat"
PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
QUOTED = sorted(set(re.findall(r"`([^`\n]+)`", re.sub(r"(?s)```.*?```", "", PAGE))))
PATH = re.compile(r"[\w/]+(/|\.pyi?|\.md|\.csv|\.toml|\.yml)")
NAME = re.compile(r"@?([A-Za-z_][\w.]*)(\(.*\)|=\S*)?")
# Made by a command, kept outside the repository, made up for an example, or Python's or R's own.
ELSEWHERE = {"site/", "advertising.csv", "admissions.csv", "town", "eval", "is.na", "text", "slow"}
ELSEWHERE |= {"BETAHAT_REFERENCE_DATA", "tests"}


@cache
def members():
    """Map each package, module and class to the names that it defines or imports."""
    found = defaultdict(set)
    for path in SOURCE.rglob("*.py*"):
        if path.suffix not in (".py", ".pyi"):
            continue
        module = path.parent if path.stem == "__init__" else path.with_suffix("")
        found[module.parent.name].add(module.name)
        tree = ast.parse(path.read_text(encoding="utf-8"))
        classes = [(node.name, node) for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
        for owner, scope in [(module.name, tree), *classes]:
            found[owner].update(filter(None, map(defined, ast.walk(scope))))
    return dict(found)


def defined(node):
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.alias(name=name):
            return name
        case ast.Name(name, ast.Store()) | ast.Attribute(_, name, ast.Store()) | ast.arg(name):
            return name
        case ast.Constant(str(name)):  # parts and the formula's functions are named by strings
            return name
    return None


@pytest.mark.parametrize("pattern", [PATH, NAME], ids=["paths", "names"])
def test_what_the_page_quotes_exists(pattern):
    def is_a_path(text):
        return any((base / text).exists() for base in (ROOT, SOURCE, HERE / "invariance"))

    def is_a_name(text):
        *owners, name = NAME.fullmatch(text)[1].split(".")
        if not owners:
            return any(name in names for names in members().values())
        # A variable such as `model` stands for its class, which may have the name by a subclass.
        kinds = {
            "model": ["Model", "LinearModel"],
            "fit": ["Fit", "CoefficientFit"],
            "bh": ["betahat"],
        }
        return any(name in members().get(x, ()) for x in kinds.get(owners[-1], owners[-1:]))

    quoted = [text for text in QUOTED if pattern.fullmatch(text) and text not in ELSEWHERE]
    assert len(quoted) > 20
    exists = is_a_path if pattern is PATH else is_a_name
    assert [
        x for x in quoted if not exists(x) and not (pattern is NAME and PATH.fullmatch(x))
    ] == []


def test_the_table_of_layers_is_the_import_contract():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    layers = settings["tool"]["importlinter"]["contracts"][0]["layers"]
    section = PAGE.split("## Layers")[1].split("\n#")[0]
    rows = [re.findall(r"\w+", cell) for cell in re.findall(r"(?m)^\| (`.*?) \|", section)]
    assert rows == [layer.split(" | ") for layer in reversed(layers)]
