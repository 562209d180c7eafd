"""A row's values in SQL: reading them from columns, converting them, and finding their levels."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from sqlglot import exp

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError
from betahat.base.levels import (
    ANSWERS,
    MISSING_LEVEL,
    OTHER_LEVEL,
    Label,
    Labelled,
    code_of,
    label_text,
    loose_text,
)
from betahat.design.cleaning import Cleaning
from betahat.design.variables import Variable
from betahat.formula.functions.conditions import days_of
from betahat.formula.functions.values import as_labels, at_precision_of
from betahat.results.sql.query import Operand, Query, Sql
from betahat.sources.batch import EXACT_WHOLE, Batch, Column, Field, Kind, Labels
from betahat.sources.csv.missing import MISSING, NO_NUMBER

_WITHOUT_NAN = "NULLIF(CAST(x AS DOUBLE PRECISION), CAST('NaN' AS DOUBLE PRECISION))"
# Any column of SQLite may hold text such as NA, which a cast alone would take for zero.
# NUMERIC itself would be written as REAL, which rounds long integers.
_SQLITE_NUMBER = "CASE WHEN CAST(x AS NUMERIC_TYPE) = x THEN CAST(x AS REAL) END"
_NUMBER = {"postgres": _WITHOUT_NAN, "duckdb": _WITHOUT_NAN, "sqlite": _SQLITE_NUMBER}
_SPELLED_NUMBER = {
    "postgres": "CASE WHEN x ~ '^ *[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)? *$' "
    "THEN CAST(x AS DOUBLE PRECISION) END",
    "duckdb": "NULLIF(TRY_CAST(x AS DOUBLE), CAST('NaN' AS DOUBLE))",
    "sqlite": _SQLITE_NUMBER,
}
# Only a time with a zone is read as one, since the others would be put in the session's zone.
# Whole ticks are divided, so that a time is rounded once and equals the same time in a formula.
_DAYS = {
    "postgres": "CAST(1000000 * CASE WHEN CAST(PG_TYPEOF(x) AS TEXT) = 'timestamp with time zone' "
    "THEN EXTRACT(EPOCH FROM CAST(x AS TIMESTAMPTZ)) "
    "ELSE EXTRACT(EPOCH FROM CAST(x AS TIMESTAMP)) END AS DOUBLE PRECISION) / 86400000000",
    "duckdb": "CASE WHEN TYPEOF(x) = 'TIMESTAMP WITH TIME ZONE' "
    "THEN EPOCH_US(CAST(x AS TIMESTAMPTZ)) ELSE EPOCH_US(CAST(x AS TIMESTAMP)) END / 86400000000",
    "sqlite": "ROUND((JULIANDAY(x) - 2440587.5) * 86400000) / 86400000",
}
_IS_SINGLE = {"postgres": "CAST(PG_TYPEOF(x) AS TEXT) = 'real'", "duckdb": "TYPEOF(x) = 'FLOAT'"}
_AS_WRITTEN = (
    "CASE WHEN single THEN CAST(CAST(CAST(x AS REAL) AS TEXT) AS DOUBLE PRECISION) ELSE x END"
)
# Veltkamp's split keeps the first 24 bits, where a cast could overflow, and in SQLite too.
_AS_SINGLE = "CASE WHEN ABS(x) < 1e38 THEN x * 536870913 - (x * 536870913 - x) ELSE x END"
_TRUTH = (
    "CASE WHEN x IN ('true', 'yes', '1', '1.0') THEN 1 "
    "WHEN x IN ('false', 'no', '0', '0.0') THEN 0 END"
)
# DuckDB's reader of CSV makes booleans of these words, and PostgreSQL's booleans accept them.
_AS_BOOLEANS = {"true": ("true", "yes", "y", "t"), "false": ("false", "no", "n", "f")}
_IS_BOOLEAN = {
    "postgres": "CAST(PG_TYPEOF(x) AS TEXT) = 'boolean'",
    "duckdb": "TYPEOF(x) = 'BOOLEAN'",
}
_IS_NUMBER = {
    "postgres": "CAST(PG_TYPEOF(x) AS TEXT) ~ '^((small|big)int|integer|real|double|numeric)'",
    "duckdb": "REGEXP_MATCHES(TYPEOF(x), '^([A-Z]*INT|FLOAT|DOUBLE|DECIMAL)')",
    "sqlite": "TYPEOF(x) IN ('integer', 'real')",
}
_NUMBER_TEXT = {
    dialect: "CASE WHEN x = FLOOR(x) AND ABS(x) < 1e18 THEN CAST(CAST(x AS BIGINT) AS TEXT) "
    f"WHEN x IS NOT NULL THEN {to_15_digits} END"
    for dialect, to_15_digits in [
        ("postgres", "CAST(CAST(CAST(x AS NUMERIC) AS DOUBLE PRECISION) AS TEXT)"),
        ("duckdb", "PRINTF('%.15g', x)"),
        ("sqlite", "PRINTF('%.15g', x)"),
    ]
}
_LONG_TEXT = (
    f"CASE WHEN ABS(x) BETWEEN {int(EXACT_WHOLE)} AND 9.2e18 "
    "THEN CAST(COALESCE(CAST(stored AS BIGINT), CAST(x AS BIGINT)) AS TEXT) ELSE other END"
)


class Inexpressible(BetahatError):
    """Why a term has no SQL. Whoever knows the term's name puts it in the refusal."""


