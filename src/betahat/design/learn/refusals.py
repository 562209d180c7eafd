"""The columns and levels from which no design is learned, and what to do instead."""

from collections.abc import Mapping, Sequence

import numpy as np

from betahat.base.errors import BetahatError, DataError, FormulaError, LimitError
from betahat.base.levels import FEW_LEVELS, MAX_CLASSES
from betahat.design.census import Roles
from betahat.design.encoding import Encoding
from betahat.design.expressions import field_of, remembered, require_sensible, stateful_calls
from betahat.design.layout import MAX_COEFFICIENTS, column_names, remedy
from betahat.design.uses import uses_of
from betahat.formula import Expr, Formula, Name, Terms
from betahat.sources.batch import EXACT_WHOLE, Batch, Field
from betahat.sources.csv.text_dates import are_dates
from betahat.sources.table import Table

_MOST_POOLED = 1_000_000  # levels before pooling
FACTOR_KINDS = ("text", "boolean")


def too_many_levels(expr: Expr, most: int) -> tuple[int, BetahatError]:
    """Return the limit on a factor's levels, and the refusal past it."""
    return most, LimitError(
        f"{expr.text!r} has more than {most:,} levels, the limit on coefficients. If "
        f"it is an ID column, leave it out, as in `. - {expr.source}`, or absorb it as fixed "
        "effects, as in `y ~ x | id`; else merge rare levels." + remedy(most)
    )


def too_many_labels(expr: Expr) -> tuple[int, BetahatError]:
    """Return the limit on the labels that `lump` counts, and the refusal past it."""
    return _MOST_POOLED, LimitError(
        f"{expr.text!r} has more than {_MOST_POOLED:,} levels, the most that lump= can count. If "
        f"it is an ID column, leave it out, as in `. - {expr.source}`."
    )


def too_many_classes(expr: Expr, response: str) -> tuple[int, BetahatError]:
    """Return the limit on a response's classes, and the refusal past it."""
    if response == "number":
        return 2, DataError(
            f"The response {expr.text!r} has more than two classes, but this model needs numbers "
            "or two classes. Use multinomial, lda, qda, naive_bayes or knn."
        )
    return MAX_CLASSES, LimitError(
        f"The response {expr.text!r} has more than {MAX_CLASSES:,} classes, which is the limit. "
        "Is it an ID column? For a measurement use ols; for successes, logit with trials=."
    )


def require_suitable(
    formula: Formula,
    terms: Terms,
    kinds: Mapping[Expr, Field],
    fields: Mapping[str, Field],
    roles: Roles,
) -> None:
    """Refuse a response, power, offset or amount whose column is of the wrong kind."""
    for expr in (*kinds, *terms.offsets):
        require_sensible(expr, fields)
    if kinds[formula.response].width is not None:
        raise FormulaError(
            f"The response {formula.response.text!r} is a matrix. Fit one column at a time."
        )
    pair = [formula.response] if roles.paired else []
    # The trials are worked out from each row alone, with nothing that was learned.
    if stateful_calls(pair) or remembered(pair, fields):
        raise FormulaError(
            f"{formula.response.text} must count each row's successes and failures from that row "
            "alone, with no summary of a column or numbering of its levels. Add columns for them."
        )
    for expr in terms.powered:
        if expr in kinds and kinds[expr].kind not in FACTOR_KINDS:
            raise FormulaError(
                f"In a formula, ^ crosses terms, so {expr.source}^2 is just {expr.source}. For a "
                f"power, write I({expr.source}^2) or poly({expr.source}, 2)."
            )
    amounts = {f"{role}={name!r}": fields[name] for role, name in roles.amounts().items()}
    offsets = {f"offset({expr.text})": field_of(expr, fields) for expr in terms.offsets}
    for name, field in (amounts | offsets).items():
        if field.kind in FACTOR_KINDS or field.width is not None:
            raise DataError(f"{name} must be one column of numbers. Convert it, or name another.")


def require_levels(design: Encoding, dotted: Sequence[str], nobs: float) -> None:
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


def require_distinct_names(design: Encoding) -> None:
    """Refuse two coefficients of one name, which tables and tests could not tell apart."""
    owners = {"Intercept": "the constant"} if design.intercept else {}
    for item in design.layout.terms:
        # Naming the columns of a huge matrix would take longer than fitting it.
        names = (
            column_names(item, design.variables) if len(item.columns) <= MAX_COEFFICIENTS else ()
        )
        for name in names:
            if name in owners:
                raise FormulaError(
                    f"Both {owners[name]} and the term {item.name!r} would have a coefficient "
                    f"called {name!r}. Rename the column or level, or leave the term out."
                )
            owners[name] = f"the term {item.name!r}"


def refuse_rounded_ids(design: Encoding, sample: Batch) -> None:
    """Refuse labels that are long integers held as floats, in which neighbours have merged."""
    for name, (low, high) in design.ranges.items():
        if EXACT_WHOLE <= max(-low, high) <= 2.0**64 and uses_of(design)[name].as_labels:
            dtype = np.asarray(sample.columns[name]).dtype
            if dtype.kind == "f" and np.finfo(dtype).nmant < 63:
                raise DataError(
                    f"{name!r} holds labels of 16 or more digits as floats, which cannot tell "
                    "them apart. Read the column as text."
                )


def refuse_text_dates(design: Encoding, table: Table) -> None:
    """Refuse many dates held as text on a cluster, where they are not converted."""
    for variable in design.variables:
        expr, levels = variable.expr, variable.levels or ()
        undeclared = isinstance(expr, Name) and not table.fields[expr.name].declared
        if undeclared and len(levels) > FEW_LEVELS and are_dates(levels):
            raise DataError(
                f"Column {expr.text!r} holds dates as text. Convert it to dates, or write "
                f"C({expr.source}) for a level for each."
            )
