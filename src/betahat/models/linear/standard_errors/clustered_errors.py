"""The covariance of estimates from rows that depend on each other within clusters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from betahat.arrays import Bools, Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import level_sums, times
from betahat.design.group_sums import GroupSums
from betahat.design.groups import Grouping
from betahat.errors import DataError, listing, warn
from betahat.linalg.cholesky import orthogonalize
from betahat.models.features import written_out
from betahat.models.linear.predictor import LinearModel
from betahat.models.linear.single_equation import SingleEquationModel
from betahat.models.linear.standard_errors.clusters import (
    PartialLeverages,
    clusterings,
    is_nested,
    nested_effects,
    sums_by,
)
from betahat.models.linear.standard_errors.jackknife import jackknife_shifts
from betahat.models.linear.wald import Wald
from betahat.models.solvers.objective import RowScores

# Effective numbers of clusters. Two equal ones, or two among many untreated, fall below the first.
_NO_TEST = 2.5
_FEW_CLUSTERS = 10
_ROUNDING = 1e-14  # a clustered variance, as a share of the classical one
_NOTABLE_INFLATION = 1.02  # of standard errors


def clustered(
    model: LinearModel, rows: Rows, wald: Wald, scores: RowScores
) -> tuple[Wald, list[str]]:
    """Return the clustered errors of the kind that `wald` names, with any notes.

    With several columns of clusters, the covariances of each are added, those of their pairs
    subtracted, and so on (Cameron, Gelbach and Miller).
    """
    names, kind = model.design.roles.clusters, wald.errors
    groupings = clusterings(rows)
    sums, counts, effective = _sums(model, rows, scores, groupings)
    for name, count in zip(names, counts, strict=True):
        if count < 2:
            raise DataError(
                f"cluster={name!r} has one value, and clustered errors need at least two. Name "
                "another column, or use vcov='HC3' alone."
            )
    covariance, fewest = np.zeros((model.rank, model.rank)), min(counts)
    for clusters, own in zip(groupings, sums, strict=True):
        if kind == "HC3":
            shifts = jackknife_shifts(rows, scores, clusters, model.rank)
        else:
            shifts = (wald.inverse @ own.T).T * np.sqrt(fewest / (fewest - 1))
        covariance += shifts.T @ shifts * (1 if len(clusters.keys) % 2 else -1)
    notes = []
    if kind == "HC1":
        singles = groupings[: len(names)]
        df = model.df_residual + _free_effects(model, rows, singles, counts)
        covariance *= (model.nobs - 1) / df if df > 0 else np.nan
        notes = _nested_factor_notes(model, rows, singles)
    alerts = _few_cluster_alerts(model, effective, kind)
    if len(names) > 1 and (repaired := _repaired(model, covariance)) is not None:
        covariance = repaired
        alerts += warn(
            "The multi-way covariance was not positive, as happens with few clusters or little "
            "dependence within them, so its negative eigenvalues were set to zero."
        )
    cancelled = _cancelled(model, covariance) & (effective >= _NO_TEST)
    if names_lost := [model.terms[place] for place in np.flatnonzero(cancelled)]:
        alerts += warn(
            f"No standard error or test for {listing(names_lost)}: every cluster gives the same "
            "estimate, so the clustered error is only rounding. Check the design."
        )
    numbers = " and ".join(f"{count:,}" for count in counts)
    method = "HC3, the jackknife" if kind == "HC3" else kind
    wald = replace(
        wald,
        sandwich=covariance,
        df=fewest - 1 if np.isfinite(wald.df) else wald.df,
        errors=f"clustered by {' and '.join(names)} ({numbers} clusters, {method})",
        untestable=tuple(np.flatnonzero(cancelled | (effective < _NO_TEST)).tolist()),
    )
    return wald, alerts + notes


def _sums(
    model: LinearModel, rows: Rows, scores: RowScores, groupings: Sequence[Grouping]
) -> tuple[list[Floats], list[int], Floats]:
    """Sum the scores by each grouping, in one pass.

    Also count each column's clusters, and the fewest that each of `coef` rests on in effect.
    """
    one_equation, inverse = model.likelihood.shape == (1, 0), model.wald.inverse_information
    if not one_equation:  # a row has no one working weight, so the design alone decides
        inverse = orthogonalize(rows.reduce(lambda b: b.gram(b.mass)).matrix()).inverse()
    rank, leverages = model.rank, PartialLeverages.of(model.design, model.basis, inverse)

    def summarize(block: Block) -> tuple[GroupSums, ...]:
        found = scores(block)
        weights = times(found.information if one_equation else block.weights, block.counts)
        if one_equation and not block.coded:  # summing all columns at once is much the quickest
            by_row = np.empty((rank + len(leverages.exact) + 1, len(block)))
            score: Any = times(found.equations[0], block.counts)
            np.multiply(written_out(block), score, out=by_row[:rank])
            precisions = 1.0 if weights is None else weights
            np.multiply(leverages.of_rows(block), precisions, out=by_row[rank:-1])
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
                sums.append(level_sums(groups, n_groups, None, block.dense[:1]))
            return np.hstack(sums)

        return tuple(sums_by(own, block, partial(add_up, len(own.keys) == 1)) for own in groupings)

    held = rows.holding(rank + leverages.numbers_held)
    sums = [own.total() for own in held.reduce(summarize)]
    singles = sums[: len(model.design.roles.clusters)]
    by_column = np.min([leverages.effective_numbers(own[:, rank:-1]) for own in singles], axis=0)
    effective = np.full(len(model.coef), np.nan)
    for column, number in enumerate(by_column.tolist()):
        effective[model.places([column])] = number
    effective[~np.isfinite(model.coef)] = np.nan
    counts = [int(np.count_nonzero(own[:, -1])) for own in singles]
    return [own[:, :rank] for own in sums], counts, effective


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
    if not isinstance(model, SingleEquationModel) or model.df_residual <= 0:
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


def _repaired(model: LinearModel, covariance: Floats) -> Floats | None:
    """Set a covariance's negative eigenvalues to zero; None if it has none."""
    if not np.isfinite(covariance).all() or not len(covariance):
        return None
    scales = np.sqrt(model.wald.inverse_information.diagonal())
    scales = np.outer(*[np.where(scales > 0, scales, 1.0)] * 2)
    values = np.linalg.eigvalsh(covariance / scales)
    if values[0] >= -1e-10 * values[-1]:
        return None
    # R repairs the covariance of the user's coefficients. Where their units differ hugely, that
    # misses eigenvalues below its rounding, which the working parameters then show.
    contrasts = model.contrasts[~model.aliased]
    excess = np.linalg.solve(contrasts, _negative_root(contrasts @ covariance @ contrasts.T))
    covariance = (covariance + excess @ excess.T) / scales
    excess = _negative_root(covariance)
    return np.asarray((covariance + excess @ excess.T) * scales)


