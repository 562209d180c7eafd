"""The covariance of estimates from rows that depend on each other within clusters."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from typing import Any, NamedTuple, TypeVar

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import DataError, listing, warn
from betahat.design import Block, Rows
from betahat.design.block import level_sums, times
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping
from betahat.families.loss import RowScores, Scores
from betahat.formula import columns_of
from betahat.linalg.cholesky import orthogonalize
from betahat.linalg.inverse import Inverse
from betahat.results.linear_model import LinearModel
from betahat.results.survey_errors import survey_wald
from betahat.results.wild_tests import wild_obstacle
from betahat.vcov.cluster_products import ProductsPlan, Summed
from betahat.vcov.cluster_shares import NO_TEST, ClusterShares
from betahat.vcov.cluster_sums import (
    ClusterLeverages,
    PartialLeverages,
    clusterings,
    clusters_by_level,
    heavy_clusters,
    is_nested,
    matrix_root,
    nested_effects,
    products_within,
)
from betahat.vcov.jackknife import jackknife_shifts
from betahat.vcov.strata import cluster_deviations
from betahat.vcov.wald import Wald

_FEW_CLUSTERS = 10  # in effect
_NOTABLE_INFLATION = 1.02  # of standard errors
_NOTABLE_SHORTFALL = 0.1
_LEAST_KEPT = 0.05  # of the one-way variances, by a multi-way one
_SMALL_SUMS = 1_000_000  # clusters times coefficients
_FEW_LEVELS = 4  # a factor with no more than these is not taken for matched sets

M = TypeVar("M", bound=LinearModel)


def clustered(model: M, rows: Rows, kind: str, scores: RowScores, bread: Inverse, unit: float) -> M:
    """Give a model clustered errors of some kind, from its scores in multiples of `unit`.

    With several columns of clusters, the covariances of each are added, those of their pairs
    subtracted, and so on (Cameron, Gelbach and Miller).
    """
    names, wald = model.design.roles.clusters, model.wald
    groupings = clusterings(rows)
    singles, inverse = groupings[: len(names)], wald.inverse_information
    if model.mean_labels:  # whose rows have no one working weight, even with two classes
        inverse = orthogonalize(rows.reduce(lambda b: b.gram(b.total_weight)).matrix()).inverse()
    partials = PartialLeverages.of(rows, model.basis, inverse)
    plan = None if wild_obstacle(model) else ProductsPlan.of(rows, singles[0], model.rank)
    sums, counts, leverages, summed = _sums(rows, scores, groupings, partials, model.rank, plan)
    if plan and summed:
        products = plan.finish(summed, sums[0], leverages[0].products, unit)
        model = replace(model, parts=replace(model.parts, cluster_products=products))
    for name, count in zip(names, counts, strict=True):
        if count < 2:
            raise DataError(
                f"cluster={name!r} has one value in the rows used, and clustered errors need at "
                "least two. Name another column, or leave cluster out."
            )

    def heavy() -> tuple[ClusterShares, ...] | None:
        return heavy_clusters(rows, lambda b: _weights(scores(b), b), inverse, singles, leverages)

    if model.design.roles.is_survey:
        deviations, strata = cluster_deviations(model.design, singles[0], sums[0])
        shifts = bread @ deviations.T
        wald = replace(wald, sandwich=shifts @ shifts.T * unit**2, shares=heavy())
        return _judged(model, *survey_wald(model, wald, strata), leverages, kind)
    (added, subtracted), fewest = np.zeros((2, model.rank, model.rank)), min(counts)
    alone: list[ClusterShares] = []
    for clusters, own in zip(groupings, sums, strict=True):
        if kind == "HC3":
            shifts, lone = jackknife_shifts(rows, scores, clusters, model.rank)
            alone += lone if len(clusters.keys) == 1 else []
        else:
            shifts = (bread @ own.T).T * np.sqrt(fewest / (fewest - 1))
        total = added if len(clusters.keys) % 2 else subtracted
        total += shifts.T @ shifts
    covariance, notes, alerts, correction = added - subtracted, [], [], 1.0
    # Where one kind of cluster lies within another, the subtraction cancels and does no harm.
    least = _LEAST_KEPT if len(groupings[-1]) > max(counts) else 0.0
    if len(names) > 1 and (raised := _repaired(added, subtracted, len(names), least)) is not None:
        covariance = raised
        alerts += warn(
            "The multi-way covariance was not positive, or barely so, as happens with few clusters "
            "or little dependence within them. It was raised to the mean of the one-way "
            "covariances wherever it fell below that."
        )
    shares: tuple[ClusterShares, ...] | None = tuple(alone)
    if kind != "HC3":
        shares = heavy()
        met = [_clusters_met(rows, clusters) for clusters in singles]
        if kind == "HC1":
            df = model.df_residual + _free_effects(model, rows, singles, met)
            correction = (model.nobs - 1) / df if df > 0 else np.nan
            covariance *= correction
            notes = _nested_factor_notes(model, rows, singles)
        alerts += _matching_alerts(chain(*met), correction * fewest / (fewest - 1))
    numbers = " and ".join(f"{count:,}" for count in counts)
    method = "HC3, the jackknife" if kind == "HC3" else kind
    wald = replace(
        wald,
        sandwich=covariance * unit**2,
        df=fewest - 1,
        errors=f"clustered by {' and '.join(names)} ({numbers} clusters, {method})",
        is_clustered=True,
        shares=shares,
    )
    return _judged(model, wald, [*alerts, *notes], leverages, kind)


def _judged(
    model: M, wald: Wald, notes: list[str], leverages: Sequence[ClusterLeverages], kind: str
) -> M:
    """Give a model its errors, less those that rest on too few clusters."""
    model = model.with_wald(wald)
    untestable, lost = _untestable(model, leverages, kind)
    notes = [*model.notes, *lost, *notes]
    return replace(model.with_wald(replace(wald, untestable=untestable)), notes=tuple(notes))


def _sums(
    rows: Rows,
    scores: RowScores,
    groupings: Sequence[Grouping],
    leverages: PartialLeverages,
    rank: int,
    plan: ProductsPlan | None,
) -> tuple[list[Floats], list[int], list[ClusterLeverages], Summed | None]:
    """Sum the scores by each grouping, in one pass.

    For each column of clusters, also return their number and their leverages; and last, the sums
    of any `plan`.
    """
    n_ways = len(rows.design.roles.clusters)
    # Few clusters' cross-products are needed anyway, and give their leverages with less work.
    are_few = list(map(leverages.needs_products, groupings[:n_ways]))
    by_rows = [not (is_few or plan) for is_few in are_few]  # a plan has the products too

    def summarize(block: Block) -> tuple[tuple[Any, ...], ...]:
        found, ways = scores(block), [(own.codes(block.batch), len(own)) for own in groupings]
        weights, singles = _weights(found, block), ways[:n_ways]
        many = list(compress(singles, by_rows))
        return (
            tuple(GroupSums.by(*way, partial(score_sums, block, found)) for way in ways),
            tuple(GroupSums.of(*way, block.ones[None]) for way in singles),
            tuple(products_within(block, weights, own) for own, _ in compress(singles, are_few)),
            leverages.sum_rows(block, weights, many) if many else (),
            (plan.summarize(block, ways[0][0], found, has_products=are_few[0]),) if plan else (),
        )

    # A block's sums have a row for each cluster; with many clusters, that is one for each row.
    held = len(leverages.exact) if any(by_rows) else 0
    held += 2 * rank if max(map(len, groupings)) * rank > _SMALL_SUMS else 0
    held += rank if plan and (plan.crossing or not are_few[0]) else 0
    sums, sizes, products, row_sums, planned = rows.reserve(held).reduce(summarize)
    counts = [int(np.count_nonzero(own.total())) for own in sizes]
    of_few = map(leverages.from_products, products)
    of_many: Iterator[ClusterLeverages] = (leverages.from_sums(own.total()) for own in row_sums)
    if plan and (within := planned[0].products):
        matrices, weights = (own.total() for own in within)
        matrices = matrices.reshape(-1, rank, rank)
        of_many = iter([leverages.from_matrices(matrices, weights)])
    found = [next(of_few if is_few else of_many) for is_few in are_few]
    return [own.total() for own in sums], counts, found, planned[0] if plan else None


def score_sums(block: Block, scores: Scores, groups: Ints, n_groups: int) -> Floats:
    """Sum a block's scores in every parameter, as (groups, parameters)."""
    sums = [
        block.group_sums(groups, n_groups, times(own, block.counts)) for own in scores.equations
    ]
    if scores.extra is not None and len(scores.extra):
        sums.append(level_sums(groups, n_groups, block.counts, scores.extra))
    return np.hstack(sums) if len(sums) > 1 else sums[0]


