"""How a formula or a fitted model uses each column, which bears on how text is read."""

from collections.abc import Collection, Iterable, Mapping

from betahat.design.encoding import Encoding
from betahat.design.value_labels import with_value_labels
from betahat.formula import Call, Expr, Name, bind, columns_of, unwrapped
from betahat.sources.batch import Use
from betahat.sources.csv.text_dates import with_text_dates
from betahat.sources.table import Source, Table


def columns_valued(exprs: Iterable[Expr]) -> set[str]:
    """Name the columns whose values matter, unlike those that only `C()` takes as labels."""
    valued: set[str] = set()
    for expr in exprs:
        if isinstance(expr, Call) and (call := bind(expr)).function.as_labels:
            valued |= columns_valued(x for x in call.operands if not isinstance(x, Name))
        else:
            valued.update(columns_of(expr))
    return valued


def as_response(expr: Expr, classes: bool) -> list[Expr]:
    """List a response for `columns_valued`, unless it is a column of classes."""
    return [] if classes and isinstance(expr, Name) else [expr]


def open_to_learn(source: Source, names: Collection[str], valued: Collection[str]) -> Table:
    """Open columns for a fit. Those not in `valued` serve only as labels."""
    uses = {name: Use(as_labels=name not in valued) for name in names}
    table = source.open(names, uses=uses)
    if isinstance(source, Table):
        return table  # whoever opened it has settled the types, for every fit that shares it
    return _with_dates(table, {name: uses[name] for name in names if name in valued}, False)


def open_as_fitted(design: Encoding, source: Source, names: Collection[str]) -> Table:
    """Open columns, reading those that a design knows as they were read for its fit."""
    known = [name for name in names if name in design.fields]
    expect = {name: design.fields[name].kind for name in known}
    uses = uses_of(design)
    table = source.open(names, expect, uses)
    for name in known:
        table = with_value_labels(table, name, design.fields[name])
    return _with_dates(table, {name: uses[name] for name in known if expect[name] == "date"}, True)


def uses_of(design: Encoding) -> dict[str, Use]:
    """Describe what a design does with each of its columns."""
    response = design.response
    exprs = [*as_response(response.expr, response.levels is not None), *design.offsets]
    valued = columns_valued([*exprs, *(variable.expr for variable in design.variables)])
    valued.update(design.roles.amounts().values())
    levels = {
        column.name: variable.levels
        for variable in (response, *design.variables)
        if variable.levels and isinstance(column := unwrapped(variable.expr), Name)
    }
    levels = {name: key.labels for name, key in design.keys.items()} | levels
    return {
        name: Use(name not in valued, levels.get(name, ()), field.convention)
        for name, field in design.fields.items()
    }


def _with_dates(table: Table, uses: Mapping[str, Use], required: bool) -> Table:
    try:
        return with_text_dates(table, uses, list(uses) if required else ())
    except BaseException:
        table.close()
        raise
