"""The columns and levels from which no encoding is learned, and what to do instead."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from betahat.base import limits
from betahat.base.errors import BetahatError, DataError, FormulaError, LimitError
from betahat.base.levels import FEW_LEVELS
from betahat.design.encoding import Encoding
from betahat.design.layout import Layout, place_terms, remedy
from betahat.design.learn.survey import Survey
from betahat.design.plan import Request
from betahat.design.reader import uses_of
from betahat.formula import Expr, Name
from betahat.sources.batch import EXACT_WHOLE, Batch
from betahat.sources.csv.text_dates import are_dates
from betahat.sources.table import Table


def level_limit(expr: Expr, request: Request) -> tuple[int, BetahatError]:
    """Return the limit on a factor's levels or the response's classes, and the refusal past it."""
    if expr == request.formula.response and request.classifies:
        return limits.CLASSES, LimitError(
            f"The response {expr.text!r} has more than {limits.CLASSES:,} classes, the limit. "
            "Is it an ID column? For a measurement use ols; for successes, logit with trials=."
        )
    if expr == request.formula.response:
        return 2, DataError(
            f"The response {expr.text!r} has more than two classes, but this model needs numbers "
            "or two classes. Use multinomial, lda, qda, naive_bayes or knn."
        )
    if request.roles.lump:
        return limits.LEVELS_BEFORE_POOLING, LimitError(
            f"{expr.text!r} has more than {limits.LEVELS_BEFORE_POOLING:,} levels, the most that "
            f"lump= can count. If it is an ID column, leave it out, as in `. - {expr.source}`."
        )
    return request.most, LimitError(
        f"{expr.text!r} has more than {request.most:,} levels, the limit on coefficients. If "
        f"it is an ID column, leave it out, as in `. - {expr.source}`, or absorb it as fixed "
        "effects, as in `y ~ x | id`; else merge rare levels." + remedy(request.most)
    )


def require_usable(design: Encoding, request: Request, found: Survey, sample: Batch) -> None:
    """Refuse an encoding whose levels show that the formula or the data needs a change."""
    place_terms(design.variables, design.terms, design.intercept, request.most)
    _require_levels(design, request.dotted, found.census.nobs)
    _require_distinct_names(design.layout, design.intercept)
    if found.table.remote:
        _refuse_text_dates(design, found.table)
    _refuse_rounded_ids(design, sample)


def _require_levels(design: Encoding, dotted: Sequence[str], nobs: float) -> None:
    """Refuse a response of one class, and an ID column that `.` took in."""
    response = design.response
    if response.levels is not None and len(response.levels) < 2:
        raise DataError(
            f"The response {response.expr.text!r} has only 1 class, {response.levels[0]!r}, in "
            "the rows used. Add rows of another class."
        )
    for variable in design.variables:
        expr = variable.expr
        distinct = len(variable.levels or ()) == nobs > 2
        if distinct and isinstance(expr, Name) and expr.name in dotted:
            raise FormulaError(
                f"`.` takes in {expr.name!r}, whose values are all distinct, like an ID column's. "
                f"Leave it out with `. - {expr.source}`."
            )


@lru_cache(maxsize=1)  # a loop of fits shares its layout
def _require_distinct_names(layout: Layout, intercept: bool) -> None:
    """Refuse two coefficients of one name, which tables and tests could not tell apart."""
    owners = {"Intercept": ""} if intercept else {}
    for item in layout.terms:
        # Naming the columns of a huge matrix would take longer than fitting it.
        for name in item.column_names if len(item.columns) <= limits.COEFFICIENTS else ():
            if name in owners:
                other = f"the term {owners[name]!r}" if owners[name] else "the constant"
                raise FormulaError(
                    f"Both {other} and the term {item.name!r} would have a coefficient "
                    f"called {name!r}. Rename the column or level, or leave the term out."
                )
            owners[name] = item.name


def _refuse_rounded_ids(design: Encoding, sample: Batch) -> None:
    """Refuse labels that are long integers held as floats, in which neighbours have merged."""
    for name, (low, high) in design.ranges.items():
        if EXACT_WHOLE <= max(-low, high) <= 2.0**64 and uses_of(design)[name].as_labels:
            dtype = np.asarray(sample.columns[name]).dtype
            if dtype.kind == "f" and np.finfo(dtype).nmant < 63:
                raise DataError(
                    f"{name!r} holds labels of 16 or more digits as floats, which cannot tell "
                    "them apart. Read the column as text."
                )


def _refuse_text_dates(design: Encoding, table: Table) -> None:
    """Refuse many dates held as text on a cluster, where they are not converted."""
    for variable in design.variables:
        expr, levels = variable.expr, variable.levels or ()
        undeclared = isinstance(expr, Name) and not table.fields[expr.name].declared
        if undeclared and len(levels) > FEW_LEVELS and are_dates(levels):
            raise DataError(
                f"Column {expr.text!r} holds dates as text. Convert it to dates, or write "
                f"C({expr.source}) for a level for each."
            )