def _weights(scores: Scores, block: Block) -> Floats | None:
    """Return the working weights; with several equations a row has none, so the prior ones."""
    return times(block.weights if scores.information is None else scores.information, block.counts)


class _Met(NamedTuple):
    """How many clusters each level of a factor meets."""

    name: str
    column: str
    sizes: Ints


def _clusters_met(rows: Rows, clusters: Grouping) -> list[_Met]:
    """Count the clusters in the levels of each factor that might be matched sets of them."""
    design = rows.design
    factors = [(own.name, own.codes, len(own), own.columns) for own in design.absorbed]
    for item in design.layout.terms:
        variable = design.variables[item.term.variables[0]]
        if len(item.n_levels) == 1 and len(levels := variable.levels or ()) > _FEW_LEVELS:
            values = partial(variable.values, state=design.state)
            factors.append((item.name, values, len(levels), columns_of(variable.expr)))
    # Clusters that are the levels, or are many to a level, need no look at the rows.
    return [
        _Met(name, columns[0], clusters_by_level(rows, codes, n_levels, clusters))
        for name, codes, n_levels, columns in factors
        if set(clusters.columns).difference(columns)
        and len(clusters) <= n_levels / _NOTABLE_SHORTFALL
    ]


def _free_effects(
    model: LinearModel, rows: Rows, groupings: Sequence[Grouping], met: Sequence[list[_Met]]
) -> int:
    """Count the fixed effects that cost no degrees of freedom, being nested in some clusters."""
    if not model.effects:
        return 0
    suspects = ([each.name for each in own if each.sizes.max() == 1] for own in met)
    nested = np.any(list(map(partial(nested_effects, rows), groupings, suspects)), axis=0)
    return int((np.array(model.effects.n_levels) - 1) @ nested)