class Value(NamedTuple):
    """One value in each row. Dates are days since 1970, and truth is 1 or 0."""

    sql: Sql
    kind: Kind = "number"
    labels: Sequence[Label] = ()  # those that text is known to take
    typed: bool = False  # as for `Field`
    column: Sql | None = None  # as it is stored, which may be more or less exact than a float


# The weighted sum of a term's columns, given the weights.
Combination = Callable[[Floats], Sql]


def read(query: Query, cleaning: Cleaning, words: Iterable[Label]) -> Value:
    """Read a column as `design.cleaning` does, with NULL for every kind of missing value.

    `words` are the labels that the model may know it by, the likeliest first.
    """
    name, fitted, column = cleaning.name, cleaning.fitted, query.column(cleaning.name)
    if fitted.width is not None:
        raise Inexpressible(f"{name!r} is an array, and a table has only single columns")
    if fitted.kind == "text":
        return _read_text(query, cleaning, words)
    if fitted.kind == "boolean":
        sql = query.sql(_TRUTH, x=query.sql("LOWER(TRIM(CAST(x AS TEXT)))", x=column))
    else:
        sql = query.sql(_DAYS if fitted.kind == "date" else _NUMBER, x=column)
        for code in cleaning.missing_days if fitted.kind == "date" else cleaning.missing_numbers:
            sql = query.sql("NULLIF(x, code)", x=sql, code=float(code))
    return Value(query.step(sql, name), fitted.kind, column=column)


def _stored_text(query: Query, cleaning: Cleaning, words: Iterable[Label]) -> Sql:
    """Give a column's text, or the label that is meant where its type makes that another."""
    column = query.column(cleaning.name)
    sql = text = query.sql("CAST(x AS TEXT)", x=column.copy())
    known = [word for word in (*cleaning.fitted.declared, *words) if isinstance(word, str)]
    truths = {
        truth: word
        for truth, own in _AS_BOOLEANS.items()
        if (word := next((x for x in known if x.lower() in own), None))
    }
    for has_type, meant in ((_IS_BOOLEAN, truths), (_IS_NUMBER, _labels_of_codes(cleaning))):
        branches = [(query.text(old), query.text(new)) for old, new in meant.items() if old != new]
        if branches and query.dialect in has_type:
            label = query.case(branches, text.copy(), of=text.copy())
            sql = query.case([(query.sql(has_type, x=column.copy()), label)], sql.copy())
    return sql


