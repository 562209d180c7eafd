"""Flag values that are more than a word or a number."""

import ast
import csv
from contextlib import suppress
from typing import TYPE_CHECKING

import betahat as bh

if TYPE_CHECKING:
    from betahat.models.specs import Spec


def read_priors(text: str) -> dict[str, float]:
    """Read `No=0.9,Yes=0.1`. A label may hold commas and equals signs."""
    priors: dict[str, float] = {}
    pending: list[str] = []
    for piece in text.split(","):
        pending.append(piece)
        label, equals, share = ",".join(pending).rpartition("=")
        if equals and label.strip() not in priors:
            with suppress(ValueError):
                priors[label.strip()], pending = float(share), []
    if pending:
        raise bh.BetahatError(f"--priors lists each class once, as 'No=0.9,Yes=0.1', not {text!r}.")
    return priors


def read_order(text: str) -> list[str]:
    """Read `low,mid,high` as a line of CSV, so that a label in double quotes may hold commas."""
    try:
        return next(csv.reader([text], skipinitialspace=True, strict=True))
    except csv.Error:
        raise bh.BetahatError(
            f"--order lists the classes from lowest to highest, as 'low,mid,high', not {text!r}."
        ) from None


def read_numbers(text: str, kind: type[float], usage: str) -> float | list[float]:
    """Read one number of a `kind`, or several such as `1,0.1,0.01`. A refusal gives the `usage`."""
    try:
        numbers = [kind(piece) for piece in text.split(",")]
    except ValueError:
        raise bh.BetahatError(f"{usage}, not {text!r}.") from None
    return numbers if len(numbers) > 1 else numbers[0]


def model_list(text: str) -> "list[str | Spec]":
    """Read a formula, or models as a comparison prints them: `logit, knn(k=9)`. Nothing is run."""
    if "~" in text:
        return [text]
    try:
        tree = ast.parse(f"[{text}]", mode="eval").body
        named = [_name_and_options(node) for node in getattr(tree, "elts", [tree])]
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise bh.BetahatError(
            f"--models takes a list such as 'logit, knn(k=9)', or one formula, not {text!r}."
        ) from None
    return [bh.spec(name, **options) for name, options in named]


def _name_and_options(node: ast.expr) -> tuple[str, dict[str, object]]:
    match node:
        case ast.Name(name):
            return name, {}
        case ast.Call(ast.Name(name), [], keywords) if name == "select" or all(
            k.arg != "model" for k in keywords
        ):
            return name, {str(keyword.arg): _literal(keyword.value) for keyword in keywords}
    raise ValueError


def _literal(node: ast.expr) -> object:
    # A bare word is text, which spares a second level of quotes: robust(psi=bisquare).
    if isinstance(node, ast.Name):
        return {"true": True, "false": False}.get(node.id.lower(), node.id)
    return ast.literal_eval(node)