def _nested_factor_notes(
    model: LinearModel, rows: Rows, groupings: Sequence[Grouping]
) -> list[str]:
    """Point to `|` where a factor's columns are charged for, though it is nested in clusters."""
    design, notes = model.design, []
    if not model.has("family") or model.df_residual <= 0:
        return []
    for item in design.layout.terms:
        inflation = np.sqrt(1 + len(item.columns) / model.df_residual)
        if len(item.n_levels) > 1 or not item.n_levels[0] or inflation < _NOTABLE_INFLATION:
            continue
        codes = partial(design.variables[item.term.variables[0]].values, state=design.state)
        finer = (own for own in groupings if len(own) <= item.n_levels[0])
        if any(is_nested(rows, codes, item.n_levels[0], clusters) for clusters in finer):
            notes.append(
                f"{item.name} is nested in the clusters, yet its columns count against the degrees "
                f"of freedom, which makes the errors {inflation - 1:.0%} too large. Absorb it "
                "instead, after a bar: y ~ x | id."
            )
    return notes


def _repaired(added: Floats, subtracted: Floats, n_ways: int, least: float) -> Floats | None:
    """Raise a multi-way covariance to the mean of the one-way ones, wherever it is below that.

    It is None unless some contrast keeps under the share `least` of that mean. Setting negative
    eigenvalues to zero would depend on units and baselines, and make some tests infinite.
    """
    root = matrix_root(added + subtracted)
    scales = np.sqrt(np.maximum((added + subtracted).diagonal(), np.finfo(float).tiny))
    whiten = np.linalg.pinv(root / scales).T / scales
    shares, vectors = np.linalg.eigh(whiten @ added @ whiten.T)
    net, floor = 2 * shares - 1, shares.clip(0.0) / n_ways
    if (net >= least * floor - 1e-10).all():
        return None
    directions = vectors.T @ root
    return np.asarray(directions.T * np.maximum(net, floor) @ directions)