def _labels_of_codes(cleaning: Cleaning) -> dict[str, str]:
    """Find the label of each code that as text would pass for a value label, such as "2"."""
    labelled = (x for x in cleaning.fitted.declared if isinstance(x, Labelled))
    texts = [x for x in labelled if x.removeprefix("-").isdecimal()]
    labels = _cleaned(cleaning, Field("number"), np.array(texts, float)) if texts else []
    return {text: label_text(x) for text, x in zip(texts, labels, strict=True) if x is not None}


def _cleaned(cleaning: Cleaning, found: Field, column: Column) -> list[Label | None]:
    for step in cleaning.steps(found)[1]:
        column = step(column, Batch({}, np.arange(len(column))))
    return labels_of(column)


def _read_text(query: Query, cleaning: Cleaning, words: Iterable[Label]) -> Value:
    fitted, levels = cleaning.fitted, cleaning.use.levels
    sql = _stored_text(query, cleaning, words)
    if fitted.typed or cleaning.respells:
        spaced = [query.text(x) for x in levels if isinstance(x, str) and x != x.strip()]
        trimmed = query.sql("TRIM(x)", x=sql)
        sql = query.case([(query.among(sql.copy(), spaced), sql.copy())] * bool(spaced), trimmed)
    # The cleaning itself says what becomes of the spellings that may be special.
    codes = fitted.convention.missing if fitted.convention else None
    texts = [
        "",
        *sorted(MISSING | NO_NUMBER),
        *(codes or ()),
        *spellings([*levels, *fitted.declared]),
    ]
    texts = list(dict.fromkeys(texts))
    cleaned = _cleaned(cleaning, Field("text"), Labels(np.arange(len(texts)), texts))
    pairs = list(zip(texts, cleaned, strict=True))
    if blank := [query.text(text) for text, label in pairs if label is None]:
        sql = query.step(sql, cleaning.name)
        sql = query.case([(query.sql("NOT x", x=query.among(sql.copy(), blank)), sql)])
    changes = [(text, label_text(x)) for text, x in pairs if x is not None]
    if renamed := [(query.text(old), query.text(new)) for old, new in changes if old != new]:
        sql = query.step(sql, cleaning.name)
        sql = query.case(renamed, sql, of=sql.copy())
    return Value(query.step(sql, cleaning.name), "text", fitted.declared, fitted.typed)


def labels_of(column: Column) -> list[Label | None]:
    """List a column's values, with None for those that are missing."""
    coded = as_labels(column)
    return [None if code < 0 else coded.labels[code] for code in coded.codes]


def spellings(labels: Iterable[Label]) -> dict[str, Label]:
    """Map the ways in which a database may write labels as text to what a frame would hold."""
    own = {label_text(label): label for label in labels}
    others: dict[str, Label] = {}
    for text, label in own.items():
        if text.lower() in ANSWERS:
            others |= {x: x for x in (text.lower(), text.upper(), text.title())}
        try:
            number = float(code_of(label))
        except ValueError:
            others[str(code_of(label))] = code_of(label)
        else:
            if abs(number) < EXACT_WHOLE:
                held = label if isinstance(label, bool) else number
                others |= dict.fromkeys((label_text(number), repr(number)), held)
    return own | {text: x for text, x in others.items() if text not in own}


class Precision(NamedTuple):
    """That in which a value is compared: float32 if all the columns that it comes from are."""

    query: Query
    is_single: Sql | bool  # where the database has float32, only it can tell

    @classmethod
    def of(cls, query: Query, columns: Iterable[Cleaning]) -> "Precision":
        """Find the precision of what is computed from some columns."""
        numbers = {own.name: own for own in columns if own.fitted.kind in ("number", "date")}
        if not (unsure := [name for name, own in numbers.items() if not own.rounds]):
            return cls(query, bool(numbers))
        if query.dialect not in _IS_SINGLE or any(numbers[x].fitted.kind == "date" for x in unsure):
            return cls(query, False)
        tests = [query.sql(_IS_SINGLE, x=query.column(name)) for name in unsure]
        return cls(query, query.chain(exp.And, tests))

    def of_value(self, x: Sql) -> Sql:
        """Round a float."""
        return self.query.step(self._either(self.query.sql(_AS_SINGLE, x=x.copy()), x))

    def of_constant(self, x: float) -> Operand:
        """Round a constant, as `at_precision_of` does."""
        single = float(at_precision_of(np.empty(0, np.float32), np.array([x], np.float64))[0])
        return x if single == x else self._either(single, x)

    def _either(self, single: Operand, double: Operand) -> Operand:
        if isinstance(self.is_single, bool):
            return single if self.is_single else double
        return self.query.case([(self.is_single.copy(), single)], double)


