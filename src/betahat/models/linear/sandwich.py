"""Standard errors that allow for unequal variances, sampling weights or dependence in clusters."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias, TypeVar

import numpy as np

from betahat.arrays import Floats, Ints
from betahat.design import Block, Rows
from betahat.design.block import Gram, level_sums, times
from betahat.errors import BetahatError, DataError, counted, listing, require_choice, warn
from betahat.linalg.cholesky import orthogonalize
from betahat.linalg.products import symmetric_product
from betahat.models.linear.clusters import cluster_sums, effective_clusters
from betahat.models.linear.influence import FULL_LEVERAGE
from betahat.models.linear.predictor import LinearModel
from betahat.models.linear.wald import Wald
from betahat.models.solvers.objective import Scores

KINDS = ("classical", "HC0", "HC1", "HC2", "HC3")

# Effective numbers of clusters. Two equal ones, or two among many untreated, fall below the first.
_NO_TEST = 2.5
_FEW_CLUSTERS = 10

M = TypeVar("M", bound=LinearModel)
RowScores: TypeAlias = Callable[[Block], Scores]


def require_kind(vcov: str, cluster: str | None, *, leverages: bool = True) -> None:
    """Refuse an unknown kind of standard error, or one that clusters or the model rule out."""
    require_choice("vcov", vcov, KINDS)
    if cluster is not None and vcov in ("HC2", "HC3"):
        raise BetahatError(f"Clustered errors have no {vcov} form. Leave vcov out, or use HC1.")
    if not leverages and vcov in ("HC2", "HC3"):
        raise BetahatError(f"{vcov} needs each row's leverage, which this model lacks. Use HC1.")


def with_errors(model: M, rows: Rows, vcov: str) -> M:
    """Give a model the errors that `vcov`, its clusters and its weights call for, as R would."""
    design, classical = model.design, model.wald
    cluster, nobs = design.roles.cluster, design.census.nobs
    wanted = vcov != "classical" or cluster or model.has_sampling_weights
    if not wanted or not np.isfinite(classical.covariance).all():
        return model
    kind = vcov
    if vcov == "classical":
        kind = "HC1" if model.is_least_squares else "HC0"
    correction, name = 1.0, kind
    if kind == "HC1":
        correction = (nobs - bool(cluster)) / model.df_residual if model.df_residual > 0 else np.nan
    elif vcov == "classical" and not cluster:
        correction, name = nobs / (nobs - 1), "for sampling weights (HC0 times n/(n − 1))"

    likelihood, parameters, limit = model.likelihood, model.working, model.working_limit
    unit = np.sqrt(model.dispersion) or 1.0  # keeps products of four of the user's numbers in range

    def scores(block: Block) -> Scores:
        found = likelihood.scores(block, parameters, limit)
        return found._replace(equations=found.equations / unit)

    bread, working = classical.inverse_information, model.basis.view(rows)
    wald = replace(classical, errors=name, unscaled=bread)
    if cluster:
        covariance, wald, alerts = _clustered(model, working, wald, scores)
    else:
        meat, alerts = _meat(working, bread, scores, kind, likelihood.shape == (1, 0))
        covariance = bread @ meat @ bread
    warn(*alerts)
    wald = replace(wald, covariance=covariance * correction * unit**2)
    return replace(model, inference=wald, notes=(*model.notes, *alerts))


def _meat(
    rows: Rows, bread: Floats, scores: RowScores, kind: str, one_equation: bool
) -> tuple[Floats, list[str]]:
    """Sum the outer products of the rows' scores."""
    if not one_equation:
        return rows.holding(len(bread)).reduce(lambda b: _outer_products(b, scores(b))), []
    power = {"HC2": 1, "HC3": 2}.get(kind, 0)

    def summarize(block: Block) -> tuple[Gram, int]:
        found = scores(block)
        squares, n_exact = found.equations[0] ** 2, 0
        if power:
            leverage: Any = times(block.quadratic(bread), found.information)
            if leverage.max() > FULL_LEVERAGE:
                exact = leverage > FULL_LEVERAGE
                squares[exact], leverage[exact], n_exact = 0.0, 0.0, int(exact.sum())
            squares /= (1 - leverage) ** power
        return block.gram(times(squares, block.counts)), n_exact

    meat, n_exact = rows.reduce(summarize)
    alerts = []
    if n_exact:
        alerts.append(
            f"{counted(n_exact, 'row')} with leverage 1 cannot show their variance, so {kind} "
            "errors are too small for the terms that rest on them. Merge levels that have one row."
        )
    return meat.matrix(), alerts


