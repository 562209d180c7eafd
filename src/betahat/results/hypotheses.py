"""Read linear hypotheses, such as "2*TV = radio + 1", as rows of numbers."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError, FormulaError, LimitError, listing, quoted, suggestion
from betahat.base.keywords import as_list
from betahat.formula import Call, Expr, Name, Number, parse_expression

_FUNCTIONS: dict[str, Callable[..., Floats]] = {
    "/": np.reciprocal,
    "^": np.power,
    "log": np.log,
    "exp": np.exp,
    "sqrt": np.sqrt,
}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?"
_ARITHMETIC = re.compile(rf"\s+|(?:log|exp|sqrt)(?=\()|{_NUMBER}(?![\w.])|[-+*/^()=]")
_NAME_LIKE = re.compile(r"(?:`[^`]*`|\[[^]]*\]|\([^()]*\)|[^\s=+*-])+")


class Hypotheses(NamedTuple):
    """Equations `contrasts @ coef = targets`."""

    texts: list[str]
    contrasts: Floats
    targets: Floats


def read_hypotheses(
    texts: Sequence[str], names: Sequence[str], groups: Mapping[str, Sequence[int]]
) -> Hypotheses:
    """Read equations about the coefficients `names`. One of `groups`, alone, says all are zero."""
    if not texts or not all(isinstance(text, str) and text.strip() for text in texts):
        raise BetahatError('Give each hypothesis as text, as in fit.test("a = b", "c = 0").')
    found: list[tuple[str, Floats]] = []
    for text in texts:
        alone = _squeezed(re.sub(r"==?\s*0\s*$", "", text))
        group = next((own for name, own in groups.items() if _squeezed(name) == alone), None)
        if group is None:
            found += _equations(text, names)
        else:
            found += [(f"{names[place]} = 0", _unit(place, len(names))) for place in group]
    rows = np.array([row for _, row in found]).reshape(-1, len(names) + 1)
    return Hypotheses([text for text, _ in found], rows[:, :-1], -rows[:, -1])


def find_coefficients(
    wanted: str | Sequence[str],
    names: Sequence[str],
    groups: Mapping[str, Sequence[int]] | None = None,
) -> Ints:
    """Return where some coefficients, or all those of some `groups`, are among a fit's `names`."""
    known, found = {name: place for place, name in enumerate(names)}, list[int]()
    by_name = {_squeezed(name): own for name, own in (groups or {}).items()}
    for name in as_list(wanted, "terms", limits.COEFFICIENTS):
        if not isinstance(name, str) or not (name in known or _squeezed(name) in by_name):
            raise no_such_coefficient(name, known)
        found += [known[name]] if name in known else list(by_name[_squeezed(name)])
    return np.array(found, np.intp)


def no_such_coefficient(name: object, names: Collection[str]) -> BetahatError:
    """Return the refusal for a name that is not one of a fit's."""
    text = str(name)
    reordered = [own for own in names if sorted(own.split(":")) == sorted(text.split(":"))]
    hint = suggestion(reordered[0] if reordered else text, names)
    factor, bracket, _ = text.partition("[")
    if bracket and not reordered and any(own.startswith(factor + bracket) for own in names):
        hint += " A factor's baseline level has none, and counts as 0."
    return BetahatError(
        f"The fit has no coefficient {quoted(name)}.{hint} It has {listing(names, 12)}."
    )


def _squeezed(text: str) -> str:
    return re.sub(r"[\s`]", "", text)


def _unit(place: int, size: int) -> Floats:
    """Write one coefficient, or for -1 the number one, as multiples of each and a constant."""
    row = np.zeros(size + 1)
    row[place] = 1.0
    return row


def _equations(text: str, names: Sequence[str]) -> list[tuple[str, Floats]]:
    sides = re.split("==?", _with_places(text, names))
    try:
        exprs = [parse_expression(side) for side in (sides if len(sides) > 1 else [*sides, "0"])]
    except (FormulaError, LimitError):
        raise BetahatError(
            f"The hypothesis {text[:200]!r} cannot be read. Write an equation such as "
            "'2*a - b = 1', with * for every product."
        ) from None
    with np.errstate(all="ignore"):
        rows = [a - b for a, b in pairwise(_linear(expr, len(names), text) for expr in exprs)]
    if not np.isfinite(rows).all():
        raise BetahatError(f"The hypothesis {text!r} holds a number that is not finite.")
    if len(rows) == 1:
        return [(text.strip(), rows[0])]
    return [(f"{text.strip()} ({number})", row) for number, row in enumerate(rows, 1)]


