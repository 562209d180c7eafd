"""Put rows with responses through a frozen design: to judge a fit, or to find its training rows."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Protocol

import numpy as np

from betahat.base.arrays import Array, Bools, Floats
from betahat.base.errors import DataError, counted, counts_remark, listing
from betahat.design.census import Census, Checked
from betahat.design.checksums import unsummed
from betahat.design.encoding import Encoding
from betahat.design.expressions import evaluate
from betahat.design.learn.survey import Survey, survey
from betahat.design.missing.complete_cases import Completeness
from betahat.design.reader import open_for
from betahat.design.roles import Roles, with_trials
from betahat.design.rows import Rows
from betahat.design.unseen import Unseen, known_levels, require_unseen, stands_in
from betahat.engine.quantiles import Learner
from betahat.formula import columns_of
from betahat.sources import as_source
from betahat.sources.batch import Batch
from betahat.sources.table import NoRowsError, Source, Table


class Fitted(Protocol):
    """A fitted model, or the `Rows` that one is fitted to."""

    @property
    def design(self) -> Encoding:
        """What was learned from the rows."""

    @property
    def census(self) -> Census:
        """What was counted in them."""


def columns_replayed(design: Encoding, roles: Roles) -> list[str]:
    """List the columns of the response, the predictors and `roles`."""
    responses = columns_of(design.response.expr)
    return list(dict.fromkeys([*responses, *design.inputs, *roles.named().values()]))


@contextmanager
def replay(
    design: Encoding, data: object, *, roles: Roles | None = None, unseen: Unseen = None
) -> Iterator[Rows]:
    """Give the usable rows of `data`, responses included, through a design learned elsewhere.

    `roles` replaces the design's, for data without those columns or any instruments.
    """
    require_unseen(unseen)
    if roles is None:
        roles = design.roles
    else:
        design = replace(design, instruments=None) if design.instruments else design
        roles = with_trials(design.response.expr, roles)
        roles = replace(roles, **design.roles.imputation_options())
    rule, response = design.completeness(roles), design.response
    exprs = [*(variable.expr for variable in design.with_instruments.variables), *design.offsets]
    predictors = [name for expr in exprs for name in columns_of(expr)]
    tied = response.levels is not None
    checked = Checked(columns_of(response.expr), predictors, tied, list(design.keys))
    names = columns_replayed(design.with_instruments, roles)

    def look(table: Table) -> Survey:
        return survey(table, names, checked, roles, {"classes": _class_totals(design)}, rule=rule)

    with open_for(design, data, names) as table:
        table = design.filled(table, [*checked.responses, *roles.named().values()])
        found = look(table)
        found = without_unseen(design, found, look, unseen, response=True)
        census = replace(found.census, class_totals=found.learned["classes"])
        own = design if roles == design.roles else replace(design, roles=roles)
        rows = Rows(own, found.table, census, table.notes)
        with rows.limit_blas_threads():
            yield rows


def dropped_notes(census: Census, unseen: Unseen) -> list[str]:
    """Say how many rows `replay` dropped, if any."""
    if not census.n_dropped:
        return []
    if unseen != "missing":
        return [census.dropped_note()]
    note = f"Dropped {counted(census.n_dropped, 'row')} with missing values or unseen levels."
    return [note + counts_remark(census.dropped_counts)]


def _class_totals(design: Encoding) -> Learner[tuple[float, ...]]:
    """Count the rows of each class that a design knows."""
    if not design.n_classes:
        return ()

    def count(batch: Batch, counts: Floats | None) -> Array:
        codes = design.response.codes(evaluate(design.response.expr, batch, design.state))
        return np.bincount(codes + 1, counts, design.n_classes + 1)[1:]

    return tuple(map(float, (yield count)))


def without_unseen(
    design: Encoding,
    found: Survey,
    look: Callable[[Table], Survey],
    unseen: Unseen,
    *,
    response: bool,
) -> Survey:
    """Obey `unseen`: refuse a new level, or survey again with its rows counted as dropped."""
    if unseen is None or (unseen == "error" and not (design.random or stands_in(design))):
        return found  # encoding refuses what nothing stands in for
    known = partial(known_levels, design, response=response, refuse=unseen == "error")
    try:
        again = look(found.table.where(known))
    except NoRowsError:
        raise DataError(
            "No rows are left: every complete row has a level that the model was not fitted on. "
            "Check how the labels are written, or fit to rows that have them too."
        ) from None
    before = found.census
    n_dropped = before.n_dropped + before.n_rows - again.census.n_rows
    census = replace(again.census, n_dropped=n_dropped, missing=before.missing)
    if design.roles.counts in found.table.fields:
        counts = (before.dropped_counts or 0) + before.nobs - census.nobs
        census = replace(census, dropped_counts=counts)
    return replace(again, census=census)


@contextmanager
def training_rows(
    fitted: Fitted,
    data: object,
    kept: Sequence[Bools] = (),
    reproduces: Callable[[Rows], bool] | None = None,
) -> Iterator[Rows]:
    """Give the rows that a model was fitted on, refusing data that holds other rows.

    `kept` marks the levels of each absorbed factor that the fit did not prune. Early model files
    lack some checksums, in whose place `reproduces` says if the rows fit as well as they did.
    """
    design, census = fitted.design, fitted.census
    with _candidates_complete(fitted, data) as complete, replay(design, complete) as rows:
        difference = census.difference(rows.census)
        if kept:
            rows = replace(rows.in_levels(kept), census=rows.census.pruned_like(census))
        unchecked = unsummed(census.checksums, design.inputs)
        if not difference and unchecked and reproduces and not reproduces(rows):
            difference = f"some rows have other values or other levels in {listing(unchecked)}"
        if difference:
            raise DataError(
                f"This needs the data the model was fitted on, but {difference}. Pass the "
                "training data."
            )
        yield rows


@contextmanager
def _candidates_complete(fitted: Fitted, data: object) -> Iterator[object]:
    """Leave out the rows that a selection dropped for columns which it did not then choose."""
    source = as_source(data)
    gaps = unchosen_gaps(fitted, source)
    if not (gaps or fitted.design.unchosen):
        yield source
        return
    with open_as_learned(fitted, source) as table:
        yield table.where(unchosen_rule(fitted.design, gaps, fitted.census.missing).usable)


def unchosen_gaps(fitted: Fitted, source: Source) -> list[str]:
    """List the columns that cost a selection rows, though it did not then choose them."""
    design = fitted.design
    read = (name for call in design.unchosen for name in columns_of(call))
    names = dict.fromkeys([*fitted.census.missing, *read])
    return [name for name in names if name not in design.fields and source.find(name)]


def unchosen_rule(
    design: Encoding, unchosen: Collection[str], missing: Collection[str]
) -> Completeness:
    """Say what else a selection asked of a row, given the `unchosen_gaps` that the data has."""
    at_hand = {*design.fields, *unchosen}
    calls = tuple(call for call in design.unchosen if at_hand.issuperset(columns_of(call)))
    gaps = tuple(name for name in unchosen if name in missing)
    return Completeness(gaps, calls, design.state)


def open_as_learned(fitted: Fitted, source: Source) -> Table:
    """Open every column that decided which rows a model was fitted on."""
    design = fitted.design
    return open_for(design, source, [*design.fields, *unchosen_gaps(fitted, source)])
