"""The covariance of estimates from rows that depend on each other within clusters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress, product
from typing import Any, TypeVar

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import DataError, listing, warn
from betahat.design import Block, Rows
from betahat.design.block import level_sums, times
from betahat.design.features import written_out
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping
from betahat.families.loss import RowScores
from betahat.formula import columns_of
from betahat.linalg.cholesky import orthogonalize
from betahat.results.linear_model import LinearModel
from betahat.vcov.cluster_shares import NO_TEST, ClusterShares
from betahat.vcov.cluster_sums import (
    PartialLeverages,
    clusterings,
    clusters_by_level,
    heavy_clusters,
    is_nested,
    matrix_root,
    nested_effects,
    sums_by,
)
from betahat.vcov.jackknife import jackknife_shifts

_FEW_CLUSTERS = 10  # in effect
_NOTABLE_INFLATION = 1.02  # of standard errors
_NOTABLE_SHORTFALL = 0.1
_LEAST_KEPT = 0.05  # of the one-way variances, by a multi-way one
_FEW_LEVELS = 4  # a factor with no more than these is not taken for matched sets

M = TypeVar("M", bound=LinearModel)


def clustered(model: M, rows: Rows, kind: str, scores: RowScores, unit: float) -> M:
    """Give a model clustered errors of some kind, from its scores in multiples of `unit`.

    With several columns of clusters, the covariances of each are added, those of their pairs
    subtracted, and so on (Cameron, Gelbach and Miller).
    """
    names, wald = model.design.roles.clusters, model.wald
    groupings = clusterings(rows)
    singles, inverse = groupings[: len(names)], wald.inverse_information
    if (
        not model.coefficients.is_one_equation
    ):  # a row has no one working weight: the design decides
        inverse = orthogonalize(rows.reduce(lambda b: b.gram(b.mass)).matrix()).inverse()
    sums, counts, effective, leverages = _sums(model, rows, scores, groupings, inverse)
    for name, count in zip(names, counts, strict=True):
        if count < 2:
            raise DataError(
                f"cluster={name!r} has one value, and clustered errors need at least two. Name "
                "another column, or use vcov='HC3' alone."
            )
    (added, subtracted), fewest = np.zeros((2, model.rank, model.rank)), min(counts)
    alone: list[ClusterShares] = []
    for clusters, own in zip(groupings, sums, strict=True):
        if kind == "HC3":
            shifts, lone = jackknife_shifts(rows, scores, clusters, model.rank)
            alone += lone if len(clusters.keys) == 1 else []
        else:
            shifts = (wald.inverse @ own.T).T * np.sqrt(fewest / (fewest - 1))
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
    if kind == "HC1":
        df = model.df_residual + _free_effects(model, rows, singles, counts)
        correction = (model.nobs - 1) / df if df > 0 else np.nan
        covariance *= correction
        notes = _nested_factor_notes(model, rows, singles)
    if kind != "HC3":
        weigh = partial(_weights, scores if model.coefficients.is_one_equation else None)
        shares = heavy_clusters(rows, weigh, inverse, singles, leverages)
        alerts += _matching_alerts(rows, singles, correction * fewest / (fewest - 1))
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
    model = model.with_wald(wald)
    untestable, lost = _untestable(model, effective, kind)
    notes = [*model.notes, *lost, *alerts, *notes]
    return replace(model.with_wald(replace(wald, untestable=untestable)), notes=tuple(notes))


def _weights(scores: RowScores | None, block: Block) -> Floats | None:
    return times(scores(block).information if scores else block.weights, block.counts)


def _sums(
    model: LinearModel,
    rows: Rows,
    scores: RowScores,
    groupings: Sequence[Grouping],
    inverse: Floats,
) -> tuple[list[Floats], list[int], Floats, list[Floats]]:
    """Sum the scores by each grouping, in one pass.

    Also return the number of each column's clusters, the fewest that each of `coef` rests on in
    effect, and each cluster's total leverage.
    """
    one_equation = model.coefficients.is_one_equation
    rank, leverages = model.rank, PartialLeverages.of(rows, model.basis, inverse)

    def summarize(block: Block) -> tuple[GroupSums, ...]:
        found = scores(block)
        weights = times(found.information if one_equation else block.weights, block.counts)
        if one_equation and not block.coded:  # summing all columns at once is much the quickest
            by_row = np.empty((rank + len(leverages.exact) + 2, len(block)))
            score: Any = times(found.equations[0], block.counts)
            np.multiply(written_out(block), score, out=by_row[:rank])
            precisions = 1.0 if weights is None else weights
            np.multiply(leverages.of_rows(block), precisions, out=by_row[rank:-2])
            np.multiply(block.quadratic(inverse), precisions, out=by_row[-2])
            by_row[-1] = 1.0
            return tuple(
                GroupSums.of(
                    own.codes(block.batch), len(own), by_row[: rank if own.cells else None]
                )
                for own in groupings
            )

        def add_up(is_single: bool, groups: Ints, n_groups: int) -> Floats:
            sums = [
                block.group_sums(groups, n_groups, times(own, block.counts))
                for own in found.equations
            ]
            if found.extra is not None and len(found.extra):
                sums.append(level_sums(groups, n_groups, block.counts, found.extra))
            if is_single:
                sums.append(leverages.add_up(block, weights, groups, n_groups))
                sums.append(level_sums(groups, n_groups, weights, block.quadratic(inverse)[None]))
                sums.append(level_sums(groups, n_groups, None, block.dense[:1]))
            return np.hstack(sums)

        return tuple(sums_by(own, block, partial(add_up, len(own.keys) == 1)) for own in groupings)

    held = rows.reserve(rank + leverages.numbers_held)
    sums = [own.total() for own in held.reduce(summarize)]
    singles = sums[: len(model.design.roles.clusters)]
    by_column = np.min([leverages.effective_numbers(own[:, rank:-2]) for own in singles], axis=0)
    effective = np.full(len(model.coef), np.nan)
    for column, number in enumerate(by_column.tolist()):
        effective[model.places([column])] = number
    effective[~np.isfinite(model.coef)] = np.nan
    counts = [int(np.count_nonzero(own[:, -1])) for own in singles]
    return [own[:, :rank] for own in sums], counts, effective, [own[:, -2] for own in singles]


def _free_effects(
    model: LinearModel, rows: Rows, groupings: Sequence[Grouping], counts: Sequence[int]
) -> int:
    """Count the fixed effects that cost no degrees of freedom, being nested in some clusters."""
    if not model.effects:
        return 0
    nested = np.any(list(map(partial(nested_effects, rows), groupings, counts)), axis=0)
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


def _matching_alerts(rows: Rows, groupings: Sequence[Grouping], correction: float) -> list[str]:
    """Warn where the effects of pairs, or of small strata, use up the clusters' variation.

    A level of m clusters takes 1/m of their variance with it (de Chaisemartin and
    Ramirez-Cuellar), which a `correction` for the number of rows does not put back.
    """
    design, alerts = rows.design, []
    factors = [(own.name, own.codes, len(own), own.columns) for own in design.absorbed]
    for item in design.layout.terms:
        variable = design.variables[item.term.variables[0]]
        if len(item.n_levels) == 1 and len(levels := variable.levels or ()) > _FEW_LEVELS:
            values = partial(variable.values, state=design.state)
            factors.append((item.name, values, len(levels), columns_of(variable.expr)))
    for (name, codes, n_levels, columns), clusters in product(factors, groupings):
        # Clusters that are the levels, or are many to a level, need no look at the rows.
        if set(clusters.columns) <= set(columns) or len(clusters) > n_levels / _NOTABLE_SHORTFALL:
            continue
        sizes = clusters_by_level(rows, codes, n_levels, clusters)
        kept = 1 - np.where(sizes > 1, 1 / sizes, 0.0).mean()
        if (shortfall := 1 - np.sqrt(kept * correction)) > _NOTABLE_SHORTFALL:
            alerts += warn(
                f"Each level of {name} holds only about {sizes.mean():.0f} clusters, so the errors "
                f"of terms that differ between those clusters are about {shortfall:.0%} too small. "
                f"Cluster by the matched sets instead, with cluster={columns[0]!r}."
            )
    return alerts


def _untestable(
    model: LinearModel, effective: Floats, kind: str
) -> tuple[tuple[int, ...], list[str]]:
    """Find the coefficients that have no test. Warn of them, and of those that barely have one."""
    terms, alerts, finite = model.terms, [], np.isfinite(model.coef)
    lost = (
        effective < NO_TEST
        if model.wald.shares is None
        else model.covariance.is_untestable(model.contrasts)
    )
    lost &= finite
    cancelled = model.covariance.is_cancelled(model.contrasts) & finite & ~lost
    if names := list(compress(terms, lost)):
        advice = "Testing them takes more clusters."
        if kind != "HC3" and model.has("family"):
            advice += " If a skewed predictor is the cause, add vcov='HC3' for the jackknife."
        alerts += warn(
            f"No standard error or test for {listing(names)}: each rests on only one or two "
            f"clusters, which cannot show how clusters vary. {advice}"
        )
    if names := list(compress(terms, cancelled)):
        alerts += warn(
            f"No standard error or test for {listing(names)}: every cluster gives the same "
            "estimate, so the clustered error is only rounding. Check the design."
        )
    few = np.flatnonzero(~lost & ~cancelled & (effective < _FEW_CLUSTERS - 1e-6))
    if len(few) and kind != "HC3":
        advice = "Take borderline p-values as weak evidence."
        if model.has("family"):
            advice = "Add vcov='HC3' for the cluster jackknife, which holds up better."
        alerts += warn(
            f"The errors of {listing(terms[place] for place in few)} rest on few clusters (in "
            f"effect, as few as {effective[few].min():.1f}), so they may be too small. {advice}"
        )
    return tuple(np.flatnonzero(lost | cancelled).tolist()), alerts
