"""What the import contracts cannot see."""

import ast
import pkgutil
import re
from importlib import import_module
from pathlib import Path

import betahat as bh
from betahat.families.families import FAMILIES
from betahat.models.registry import MODELS
from betahat.results.fit import Fit
from betahat.results.model import Model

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


def project_classes():
    """Import every module, and list the classes that they define."""
    names = (name for _, name, _ in pkgutil.walk_packages(bh.__path__, "betahat."))
    modules = [import_module(name) for name in names if name != "betahat.__main__"]
    found = (own for module in modules for own in vars(module).values())
    return {own for own in found if isinstance(own, type) and is_ours(own)}


def is_ours(kind):
    return kind.__module__.startswith("betahat.")


def test_no_class_has_more_than_four_ancestors_in_the_project():
    counts = {own.__name__: sum(map(is_ours, own.__mro__[1:])) for own in project_classes()}
    assert counts["BinomialModel"] == 4
    assert {name: count for name, count in counts.items() if count > 4} == {}


def classes_tested(node):
    """Return the expression that names the classes which a node tests for, if it is such a test."""
    match node:
        case ast.Call(func=ast.Name("isinstance" | "issubclass"), args=[_, classes]):
            return classes
        case ast.MatchClass(cls=classes):
            return classes
        case ast.Compare(left=ast.Call(func=ast.Name("type")), comparators=[classes]):
            return classes
    return ast.Constant(None)


def test_no_layer_above_models_tests_the_class_of_a_model_or_a_fit():
    # Whether something is a fit at all is another matter.
    kinds = {own.__name__ for own in project_classes() if issubclass(own, Model | Fit)} - {"Fit"}
    # A protocol that can be tested at run time is another way to ask.
    kinds |= {own.__name__ for own in project_classes() if vars(own).get("_is_runtime_protocol")}
    found = [
        f"{path.relative_to(SOURCE)}:{node.lineno}"
        for path, tree in TREES.items()
        if path.relative_to(SOURCE).parts[0] in (*UPPER_LAYERS, "store", "sklearn")
        for node in ast.walk(tree)
        if kinds.intersection(re.findall(r"\w+", ast.unparse(classes_tested(node))))
    ]
    assert found == []