def _matching_alerts(met: Iterable[_Met], correction: float) -> list[str]:
    """Warn where the effects of pairs, or of small strata, use up the clusters' variation.

    A level of m clusters takes 1/m of their variance with it (de Chaisemartin and
    Ramirez-Cuellar), which a `correction` for the number of rows does not put back.
    """
    alerts = []
    for name, column, sizes in met:
        kept = 1 - np.where(sizes > 1, 1 / sizes, 0.0).mean()
        if (shortfall := 1 - np.sqrt(kept * correction)) > _NOTABLE_SHORTFALL:
            alerts += warn(
                f"Each level of {name} holds only about {sizes.mean():.0f} clusters, so the errors "
                f"of terms that differ between those clusters are about {shortfall:.0%} too small. "
                f"Cluster by the matched sets instead, with cluster={column!r}.",
                kind="matched_clusters",
            )
    return alerts


def _untestable(
    model: LinearModel, leverages: Sequence[ClusterLeverages], kind: str
) -> tuple[tuple[int, ...], list[str]]:
    """Find the coefficients that have no test. Warn of them, and of those that barely have one."""
    terms, alerts, finite = model.terms, [], np.isfinite(model.coef)
    design = model.design
    has_jackknife = model.has("family") and not (design.roles.is_survey or design.conditional)
    effective = np.full(len(model.coef), np.nan)
    for column, number in enumerate(np.min([own.effective for own in leverages], axis=0).tolist()):
        effective[model.places([column])] = number
    effective[~finite] = np.nan
    lost = (
        effective < NO_TEST
        if model.wald.shares is None
        else model.covariance.is_untestable(model.contrasts)
    )
    lost &= finite
    cancelled = model.covariance.is_cancelled(model.contrasts) & finite & ~lost
    if names := list(compress(terms, lost)):
        advice = "Testing them takes more clusters."
        if kind != "HC3" and has_jackknife:
            advice += " If a skewed predictor is the cause, add vcov='HC3' for the jackknife."
        alerts += warn(
            f"No standard error or test for {listing(names)}: each rests on only one or two "
            f"clusters, which cannot show how clusters vary. {advice}",
            kind="untestable",
        )
    if names := list(compress(terms, cancelled)):
        alerts += warn(
            f"No standard error or test for {listing(names)}: every cluster gives the same "
            "estimate, so the clustered error is only rounding. Check the design.",
            kind="cancelled_scores",
        )
    few = np.flatnonzero(~lost & ~cancelled & (effective < _FEW_CLUSTERS - 1e-6))
    if len(few) and kind != "HC3":
        advice = "Take borderline p-values as weak evidence."
        if has_jackknife:
            advice = "Add vcov='HC3' for the cluster jackknife, which holds up better."
        if model.parts.cluster_products:
            advice = (
                "Use the wild cluster bootstrap, fit.test(..., bootstrap='wild'), or add "
                "vcov='HC3' for the cluster jackknife. Both hold up better."
            )
        alerts += warn(
            f"The errors of {listing(terms[place] for place in few)} rest on few clusters (in "
            f"effect, as few as {effective[few].min():.1f}), so they may be too small. {advice}",
            kind="few_clusters",
        )
    return tuple(np.flatnonzero(lost | cancelled).tolist()), alerts