def _as_written(query: Query, value: Value) -> Sql:
    """Give a number as a label has it, so that the 0.2 of a float32 column is 0.2."""
    if value.kind != "number" or not value.column or query.dialect not in _IS_SINGLE:
        return as_number(query, value)
    single = query.sql(_IS_SINGLE, x=value.column.copy())
    return query.step(query.sql(_AS_WRITTEN, x=value.sql, single=single))


def as_number(query: Query, value: Value) -> Sql:
    """Give a value as a float; text as the number that it spells."""
    if value.kind == "text":
        return query.sql(_SPELLED_NUMBER, x=value.sql)
    is_float = value.kind != "boolean" and not value.sql.is_number
    return value.sql.copy() if is_float else query.as_float(value.sql)


def as_text(query: Query, value: Value, truths: tuple[str, str] = ("FALSE", "TRUE")) -> Sql:
    """Give a value as text."""
    if value.kind == "boolean":
        return query.case(enumerate(map(query.text, truths)), of=value.sql.copy())
    if value.kind == "text":
        return value.sql.copy()
    text = query.sql(_NUMBER_TEXT, x=_as_written(query, value))
    if value.kind != "number" or not value.column:
        return text
    return query.sql(_LONG_TEXT, x=value.sql, stored=value.column, other=text)


def by_level(query: Query, value: Value, factor: Variable, otherwise: int | None) -> Sql:
    """Find the code of a value's level. Missing values too get `otherwise`."""
    levels, x = factor.levels or (), query.step(value.sql)
    if value.kind == "text":
        known = spellings(levels)
        codes = [factor.own_codes(Labels(np.zeros(1, int), [x]))[0] for x in known.values()]
        pairs = zip(known, map(int, codes), strict=True)
        return query.case(((query.text(t), k) for t, k in pairs if k >= 0), otherwise, of=x)
    found = ((_level_number(level, value.kind), k) for k, level in enumerate(levels))
    numbers = [(number, k) for number, k in found if number is not None]
    if any(abs(number) >= EXACT_WHOLE for number, _ in numbers):
        if value.column is None:
            raise Inexpressible("its levels have more digits than a float")
        return query.case(numbers, otherwise, of=value.column.copy())
    if all(number % 1 == 0 for number, _ in numbers):
        return query.case(numbers, otherwise, of=x)
    # A level is named by 15 digits, and so stands for a range.
    x, branches = _as_written(query, value), []
    for number, code in numbers:
        last_digit = 10.0 ** (np.floor(np.log10(abs(number) or 1e-200)) - 14)
        within = np.spacing(np.float32(abs(number))) if factor.single else last_digit
        near = query.sql("ABS(x - level) <= half", x=x, level=float(number), half=float(within) / 2)
        branches.append((near, code))
    return query.case(branches, otherwise)


def _level_number(level: Label, kind: Kind) -> float | None:
    if level in (MISSING_LEVEL, OTHER_LEVEL):
        return None
    if not isinstance(code := code_of(level), str):
        return int(code) if isinstance(code, bool) else code
    if kind == "date":
        return days_of(code)
    text = loose_text(code, numeric=True)
    try:
        return int(text) if text.lstrip("-").isdecimal() else float(text)
    except ValueError:
        return {"false": 0, "true": 1}.get(text)
