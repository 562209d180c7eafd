"""Read the columns that some formulas need once, as a table that several fits can share."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

import numpy as np

from betahat import engine
from betahat.base.errors import warn
from betahat.design.census import Census, Checked
from betahat.design.expressions import field_of, remembered
from betahat.design.learn.survey import learn_rule, survey
from betahat.design.missing.complete_cases import Completeness
from betahat.design.plan import columns_read, expand, inputs_of
from betahat.design.reader import as_response, columns_valued, open_to_learn
from betahat.design.roles import Roles
from betahat.formula import Expr, Formula, Name, columns_of, parse
from betahat.sources import Table, as_source


def opened(formula: str, data: object, roles: Roles) -> AbstractContextManager[Table]:
    """Read what a formula needs once, as a table that several fits can share."""
    return opened_for([formula], data, list(roles.named().values()), labels=roles.labels())


@contextmanager
def opened_for(
    formulas: Sequence[str],
    data: object,
    reserved: Sequence[str],
    *,
    labels: Collection[str] = (),
    classes: bool = False,
) -> Iterator[Table]:
    """Read what several formulas need, and the `reserved` columns, which `.` leaves out.

    `labels` are the reserved columns that only tell groups apart, and `classes` says that the
    response does. Such columns keep their exact text.
    """
    source, parsed = as_source(data), [parse(formula) for formula in formulas]
    named = [*(name for formula in parsed for name in formula.columns), *reserved]
    spelled = {source.resolve(name): name for name in reversed(named)}
    needed, valued = set(named), set(reserved).difference(labels)
    for formula in parsed:
        terms = expand(formula, source, reserved)[0]
        needed.update(columns_read(formula, terms))
        valued |= columns_valued([*as_response(formula.response, classes), *inputs_of(terms)])
    # In the source's order, so that `.` expands on the table as it would on the source.
    ordered = [name for own in source.names if (name := spelled.get(own, own)) in needed]
    respelled = sorted(needed.difference(ordered))
    hidden = [spelled.get(own, own) for own in (*source.hidden, *map(source.resolve, reserved))]
    with open_to_learn(source, [*ordered, *respelled], valued) as table:
        yield replace(table, hidden=(*hidden, *respelled))


def completeness_of(
    formulas: Sequence[Formula],
    table: Table,
    roles: Roles,
    reserved: Sequence[str] = (),
    imputed: Collection[str] = (),
) -> Completeness:
    """Say what a row must have for all of some formulas, and for the `reserved` columns.

    Predictors may be missing if `roles` imputes, or their formula's text is among `imputed`.
    """
    columns = [*roles.named().values(), *reserved]
    exprs: list[Expr] = []
    for each in formulas:
        imputes = roles.impute or each.text in imputed
        inputs = [] if imputes else inputs_of(expand(each, table, columns)[0])
        exprs += [each.response, *inputs, *map(Name, each.group_columns)]
    for expr in exprs:
        field_of(expr, table.fields)
    return learn_rule(
        Completeness.of(exprs, remembered(exprs, table.fields), columns), table, roles
    )


def complete_rows(
    table: Table,
    formulas: Sequence[str],
    reserved: Sequence[str],
    imputed: Collection[str],
    counts: str | None,
) -> tuple[Table, tuple[str, ...], Census]:
    """Keep the rows that every formula can use, and return any note, and the count, of the rest.

    The formulas among `imputed` can use a row that lacks predictors.
    """
    parsed = [parse(formula) for formula in formulas]
    rule = completeness_of(parsed, table, Roles(), reserved, [parse(x).text for x in imputed])
    found = survey(table, rule.columns, Checked(), Roles(), {}, rule=rule)
    if not found.census.n_dropped:
        return found.table, (), found.census
    response = parsed[0].response
    required = {response.text, *columns_of(response), *reserved}
    census = found.census
    if counts and table.fields[counts].kind == "number":  # any other is refused later
        dropped = table.where(lambda batch: ~rule.usable(batch))
        total = engine.reduce(dropped, lambda batch: np.nansum(np.asarray(batch.columns[counts])))
        census = replace(census, dropped_counts=total)
    note = census.dropped_note(set(census.missing) - required)
    warn(note, kind="dropped_rows")
    return found.table, (note,), census
