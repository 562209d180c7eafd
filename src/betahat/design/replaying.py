"""Put rows with responses through a frozen design: to judge a fit, or to find its training rows."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from betahat.base.errors import DataError
from betahat.design.census import Checked, Roles
from betahat.design.encoding import Design
from betahat.design.learn.survey import Survey, survey
from betahat.design.missing.complete_cases import Completeness
from betahat.design.predict import Unseen, known_levels, open_for, require_unseen
from betahat.design.rows import Rows
from betahat.design.trials import with_trials
from betahat.design.uses import open_as_fitted
from betahat.formula import columns_of
from betahat.sources import as_source
from betahat.sources.table import Source, Table


def columns_replayed(design: Design, roles: Roles) -> list[str]:
    """List the columns of the response, the predictors and `roles`."""
    responses = columns_of(design.response.expr)
    return list(dict.fromkeys([*responses, *design.inputs, *roles.named().values()]))


@contextmanager
def replay(
    design: Design, data: object, *, roles: Roles | None = None, unseen: Unseen = "error"
) -> Iterator[Rows]:
    """Give the usable rows of `data`, responses included, through a design learned elsewhere.

    `roles` replaces the design's, for data without those columns. The census of the design in
    the result describes these rows; its class totals still describe the training rows.
    """
    require_unseen(unseen)
    roles = design.roles if roles is None else with_trials(design.response.expr, roles)
    roles = replace(roles, **design.roles.stand_ins())
    rule = design.completeness(roles)
    tied = any(len(key) > 1 for key in design.census.checksums)
    summed = [n for n in design.inputs if n not in design.keys or (n,) in design.census.checksums]
    checked = Checked(columns_of(design.response.expr), summed, tied, list(design.keys))
    names = columns_replayed(design, roles)
    with open_for(design, data, names) as table:
        table = design.filled(table, [*checked.responses, *roles.named().values()])
        look = partial(survey, names=names, checked=checked, roles=roles, learners={}, rule=rule)
        found = look(table)
        if unseen == "missing":
            found = without_unseen(design, found, look, response=True)
        rows = Rows(replace(design, roles=roles, census=found.census), found.table, table.notes)
        with rows.sparing_threads():
            yield rows


def without_unseen(
    design: Design, found: Survey, look: Callable[[Table], Survey], *, response: bool
) -> Survey:
    """Survey again without the rows that have an unseen level, and count them as dropped."""
    again = look(found.table.where(partial(known_levels, design, response=response)))
    before = found.census
    n_dropped = before.n_dropped + before.n_rows - again.census.n_rows
    return replace(again, census=replace(again.census, n_dropped=n_dropped, missing=before.missing))


@contextmanager
def training_rows(design: Design, data: object) -> Iterator[Rows]:
    """Give the rows that a design was learned from, refusing data that holds other rows."""
    with _candidates_complete(design, data) as complete, replay(design, complete) as rows:
        if difference := design.census.difference(rows.design.census):
            raise DataError(
                f"This needs the data the model was fitted on, but {difference}. Pass the "
                "training data."
            )
        yield rows


@contextmanager
def _candidates_complete(design: Design, data: object) -> Iterator[object]:
    """Leave out the rows that a selection dropped for columns which it did not then choose."""
    source = as_source(data)
    gaps = unchosen_gaps(design, source)
    if not (gaps or design.unchosen):
        yield source
        return
    with open_as_learned(design, source) as table:
        rule = unchosen_rule(design, gaps)
        yield table.where(rule.usable)


def unchosen_gaps(design: Design, source: Source) -> list[str]:
    """List the columns that cost a selection rows, though it did not then choose them."""
    read = (name for call in design.unchosen for name in columns_of(call))
    names = dict.fromkeys([*design.census.missing, *read])
    return [name for name in names if name not in design.fields and source.find(name)]


def unchosen_rule(design: Design, unchosen: Collection[str]) -> Completeness:
    """Say what else a selection asked of a row, given the `unchosen_gaps` that the data has."""
    at_hand = {*design.fields, *unchosen}
    calls = tuple(call for call in design.unchosen if at_hand.issuperset(columns_of(call)))
    gaps = tuple(name for name in unchosen if name in design.census.missing)
    return Completeness(gaps, calls, design.state)


def open_as_learned(design: Design, source: Source) -> Table:
    """Open every column that decided which rows a design was learned from."""
    return open_as_fitted(design, source, [*design.fields, *unchosen_gaps(design, source)])
