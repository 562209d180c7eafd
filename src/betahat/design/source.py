"""`bh.source`, which lies above `sources` since its conditions are those of formulas."""

import re
from collections.abc import Iterable
from functools import partial

import numpy as np

from betahat.base.arrays import Bools
from betahat.base.errors import FormulaError
from betahat.base.keywords import as_list, checks_keywords
from betahat.design.expressions import (
    State,
    evaluate,
    field_of,
    remembered,
    require_sensible,
    stateful_calls,
)
from betahat.design.learn.survey import learn_calls
from betahat.design.roles import Roles
from betahat.formula import (
    CONSTANTS,
    Call,
    Expr,
    Name,
    Text,
    columns_of,
    parse_expression,
    walk,
    with_constants,
)
from betahat.sources.batch import Batch, Field, Labels, Use
from betahat.sources.csv.text_dates import spells_otherwise, with_text_dates
from betahat.sources.dispatch import read_as, subset
from betahat.sources.files.options import Options
from betahat.sources.table import Keep, RowFilter, Source, Table

_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "space": " "}
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_EXAMPLE = """as in where='year < 2005 & region == "north"'"""


@checks_keywords
def source(
    path: object,
    *,
    where: str | None = None,
    separator: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    sheet: str | int | None = None,
    dates: str | None = None,
    header: int | None = None,
    skip: int | None = None,
    footer: int | None = None,
    text: str | Iterable[str] | None = None,
    missing: str | Iterable[str] | None = None,
) -> Source:
    """Choose rows, or say how to read a file. Pass the result as `data`.

    Parameters
    ----------
    path
        A path, folder, glob or open file, a list of them, or "-" for standard input. Any other
        data takes only `where`. A one-shot Arrow stream can then be used many times.
    where
        A condition, written as in a formula: 'year < 2005 & region != "north"'. Only rows for
        which it is true are used, and not those for which it is missing.
    separator
        The character between cells, or "tab", or "space" for runs of spaces and tabs.
    decimal
        "." or ",".
    encoding
        Needed for any but UTF-8, UTF-16 and Windows-1252.
    sheet
        A sheet's name, or its number from 1.
    dates
        "dmy" or "mdy", for dates such as 01/02/2024.
    header
        The number, from 1, of the line that names the columns. With 0 there is none, and they are
        called column1, column2 and so on.
    skip
        How many lines below the header are not rows, such as one of units.
    footer
        How many lines at the end are not rows.
    text
        Columns to read as categories, whatever they hold.
    missing
        The spellings of a missing value, in place of "NA" and the like. An empty cell always is.
        A number matches by value, so -999 is also "-999.0".

    Returns
    -------
    Source
        It holds no rows. To look at them, it has `len`, `columns`, `head` and `to_polars`.

    Examples
    --------
    >>> import io
    >>> import betahat as bh
    >>> bh.source(io.StringIO("x;y\\n1.250;2\\n"), decimal=",").columns
    ['x', 'y']
    >>> bh.logit("Direction ~ Lag1", bh.source("example:smarket", where="Year < 2005")).nobs
    998
    """
    options = Options(
        separator=_SEPARATOR_NAMES.get(str(separator), separator),
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
        dates=dates,
        header=header,
        skip=skip,
        footer=footer,
        text=_strings(text) or (),
        missing=_strings(missing),
    )
    data = read_as(path, options)
    return data if where is None else subset(data, _condition_rule(where, data))


def _strings(given: object) -> tuple[str, ...] | None:
    return None if given is None else tuple(map(str, as_list(given)))


def _condition_rule(where: str, source: Source) -> RowFilter:
    """Parse a condition and find its columns. No row is read."""
    if not isinstance(where, str) or not where.strip():
        raise FormulaError(f"where must be a condition, written as text, {_EXAMPLE}.")
    constants = [name for name in CONSTANTS if not source.find(name)]
    condition = with_constants(parse_expression(where), constants)
    names = columns_of(condition)
    if not names:
        raise FormulaError(f"where={where!r} names no column. Compare one, {_EXAMPLE}.")
    for name in names:
        source.resolve(name)
    return RowFilter(
        dict.fromkeys(names, Use()),
        partial(_prepare, condition),
        rows=f"only the rows where {condition.text}",
        if_empty=f"No row is left by where={where!r}. Check the condition against the data.",
    )


def _prepare(condition: Expr, table: Table) -> tuple[Table, Keep]:
    """Check a condition's types, and learn what it needs, such as a mean."""
    names = _matched_with_dates(condition, table)
    table = with_text_dates(table, dict.fromkeys(names, Use()), names)
    table = _with_needed_dates(condition, table)
    if _checked(condition, table).kind != "boolean":
        raise FormulaError(
            f"where must be true or false in each row, and {condition.text} is not. Compare it "
            f"with a value, {_EXAMPLE}."
        )
    state = learn_calls(
        stateful_calls([condition]), remembered([condition], table.fields), table, Roles()
    )
    return table, partial(_holds, condition, state)


def _with_needed_dates(clause: Expr, table: Table) -> Table:
    """Convert the text that a clause uses as dates, however few values it has."""
    if isinstance(clause, Call) and clause.function in ("&", "|", "!"):
        for part in clause.args:
            table = _with_needed_dates(part, table)
        return table
    try:
        _checked(clause, table)
    except FormulaError:
        names = columns_of(clause)
        return with_text_dates(table, dict.fromkeys(names, Use()), names)
    return table


def _matched_with_dates(condition: Expr, table: Table) -> list[str]:
    """Name the columns that are tested for equality with ISO dates alone, and would fail as text.

    As text, "13/02/2024" and "2024-02-13T00:00:00" would both differ from "2024-02-13".
    """
    texts: dict[str, list[str]] = {}
    for part in walk(condition):
        if isinstance(part, Call) and part.function in ("==", "!=", "%in%"):
            quoted = [x.value for x in walk(part) if isinstance(x, Text)]
            for name in (side.name for side in part.args if isinstance(side, Name)):
                texts.setdefault(name, []).extend(quoted)
    dated = (name for name, own in texts.items() if own and all(map(_ISO_DATE.match, own)))
    return [name for name in dated if spells_otherwise(table, name, texts[name])]


def _checked(condition: Expr, table: Table) -> Field:
    field = field_of(condition, table.fields)
    require_sensible(condition, table.fields)
    return field


def _holds(condition: Expr, state: State, batch: Batch) -> Bools:
    """Mark the rows in which a condition is true, and neither false nor missing."""
    truth = evaluate(condition, batch, state)
    assert isinstance(truth, Labels)
    return np.array([*truth.labels, False], bool).take(truth.codes)
