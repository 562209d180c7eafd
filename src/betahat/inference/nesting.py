"""Whether one fit is a special case of another, and which restrictions make it so."""

import re
from collections.abc import Hashable, Iterable
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from betahat.arrays import Floats
from betahat.design import Block, Design, Rows
from betahat.design.block import Gram, times
from betahat.design.census import usable
from betahat.design.layout import Term
from betahat.design.variables import Variable
from betahat.errors import BetahatError, DataError, counted, listing
from betahat.formula import FACTOR_FUNCTIONS, Call, Expr, Number, setting
from betahat.linalg.cholesky import orthogonalize
from betahat.models.linear.coefficients import CoefficientFit
from betahat.models.linear.wald_tests import require_estimated
from betahat.models.model import Classifier
from betahat.sources import Table

# A column lies in a span if less than this share of its sum of squares is left over.
_LEFT_OVER = 1e-12

_Atom = frozenset[Hashable]


def require_comparable(small: CoefficientFit, big: CoefficientFit) -> None:
    """Refuse two fits that do not model the same responses of the same rows in the same way."""
    one, other = small.design, big.design
    aspects: dict[str, list[object]] = {
        "models": [fit.model + " (Firth)" * bool(fit.options.get("firth")) for fit in (small, big)],
        "responses": [design.response.expr.text for design in (one, other)],
        "offsets": [" + ".join(sorted(e.text for e in d.offsets)) or "none" for d in (one, other)],
        "positive classes": [f.positive if isinstance(f, Classifier) else 0 for f in (small, big)],
    }
    for aspect, (first, second) in aspects.items():
        if first != second:
            raise BetahatError(
                f"The fits have different {aspect}, {first!r} and {second!r}, so anova cannot "
                "compare them. Refit them alike."
            )
    if small.nobs != big.nobs:
        raise DataError(
            f"The fits used different rows: {counted(small.nobs, 'row')} and "
            f"{counted(big.nobs, 'row')}. If one dropped rows with missing values, drop those "
            "from the data and refit both."
        )
    if difference := one.census.difference(other.census):
        raise DataError(f"The fits used different rows: {difference}. Refit both on the same data.")


def not_nested(small: CoefficientFit, big: CoefficientFit, cause: str) -> BetahatError:
    """Return the refusal for fits that are not nested."""
    return BetahatError(
        f"{small.formula!r} is not nested in {big.formula!r}: {cause}. To choose between fits "
        "that are not nested, compare their AIC or cross-validate."
    )


def require_nested_terms(small: CoefficientFit, big: CoefficientFit) -> None:
    """Refuse unless the formulas alone show that `big` spans `small`."""
    spanned: set[_Atom] = {frozenset()} if big.design.intercept else set()
    for term in big.design.terms:
        own = _pieces(big.design, term)
        spanned |= own.literal
        if own.margins <= spanned:
            spanned |= own.atoms
    lacking = ["Intercept"] * (small.design.intercept and frozenset() not in spanned)
    for item in small.design.layout.terms:
        own = _pieces(small.design, item.term)
        if not (own.literal <= spanned or own.atoms | own.margins <= spanned):
            lacking.append(item.name)
    if lacking:
        hint = "if its columns span that all the same, pass data="
        raise not_nested(small, big, f"the second lacks {listing(lacking)} ({hint})")


class _Pieces(NamedTuple):
    """What a term spans. An atom is a product of parts of variables; the empty one is constant."""

    literal: set[_Atom]  # just as it is written
    atoms: set[_Atom]  # whatever the way of writing them, provided that `margins` are spanned
    margins: set[_Atom]


def _pieces(design: Design, term: Term) -> _Pieces:
    literal: list[list[Hashable]] = []
    atoms, padded = [], []
    for index, full in zip(term.variables, term.full, strict=True):
        variable = design.variables[index]
        parts, shifted = _parts(variable)
        constant: list[Hashable] = [None] * bool(variable.levels and full)
        literal.append([variable.expr.source] if shifted and not constant else parts + constant)
        atoms.append(parts + constant)
        padded.append(parts + [None] * shifted)

    def products(choices: Iterable[list[Hashable]]) -> set[_Atom]:
        return {frozenset(chosen) - {None} for chosen in product(*choices)}

    return _Pieces(products(literal), products(atoms), products(padded) - products(atoms))


