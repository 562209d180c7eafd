"""Recognise panels and unsorted series, whose neighbouring rows are not neighbouring times.

Units and seasons can make the same pattern of rows, so a column's name helps to tell them apart.
"""

import re
from collections.abc import Sequence
from itertools import product

import numpy as np

from betahat.base.arrays import Array
from betahat.base.errors import BetahatError, warn
from betahat.design import Rows
from betahat.design.groups import Grouping
from betahat.design.learn.groups import learn_groupings
from betahat.formula import Name, unwrapped
from betahat.sources import Batch

# Names of what one series never repeats, of what it never goes back in, and of what may recur.
_INSTANT = re.compile(r"t|time|date|wave", re.IGNORECASE)
_ADVANCING = re.compile(r"year|yr|period", re.IGNORECASE)
_CALENDAR = re.compile(
    r"season|quarter|qtr|month|week|day|hour|year|period|regime|(^|_)(q|m|mo|mon|dow|hr|yr)($|_)",
    re.IGNORECASE,
)
_MANY_UNITS = 10


def check_series(rows: Rows) -> list[str]:
    """Refuse HAC errors on several series, and warn if the one series seems out of order."""
    design = rows.design
    if design.absorbed:
        raise _panel(f"{design.absorbed[0].name} has fixed effects")
    cores = ((unwrapped(own.expr), own) for own in design.variables if own.levels)
    factors = [core.name for core, _ in cores if isinstance(core, Name)]
    kinds = {n: design.fields[n].kind for n in design.inputs if design.fields[n].width is None}
    instants = [n for n, kind in kinds.items() if kind == "date" or _INSTANT.fullmatch(n)]
    clocks = [*instants, *(n for n in kinds if _ADVANCING.fullmatch(n))]
    names = [n for n in dict.fromkeys([*factors, *clocks]) if n in design.scorable.required]
    groupings = learn_groupings(rows.table, [[name] for name in names], {}) if names else ()
    times = [own for own in groupings if own.columns[0] in clocks]
    # A time for each row shows one series, whatever phases or regimes its factors mark.
    if not any(_orders_rows(own, rows) for own in times):
        _refuse_panel(rows, groupings, clocks, instants)
    times = [own for own in times if len(own) > rows.census.n_rows / 2]
    times = [own for own in times if kinds[own.columns[0]] != "text"]  # whose order is unknown
    if not times or any(_is_sorted(own, rows) for own in times):
        return []
    # No refusal, since a temperature `t`, a duration or a date of birth looks just the same.
    return warn(
        "HAC errors follow the order of the rows, which is not that of "
        f"{times[0].columns[0]!r}. If that is the series' time, these errors may be far too "
        "small: sort the rows by it, or use cluster= if they are several series."
    )


def _refuse_panel(
    rows: Rows, groupings: Sequence[Grouping], clocks: Sequence[str], instants: Sequence[str]
) -> None:
    """Refuse columns whose values repeat as a panel's units or times do."""
    n_rows = rows.census.n_rows
    repeated = {own.columns[0]: own for own in groupings if 2 <= len(own) <= n_rows / 2}
    units = [n for n in repeated if n not in clocks and not _CALENDAR.search(n)]

    pairs = [(unit, other) for unit, other in product(units, repeated) if unit != other]
    keys = {name: own.keys[0] for name, own in repeated.items()}
    for (unit, other), cells in zip(pairs, learn_groupings(rows.table, pairs, keys), strict=True):
        if len(cells) == n_rows:
            raise _panel(f"there is one row for each {unit} and {other}", unit)

    def tally(batch: Batch) -> dict[str, tuple[Array, Array]]:
        found = {}
        for name, own in repeated.items():
            steps = np.sign(np.diff(codes := own.codes(batch)))
            found[name] = np.bincount(codes, minlength=len(own)), np.bincount(steps + 1, None, 3)
        return found

    for name, (sizes, steps) in (rows.reduce_batches(tally) if repeated else {}).items():
        if len(sizes) < 3:
            continue
        if name in units and (len(sizes) >= _MANY_UNITS or np.ptp(sizes) == 0):
            raise _panel(f"{name} divides the rows among {len(sizes):,} units", name)
        starts_again = rows.design.fields[name].kind != "text" and steps[0] and steps[2]
        if name in instants or (name in clocks and starts_again):
            raise _panel(f"the values of {name} recur")


def _panel(sign: str, unit: str | None = None) -> BetahatError:
    """Say what shows a panel, and what to cluster by."""
    column = repr(unit) if unit else " with the units' column"
    return BetahatError(
        f"HAC errors follow one series in the order of its rows, but {sign}, as in a panel. "
        f"Use cluster={column} in place of vcov, which allows for any serial correlation within "
        "units. If this is one series, give its seasons as terms named for the calendar, such "
        "as C(month), and its time as a column that only rises."
    )


def _is_sorted(clock: Grouping, rows: Rows) -> bool:
    """Whether time never falls, or never rises, from row to row."""

    def outline(batch: Batch) -> list[Array]:
        """Keep a batch's ends, and between them its first rise and its first fall."""
        steps = np.diff(codes := clock.codes(batch))
        turns = [np.flatnonzero(moved)[:1] for moved in (steps > 0, steps < 0)]
        places = np.unique(np.concatenate([[0, len(steps)], *turns, *(at + 1 for at in turns)]))
        return [codes[places] if len(codes) else codes]

    steps = np.diff(np.concatenate(rows.reduce_batches(outline)))
    return bool((steps >= 0).all() or (steps <= 0).all())


def _orders_rows(clock: Grouping, rows: Rows) -> bool:
    """Whether each row has a time of its own, which is next to that of the row before."""

    def n_jumps(batch: Batch) -> int:
        return int(np.count_nonzero(np.abs(np.diff(clock.codes(batch))) != 1))

    return len(clock) == rows.census.n_rows and not rows.reduce_batches(n_jumps)