def _outer_products(block: Block, scores: Scores) -> Floats:
    written_out = (scores.equations[:, None] * block.toarray().T).reshape(-1, len(block))
    if scores.extra is not None:
        written_out = np.vstack([written_out, scores.extra])
    return symmetric_product(written_out, block.counts)


def _clustered(
    model: LinearModel, rows: Rows, wald: Wald, scores: RowScores
) -> tuple[Floats, Wald, list[str]]:
    """Return the clustered covariance, what is known of its tests, and any warnings."""
    cluster = model.design.roles.cluster

    def add_up(block: Block, groups: Ints, n_groups: int) -> Floats:
        found = scores(block)
        sums = [block.group_sums(groups, n_groups, times(s, block.counts)) for s in found.equations]
        if found.extra is not None and len(found.extra):
            sums.append(level_sums(groups, n_groups, block.counts, found.extra))
        return np.hstack(sums)

    sums = cluster_sums(rows.holding(model.rank), add_up) @ wald.inverse_information
    if (n_clusters := len(sums)) < 2:
        raise DataError(
            f"cluster={cluster!r} has one value, and clustered errors need at least two. Name "
            "another column, or use vcov='HC3'."
        )
    effective = _effective_clusters(model, rows, scores)
    wald = replace(
        wald,
        df=n_clusters - 1 if np.isfinite(wald.df) else wald.df,
        errors=f"clustered by {cluster} ({counted(n_clusters, 'cluster')}, {wald.errors})",
        untestable=tuple(np.flatnonzero(effective < _NO_TEST).tolist()),
    )
    covariance = sums.T @ sums * (n_clusters / (n_clusters - 1))
    return covariance, wald, _few_cluster_alerts(model.terms, effective)


def _effective_clusters(model: LinearModel, rows: Rows, scores: RowScores) -> Floats:
    """Return the effective number of clusters behind each of `coef`."""
    if model.likelihood.shape == (1, 0):
        inverse = model.wald.inverse_information
        by_column = effective_clusters(rows, model.basis, inverse, lambda b: scores(b).information)
    else:  # a row has no one working weight, so the design alone decides
        inverse = orthogonalize(
            rows.reduce(lambda block: block.gram(block.mass)).matrix()
        ).inverse()
        by_column = effective_clusters(rows, model.basis, inverse, lambda block: block.weights)
    effective = np.full(len(model.coef), np.nan)
    for column, number in enumerate(by_column.tolist()):
        effective[model.places([column])] = number
    return np.where(np.isfinite(model.coef), effective, np.nan)


def _few_cluster_alerts(terms: list[str], effective: Floats) -> list[str]:
    alerts = []
    if names := [terms[place] for place in np.flatnonzero(effective < _NO_TEST)]:
        alerts.append(
            f"No standard error or test for {listing(names)}: each rests on only one or two "
            "clusters, which cannot show how clusters vary. Testing them takes more clusters."
        )
    few = np.flatnonzero((effective >= _NO_TEST) & (effective < _FEW_CLUSTERS - 1e-6))
    if len(few):
        alerts.append(
            f"The errors of {listing(terms[place] for place in few)} rest on few clusters (in "
            f"effect, as few as {effective[few].min():.1f}), so they may be too small. Take "
            "borderline p-values as weak evidence."
        )
    return alerts
