"""What the import contracts cannot see."""

import ast
import re
from pathlib import Path

import betahat as bh
from betahat.families.families import FAMILIES
from betahat.models.registry import MODELS

UPPER_LAYERS = ("inference", "assess", "plot", "reports", "cli")
SOURCE = Path(bh.__file__).parent
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in SOURCE.rglob("*.py")}


def test_no_layer_above_models_compares_the_name_of_a_model_or_family():
    found = [
        f"{path.relative_to(SOURCE)}:{node.lineno}"
        for path, tree in TREES.items()
        if path.relative_to(SOURCE).parts[0] in UPPER_LAYERS
        for comparison in ast.walk(tree)
        if isinstance(comparison, ast.Compare)
        for node in ast.walk(comparison)
        if isinstance(node, ast.Constant) and node.value in (*MODELS, *FAMILIES)
    ]
    assert found == []


def test_no_layer_above_models_looks_up_the_options_of_a_fit():
    lookup = re.compile(r"model\.options(\.get\(|\[)|\bin \w*model\.options\b(?!\.items)")
    found = [
        f"{path.relative_to(SOURCE)}: {match.group()}"
        for path, tree in TREES.items()
        if path.relative_to(SOURCE).parts[0] in UPPER_LAYERS
        for match in lookup.finditer(ast.unparse(tree))
    ]
    assert found == []


def test_no_two_files_import_each_other():
    def name_of(path):
        return ".".join(("betahat", *path.relative_to(SOURCE).with_suffix("").parts))

    imports = {
        (name_of(path), imported)
        for path, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for imported in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
    }
    assert [pair for pair in imports if pair[::-1] in imports] == []