def _pattern(name: str) -> re.Pattern[str]:
    """Match a name, however it is spaced and backticked."""
    if re.fullmatch(_NUMBER, name):
        return re.compile(re.escape(f"`{name}`"))
    words = re.findall(r"\w+|[^\s`]", name)
    inside = r"[\s`]*".join(re.escape(w) + (r"\b" if w[-1].isalnum() else "") for w in words)
    return re.compile(rf"`?{inside}`?(?![\w.\[:(])")


def _with_places(text: str, names: Sequence[str]) -> str:
    """Replace each name by its place. A name may hold any symbol, so the longest one wins."""
    squeezed = _squeezed(text)
    patterns = {i: _pattern(name) for i, name in enumerate(names) if _squeezed(name) in squeezed}
    pieces, at = [], 0
    while at < len(text):
        matches = [
            (match.end(), match.group() == names[place], place)
            for place, pattern in patterns.items()
            if (match := pattern.match(text, at))
        ]
        if matches:
            at, _, place = max(matches)
            pieces.append(f"`{place}`")
        elif match := _ARITHMETIC.match(text, at):
            at = match.end()
            pieces.append(match.group())
        elif text[at] in "<>!":
            raise BetahatError(f"The hypothesis {text!r} must be an equation. Write it with =.")
        else:
            match = _NAME_LIKE.match(text, at)
            word = match.group() if match else text[at:]
            raise no_such_coefficient(word, names)
    return "".join(pieces)


def _linear(expr: Expr, size: int, text: str) -> Floats:
    """Write an expression as a multiple of each coefficient, and a constant."""
    if isinstance(expr, Name):
        return _unit(int(expr.name), size)
    if isinstance(expr, Number):
        return _unit(-1, size) * expr.value
    assert isinstance(expr, Call)
    parts = [_linear(arg, size, text) for arg in expr.args]
    if not np.isfinite(parts).all():
        return np.full(size + 1, np.nan)
    constants = [part[-1] for part in parts if not part[:-1].any()]
    varying = [part for part in parts if part[:-1].any()]
    if expr.function in ("+", "-"):
        return np.asarray(np.sum(parts, axis=0) * (1 if expr.function == "+" else -1))
    if expr.function == "*" and len(varying) < 2:
        return np.asarray(np.prod(constants) * (varying[0] if varying else _unit(-1, size)))
    if expr.function in _FUNCTIONS and not varying:
        return _unit(-1, size) * _FUNCTIONS[expr.function](*constants)
    raise BetahatError(
        f"The hypothesis {text!r} is not linear in the coefficients. Rearrange it, so that "
        "'a/b = 2' becomes 'a = 2*b'."
    )


def independent(hypotheses: Hypotheses) -> list[int]:
    """Return the equations that earlier ones do not imply, refusing a contradiction."""
    # Elimination that tracks each entry's size before cancelling needs no scale for the columns.
    rows = np.column_stack([hypotheses.contrasts, hypotheses.targets])
    sizes, kept = np.abs(rows), []
    for index, row in enumerate(rows):
        row[np.abs(row) <= 1e-12 * sizes[index]] = 0.0
        if row[:-1].any():
            kept.append(index)
            pivot = np.abs(row[:-1]).argmax()
            later = index + 1 + np.flatnonzero(rows[index + 1 :, pivot])
            shares = rows[later, pivot] / row[pivot]
            rows[later] -= np.outer(shares, row)
            sizes[later] += np.outer(np.abs(shares), sizes[index])
        elif row[-1]:
            raise BetahatError(
                f"{hypotheses.texts[index]!r} contradicts itself or the hypotheses before it. "
                "Correct it or leave it out."
            )
    if not kept:
        raise BetahatError("The hypotheses hold for any coefficients, so there is nothing to test.")
    return kept
