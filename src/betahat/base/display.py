"""How results look in a terminal and in a notebook, from one description of each."""

import math
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from itertools import compress
from numbers import Integral, Real
from textwrap import fill
from typing import TYPE_CHECKING, Any

from betahat.base.namespaces import checks_methods, features_of, not_in_result, public_names

if TYPE_CHECKING:
    import polars as pl

MOST_ROWS = 200
_WIDTH = 100
_LEAST_DIGITS, _MOST_DIGITS = 3, 10  # significant digits in a table, without an exponent
_STYLE = (
    "<style>.betahat table{border-collapse:collapse;margin:.6em 0}"
    ".betahat td,.betahat th{padding:.15em .7em;text-align:right;"
    "font-variant-numeric:tabular-nums}.betahat .text{text-align:left}"
    ".betahat caption{text-align:left;font-weight:600}</style>"
)


@dataclass(frozen=True)
class Grid:
    """A table to show: columns of equal length, by heading."""

    columns: Mapping[str, Any]
    caption: str = ""
    most_rows: int = MOST_ROWS  # the rest are only counted

    @classmethod
    def of(cls, frame: "pl.DataFrame", caption: str = "") -> "Grid":
        """Show a Polars frame."""
        return cls(frame.to_dict(as_series=False), caption)


@dataclass(frozen=True)
class Summary:
    """What a result shows: a title, facts, tables, closing facts, then notes."""

    title: str
    facts: Sequence[tuple[str, str]] = ()
    grids: Sequence[Grid] = ()
    closing: Sequence[tuple[str, str]] = ()
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        notes = [
            fill(f"Note: {printable(note)}", _WIDTH, subsequent_indent="  ", break_on_hyphens=False)
            for note in self.notes
        ]
        sections = [
            [printable(self.title), *_fact_lines(self.facts)],
            *(list(_grid_lines(grid)) for grid in self.grids),
            _fact_lines(self.closing),
            notes,
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = [
            f"<p><strong>{escape(self.title)}</strong></p>",
            _facts_html(self.facts),
            *map(_grid_html, self.grids),
            _facts_html(self.closing),
            *(f"<p>Note: {escape(note)}</p>" for note in self.notes),
        ]
        return f'<div class="betahat">{_STYLE}{"".join(parts)}</div>'


class Displayed:
    """Gives a result its printed and notebook forms. Declare it `@dataclass(repr=False)`."""

    def summary(self) -> Summary:
        """Describe the result as `print` shows it."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return str(self.summary())

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def __init_subclass__(cls) -> None:
        checks_methods(cls)

    def __dir__(self) -> set[str]:
        return public_names(self)

    def _features(self) -> set[str]:
        return features_of(self)

    if not TYPE_CHECKING:  # which would then accept any name

        def __getattr__(self, name: str) -> Any:
            raise not_in_result(self, name, f"This {type(self).__name__}", "result")


def frame(columns: Mapping[str, Any]) -> "pl.DataFrame":
    """Make a Polars frame, loading Polars only now."""
    import polars as pl

    series = [pl.Series(name, values, strict=False) for name, values in columns.items()]
    return series[0].to_frame().hstack(series[1:], in_place=True) if series else pl.DataFrame()


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def number(value: float, digits: int = 5) -> str:
    """Write a number to `digits` significant digits, keeping every digit of a whole part."""
    if not math.isfinite(value):
        return "NaN" if math.isnan(value) else f"{value:+}"
    if 10 ** (digits - 1) <= abs(value) < 1e10:
        return f"{value:.0f}"
    return f"{value:.{digits}g}"


def p_text(p: float) -> str:
    """Write a p-value; one that underflows is not called zero."""
    return "<1e-300" if p < 1e-300 else number(p, 3)


def described_test(statistic: float, df: int, df_denominator: float, p: float) -> str:
    """Write an F test, or a chi-squared test if `df_denominator` is infinite."""
    second = "" if math.isinf(df_denominator) else f" and {round(df_denominator, 2):,.15g}"
    return f"{number(statistic)} on {df:,}{second} df, p {p_text(p)}"


def _aligned(values: Sequence[float], digits: int, most_decimals: int) -> list[str]:
    """Format a column of numbers with a common number of decimals.

    The largest gets `digits` significant digits, and the others nearly as many. A number too small
    or too large for that is written with an exponent.
    """
    powers = [math.floor(math.log10(abs(x))) if 0 < abs(x) < 1e10 else None for x in values]
    top = max((power for power in powers if power is not None), default=0)
    max_decimals = min(most_decimals, _MOST_DIGITS - 1 - max(top, 0))
    lowest = _LEAST_DIGITS - 1 - max_decimals  # the least power that needs no exponent
    fixed_powers = {power for power in powers if power is not None and power >= lowest}
    decimals = 0
    if fixed_powers:
        wanted = max(digits - 1 - top, max(digits - 1, _LEAST_DIGITS) - 1 - min(fixed_powers))
        decimals = min(max(wanted, 0), max_decimals)
    plain = [x == 0 or power in fixed_powers for x, power in zip(values, powers, strict=True)]
    fractions = (f"{x:.{decimals}f}".partition(".")[2] for x in compress(values, plain))
    decimals = max((len(fraction.rstrip("0")) for fraction in fractions), default=0)
    return [
        f"{x + 0.0:.{decimals}f}" if is_plain else _with_exponent(x, digits)
        for x, is_plain in zip(values, plain, strict=True)
    ]


def _with_exponent(value: float, digits: int) -> str:
    return f"{value:.{digits - 1}e}" if math.isfinite(value) else number(value)


def _column(heading: str, values: Sequence[Any]) -> list[str]:
    indices, texts = [], [""] * len(values)
    for index, value in enumerate(values):
        if isinstance(value, float) or (
            isinstance(value, Real) and not isinstance(value, Integral)
        ):
            indices.append(index)
        elif value is not None:
            texts[index] = printable(str(value))
    is_p = heading == "p_value"
    formatted = _aligned([float(values[k]) for k in indices], *((3, 6) if is_p else (5, 9)))
    for index, text in zip(indices, formatted, strict=True):
        texts[index] = p_text(0) if is_p and values[index] < 1e-300 else text
    return [printable(heading), *texts]


def cells_of(grid: Grid, most_rows: int = MOST_ROWS) -> tuple[list[list[str]], list[bool], str]:
    """Format a grid: each column as text, whether each is left-aligned, and a note of rows cut."""
    columns = {heading: list(values) for heading, values in grid.columns.items()}
    hidden = max(map(len, columns.values()), default=0) - most_rows
    texts = [_column(heading, values[:most_rows]) for heading, values in columns.items()]
    is_text = [any(isinstance(value, str) for value in values) for values in columns.values()]
    return texts, is_text, f"... and {hidden:,} more rows" if hidden > 0 else ""


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        0 if unicodedata.combining(char) else 1 + (unicodedata.east_asian_width(char) in "WF")
        for char in text
    )


def _grid_lines(grid: Grid) -> Iterator[str]:
    texts, is_text, cut_note = cells_of(grid, grid.most_rows)
    widths = [max(map(_width, column)) for column in texts]
    if grid.caption:
        yield printable(grid.caption)
    for row in zip(*texts, strict=True):
        gaps = [" " * (width - _width(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = zip(row, gaps, is_text, strict=True)
        yield "  ".join(cell + gap if left else gap + cell for cell, gap, left in cells).rstrip()
    if cut_note:
        yield cut_note


def _fact_lines(facts: Sequence[tuple[str, str]]) -> list[str]:
    width = max((len(name) for name, _ in facts), default=0) + 1
    return [printable(f"{name + ':':<{width}} {value}") for name, value in facts]


def _grid_html(grid: Grid) -> str:
    """Write a grid as an HTML table, with all text escaped."""
    texts, is_text, cut_note = cells_of(grid, grid.most_rows)
    classes = [' class="text"' if left else "" for left in is_text]
    rows = []
    for index, row in enumerate(zip(*texts, strict=True)):
        tag = "td" if index else "th"
        cells = (f"<{tag}{c}>{escape(cell)}</{tag}>" for cell, c in zip(row, classes, strict=True))
        rows.append(f"<tr>{''.join(cells)}</tr>")
    caption = f"<caption>{escape(grid.caption)}</caption>" if grid.caption else ""
    return f"<table>{caption}{''.join(rows)}</table>" + (f"<p>{cut_note}</p>" if cut_note else "")


def _facts_html(facts: Sequence[tuple[str, str]]) -> str:
    rows = "".join(
        f'<tr><th class="text">{escape(name)}</th><td class="text">{escape(value)}</td></tr>'
        for name, value in facts
    )
    return f"<table>{rows}</table>" if rows else ""