def _parts(variable: Variable) -> tuple[list[Hashable], bool]:
    """List the parts that a variable spans, and say if it does so only up to a constant."""
    expr = variable.expr
    function, inner = (expr.function, expr.args[0]) if isinstance(expr, Call) else ("", expr)
    if variable.levels:
        return [("levels", inner if function in FACTOR_FUNCTIONS else expr)], True
    if function == "poly":
        return [(inner, degree + 1) for degree in range(variable.width or 1)], True
    if isinstance(expr, Call) and function in ("ns", "bs"):
        highest = setting(expr, "degree") if function == "bs" else 1.0
        assert isinstance(highest, float | int)
        return [*((inner, degree + 1) for degree in range(int(highest))), (expr, 1)], True
    if function in ("scale", "center"):
        return [(inner, 1)], True
    return [_as_power(inner) if function == "I" else (expr, 1)], False


def _as_power(expr: Expr) -> tuple[Expr, float]:
    if isinstance(expr, Call) and expr.function == "^" and isinstance(expr.args[1], Number):
        return expr.args[0], expr.args[1].value
    return expr, 1


def dropped_columns(small: CoefficientFit, big: CoefficientFit) -> Floats:
    """Return the working contrasts that `small` sets to zero, going by the columns' names."""
    plain = partial(_plain, centred=small.design.intercept)
    kept = {plain(name) for name, gone in zip(small.terms, small.aliased, strict=True) if not gone}
    dropped = np.flatnonzero(~big.aliased & [plain(name) not in kept for name in big.terms])
    if len(dropped) != big.rank - small.rank:
        raise BetahatError(
            f"A Wald test needs to know how the columns of {small.formula!r} are made from those "
            f"of {big.formula!r}. Pass data=."
        )
    require_estimated(big, dropped)
    return big.contrasts[dropped]


def _plain(name: str, centred: bool) -> str:
    """Name a polynomial's column whatever its highest degree.

    If constants do not matter, its first column is its variable.
    """
    if centred:
        name = re.sub(r"^poly\(([^,:]+), [^():]*\)\[1\]$", r"\1", name)
    return re.sub(r"poly\(([^,:]+), \d+\)", r"poly(\1)", name)


def restrictions(small: CoefficientFit, big: CoefficientFit, table: Table) -> Floats:
    """Return the contrasts of one equation's working coefficients that `small` sets to zero.

    They are found from the rows, refusing unless the columns of `big` span those of `small`.
    """
    with small.training_rows(table), big.training_rows(table) as own:
        inputs = small.design.inputs
        if own.reduce_batches(lambda batch: int((~usable(batch, inputs)).sum())):
            raise DataError(
                "The fits dropped different rows for missing values. Drop all those rows from the "
                "data and refit both."
            )
        mixes, lengths, left = _regress(small, big.basis.view(own).holding(3 * small.basis.rank))
    if (outside := small.basis.kept[left > _LEFT_OVER]).size:
        names = [small.design.names[column] for column in outside]
        raise not_nested(small, big, f"the columns of the second do not span {listing(names)}")
    axes = np.linalg.qr((mixes * lengths).T, mode="complete")[0]
    return np.asarray(axes[:, len(mixes) :].T * lengths)


def _regress(small: CoefficientFit, rows: Rows) -> tuple[Floats, Floats, Floats]:
    """Regress a fit's working columns on those of `rows`.

    Return the coefficients, the lengths of the latter, and the share left of each of the former.
    """
    design, basis = small.design, small.basis

    def columns(block: Block) -> tuple[Floats, Floats]:
        weights = times(block.dense[0], block.mass, block.trials)
        assert weights is not None
        return basis.apply(design.encode(block.batch, response=False)).toarray().T, weights

    def products(block: Block) -> tuple[Gram, Floats]:
        values, weights = columns(block)
        return block.gram(weights), block.tdot(values * weights)

    summary, across = rows.reduce(products)
    gram = summary.matrix()
    mixes = across @ orthogonalize(gram).inverse()

    def squares(block: Block) -> tuple[Floats, Floats]:
        values, weights = columns(block)
        return (values - block.dot(mixes)) ** 2 @ weights, values**2 @ weights

    left, whole = rows.reduce(squares)
    return mixes, np.sqrt(gram.diagonal()), left / whole
