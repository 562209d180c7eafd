"""`bh.source`, which lies above `sources` since its conditions are those of formulas."""

from collections.abc import Iterable

from betahat.base.keywords import as_list, checks_keywords
from betahat.design.where import condition_rule
from betahat.sources.dispatch import read_as, subset
from betahat.sources.files.options import Options
from betahat.sources.table import Source

_SEPARATOR_NAMES = {"tab": "\t", r"\t": "\t", "space": " "}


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

    Examples
    --------
    >>> import io
    >>> import betahat as bh
    >>> bh.source(io.StringIO("x;y\\n1.250;2\\n"), decimal=",").names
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
    return data if where is None else subset(data, condition_rule(where, data))


def _strings(given: object) -> tuple[str, ...] | None:
    return None if given is None else tuple(map(str, as_list(given)))
