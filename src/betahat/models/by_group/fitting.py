"""Fit a model to each group: together where that is safe, and otherwise one at a time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from betahat import engine
from betahat.base import tuning
from betahat.base.arrays import Bools, Ints
from betahat.base.errors import Alert, BetahatError, DataError, collecting_warnings, counted, warn
from betahat.base.progress import track
from betahat.design import Encoding, Rows
from betahat.design.groups import Grouping
from betahat.design.learn.prepare import recentred
from betahat.design.learn.sample_design import with_mean_weight_of_one
from betahat.design.replaying import columns_replayed
from betahat.engine.passes import after_steps
from betahat.families.families import Gaussian
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood, SquaredError
from betahat.families.links import IDENTITY
from betahat.families.response import without_separating
from betahat.models.by_group.census import count_groups
from betahat.models.by_group.collinear import Dependencies
from betahat.models.by_group.stacked import can_stack, fit_stacked
from betahat.models.by_group.tiles import Tiles
from betahat.results.group_names import group_listing
from betahat.results.group_stack import Stack
from betahat.results.grouped import GroupedModel, runs_of
from betahat.results.grouped_fit import GroupedFit
from betahat.results.linear_model import LinearModel
from betahat.results.overdispersion import HEADING
from betahat.solvers.basis import Basis
from betahat.sources import Batch, Table
from betahat.sources.batch import concatenate
from betahat.sources.table import table_of


def fit_by_group(
    rows: Rows,
    fit_rows: Callable[[Rows], LinearModel],
    likelihood: FamilyLikelihood | None,
    options: Mapping[str, Any],
    *,
    is_ols: bool = False,
    separable: Family | None = None,
) -> GroupedFit:
    """Do as `fit_rows` for each group. `likelihood` is what it maximises, if it is that plain.

    `separable` is the family, if its estimates can be infinite.
    """
    roles, vcov = replace(rows.design.roles, by=()), options.get("vcov", "classical")
    design = replace(rows.design, groups=(), roles=roles, centre=np.empty(0))
    read = columns_replayed(design, roles)
    design = replace(design, fields={name: x for name, x in design.fields.items() if name in read})
    grouping, counts = count_groups(rows, design)
    stack, is_alone, overdispersed = None, np.ones(len(grouping), bool), dict[int, str]()
    dependencies: dict[int, Dependencies] = {}
    if likelihood and can_stack(design, likelihood.family, vcov):
        if likelihood.family == Gaussian(IDENTITY):
            likelihood = SquaredError(likelihood.family)
        tiles = Tiles(Rows(design, rows.table, rows.census), grouping, likelihood)
        n_values = rows.census.n_rows * (design.width + len(read))
        if n_values <= tuning.GROUPED_HELD_VALUES and not (table := rows.table).remote:
            tiles = tiles.holding(concatenate([*after_steps(table.steps, table.local.batches())]))
        nobs = counts.totals.sum(axis=1)
        stack, overdispersed, dependencies = fit_stacked(tiles, nobs, vcov, is_ols=is_ols)
    if stack and len(stack.groups):
        # The smallest is also fitted alone, to be the pattern for the others. It words their
        # summary, so should not be one whose counts happen to be all 0 or 1.
        is_binary = stack.fields.get("is_binary", np.zeros(len(stack.groups), bool))
        pattern = int(stack.groups[np.lexsort((counts.n_rows[stack.groups], is_binary))[0]])
        is_alone[stack.groups] = stack.groups == pattern
    else:
        stack, pattern = None, -1

    models, failures = {}, dict[int, BetahatError]()
    alerts = _empty_column_alerts(stack, design, counts.n_rows) if stack else {}
    chosen = np.flatnonzero(is_alone)
    tables = _tables(rows.table, grouping, chosen, counts.n_rows)
    for group, table in track(tables, len(chosen), "Fitting groups"):
        with collecting_warnings() as collected:
            try:
                (census := counts.of(group, design)).require_rows()
                own = with_mean_weight_of_one(Rows(counts.narrowed(group, design), table, census))
                if group != pattern:  # which must keep the stack's columns
                    own = without_separating(own, separable or Gaussian(IDENTITY))
                models[group] = fit_rows(recentred(own))
            except BetahatError as error:
                failures[group] = error
        if pattern in failures:  # so the stack cannot be trusted to match single fits
            return fit_by_group(rows, fit_rows, None, options, separable=separable)
        if collected and group in models:
            alerts[group] = collected
    if not models:
        group = max(failures, key=lambda group: counts.n_rows[group])
        name = group_listing(grouping, [group])
        raise DataError(f"No group can be fitted. In {name}: {failures[group]}")

    by_kind: dict[str, dict[int, str]] = {}
    for group in sorted(alerts):
        for alert in alerts[group]:
            by_kind.setdefault(alert.kind, {}).setdefault(group, alert)
    reasons = {group: str(failures[group]) for group in sorted(failures)}
    notes = warn(*_counted(grouping, reasons, "could not be fitted", "failures"), kind="failed")
    for kind, messages in by_kind.items():
        notes += warn(*_counted(grouping, messages, "had a warning", "warnings"), kind=kind)
    overdispersed |= {
        group: note for group, x in models.items() for note in x.notes if note.startswith(HEADING)
    }
    notes += _counted(grouping, dict(sorted(overdispersed.items())), "had a note", "warnings")
    said = {group: tuple(map(str, own)) for group, own in alerts.items()}
    said |= {group: (*said.get(group, ()), note) for group, note in overdispersed.items()}
    first = models[pattern if stack else min(models)]
    term = replace(rows.design.groups[0], grouping=grouping)
    model = GroupedModel(
        name=first.name,
        design=replace(design, groups=(term,), fields=rows.design.fields),
        census=rows.census,
        options=first.options,
        notes=(*rows.notes, *notes),
        counts=counts,
        stack=stack,
        pattern=pattern if stack else min(models),
        alone=models,
        failures=reasons,
        warnings=dict(sorted(said.items())),
    )
    return GroupedFit(_collinear_apart(model, dependencies))


def _collinear_apart(model: GroupedModel, dependencies: Mapping[int, Dependencies]) -> GroupedModel:
    """Give collinear groups records of their own, as a stack cannot say which rows they predict."""
    if not (model.stack and dependencies):
        return model
    alone = dict(model.alone)
    for group in sorted(dependencies.keys() - alone.keys()):
        own = model.member(group)
        alone[group] = replace(own, basis=own.basis.depending(own.design, *dependencies[group]))
    stays = ~np.isin(model.stack.groups, list(dependencies))
    return replace(model, alone=alone, stack=model.stack.take(stays) if stays.any() else None)


def _empty_column_alerts(stack: Stack, design: Encoding, n_rows: Ints) -> dict[int, list[Alert]]:
    """Give each group that has aliased columns the warning that it would have alone."""

    @cache
    def alerts(empty: bytes, size: int) -> list[Alert]:
        basis = Basis.without_empty(np.frombuffer(empty, bool))
        with collecting_warnings() as collected:
            warn(*basis.aliasing_notes(design, size), kind="aliased")
        return collected

    lacking = stack.take(np.count_nonzero(stack.empty, axis=1) > 0)
    sizes = np.minimum(n_rows[lacking.groups], design.width).tolist()
    rows = zip(lacking.groups.tolist(), lacking.empty, sizes, strict=True)
    return {group: alerts(empty.tobytes(), size) for group, empty, size in rows}


def _counted(grouping: Grouping, messages: dict[int, str], what: str, table: str) -> list[str]:
    """Say once what happened to some groups, if any, with the first one's message."""
    if not messages:
        return []
    first, names = next(iter(messages)), group_listing(grouping, list(messages))
    heading = f"{counted(len(messages), 'group')} {what} ({names})"
    if len(messages) > 1:
        heading += f"; see {table}. For {group_listing(grouping, [first])}"
    return [f"{heading}: {messages[first]}"]


def _tables(
    table: Table, grouping: Grouping, groups: Ints, n_rows: Ints
) -> Iterator[tuple[int, Table]]:
    """Yield each group's rows. One pass fetches as many groups as memory allows."""

    def only(some: Ints) -> Table:
        marks = np.zeros(len(grouping), bool)
        marks[some] = True
        return table.where(partial(_in_groups, grouping, marks))

    most = tuning.GROUPED_HELD_VALUES // 4 // sum(own.width or 1 for own in table.fields.values())
    stays = (n_rows[groups] > most) | (n_rows[groups] == 0)
    for group in groups[stays]:
        yield int(group), only(group)
    small = groups[~stays]
    passes = n_rows[small].cumsum() // most
    for number in np.unique(passes):
        pieces = engine.reduce(only(small[passes == number]), lambda batch: [batch])
        batch = concatenate(pieces or [])
        order, found, starts, sizes = runs_of(grouping.codes(batch))
        batch = batch[order]
        for group, start, size in zip(found.tolist(), starts.tolist(), sizes.tolist(), strict=True):
            yield group, table_of(batch[start : start + size], table.fields)


def _in_groups(grouping: Grouping, marks: Bools, batch: Batch) -> Bools:
    return marks.take(grouping.codes(batch))
