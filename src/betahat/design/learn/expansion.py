"""Expand a formula on a source's columns, and list those that it reads."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from betahat.design.census import Roles
from betahat.design.uses import as_response, columns_valued
from betahat.formula import (
    CONSTANTS,
    Expr,
    Formula,
    Name,
    Terms,
    columns_of,
    with_constants,
)
from betahat.sources.table import Source

NO_ROLES = Roles()


def expand(formula: Formula, source: Source, reserved: Sequence[str]) -> tuple[Terms, list[str]]:
    """Expand a formula on a source's columns; also return those that only `.` brought in."""
    spelled = {source.resolve(name): name for name in formula.columns}
    unavailable = (*columns_of(formula.response), *formula.absorbed_columns, *reserved)
    taken = set(map(source.resolve, unavailable))
    dot = []
    if formula.has_dot:
        dot = [name for name in source.names if name not in taken and name not in source.hidden]
    terms = formula.expand(tuple(spelled.get(name, name) for name in dot))
    if constants := [name for name in CONSTANTS if name in formula.text and not source.find(name)]:
        filled = partial(with_constants, names=constants)
        terms = replace(
            terms,
            terms=tuple(tuple(map(filled, term)) for term in terms.terms),
            offsets=tuple(map(filled, terms.offsets)),
        )
    return terms, [name for name in dot if name not in spelled]


def expressions_of(formula: Formula, terms: Terms) -> list[Expr]:
    """List the response, the terms' variables, the offsets and the absorbed columns."""
    variables = (expr for term in terms.terms for expr in term)
    return [formula.response, *variables, *terms.offsets, *map(Name, formula.absorbed_columns)]


def columns_read(formula: Formula, terms: Terms, roles: Roles = NO_ROLES) -> list[str]:
    """List the columns that a fit reads."""
    names = [name for expr in expressions_of(formula, terms) for name in columns_of(expr)]
    return list(dict.fromkeys([*names, *roles.named().values()]))


def valued_by(formula: Formula, terms: Terms, classes: bool) -> set[str]:
    """Name the columns that a formula uses as more than labels."""
    exprs = [*(expr for term in terms.terms for expr in term), *terms.offsets]
    return columns_valued([*as_response(formula.response, classes), *exprs])