def _negative_root(matrix: Floats) -> Floats:
    """Return R such that adding R R' sets the negative eigenvalues to zero."""
    values, vectors = np.linalg.eigh(matrix)
    negative = values < -1e-14 * np.abs(values).max()
    return np.asarray(vectors[:, negative] * np.sqrt(-values[negative]))


def _cancelled(model: LinearModel, covariance: Floats) -> Bools:
    """Mark the coefficients whose scores add up to zero within every cluster."""
    clustered, classical = (
        model.to_coef(model.to_coef(own).T).diagonal()
        for own in (covariance, model.wald.inverse_information)
    )
    return np.asarray(clustered < _ROUNDING * classical)


def _few_cluster_alerts(model: LinearModel, effective: Floats, kind: str) -> list[str]:
    terms, alerts = model.terms, []
    if names := [terms[place] for place in np.flatnonzero(effective < _NO_TEST)]:
        alerts += warn(
            f"No standard error or test for {listing(names)}: each rests on only one or two "
            "clusters, which cannot show how clusters vary. Testing them takes more clusters."
        )
    few = np.flatnonzero((effective >= _NO_TEST) & (effective < _FEW_CLUSTERS - 1e-6))
    if len(few) and kind != "HC3":
        advice = "Take borderline p-values as weak evidence."
        if isinstance(model, SingleEquationModel):
            advice = "Add vcov='HC3' for the cluster jackknife, which holds up better."
        alerts += warn(
            f"The errors of {listing(terms[place] for place in few)} rest on few clusters (in "
            f"effect, as few as {effective[few].min():.1f}), so they may be too small. {advice}"
        )
    return alerts
