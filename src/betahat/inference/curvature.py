"""Whether letting the fit bend at two knots along an axis would improve it by much."""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy import special

from betahat.arrays import Floats, Ints
from betahat.design import Block, Rows
from betahat.display import number
from betahat.formula import Name
from betahat.inference.findings import ALPHA, Finding
from betahat.inference.residual_terms import Axes, Checkable, scores, totals_by_cluster
from betahat.models.log_odds.logistic import LogitFit

# The root mean square change in the fit, in residual standard deviations or in log odds.
_LARGE_BEND = 0.15
_MOST_NAMED = 3


def curvature(fit: Checkable, rows: Rows, axes: Axes, knots: Floats) -> list[Finding]:
    """Test each axis by its score, in one pass and, if anything shows, a second.

    `knots` is (axes, 2), infinite for an axis with no room to bend.
    """
    across, own, pulls, squares, information = rows.reduce(partial(_products, fit, axes, knots))
    slopes = across @ fit.unscaled
    lengths = np.sqrt(np.einsum("aii->ai", own))
    lengths[lengths == 0] = 1.0
    units = lengths[:, :, None] * lengths[:, None]
    # What is left of the hinges beside the model's own columns, dropping any that it spans.
    sizes, directions = np.linalg.eigh((own - slopes @ across.transpose(0, 2, 1)) / units)
    free = sizes > 1e-7
    roots = directions * (free / np.sqrt(np.where(free, sizes, 1)))[:, None] / lengths[:, :, None]
    bends = np.einsum("ai,aij->aj", pulls[0] - slopes @ pulls[1], roots)
    gains, df = (bends**2).sum(axis=1), np.maximum(free.sum(axis=1), 1)
    df_residual = fit.df_residual - df
    if isinstance(fit, LogitFit):
        effects, p = np.sqrt(gains / information), special.chdtrc(df, gains)
    else:
        effects = np.sqrt(gains / squares)
        left = np.maximum(squares - gains, 1e-14 * squares)
        p = special.fdtrc(df, df_residual, gains / df * df_residual / left)
    alpha = ALPHA / max(free.any(axis=1).sum(), 1)
    suspect = (p < alpha) & (effects >= _LARGE_BEND)
    if not suspect.any():
        return []

    # Unequal variances, rare events and clusters can fool that test, so a sandwich must agree.
    terms = partial(_score_terms, fit, axes, knots, slopes, roots, bends)
    suspect &= (_sandwich_p(rows, terms, bends, df) < alpha) | (gains > 0.99 * squares)
    # The fitted values bend whenever a predictor does.
    found = np.flatnonzero(suspect[:-1] if suspect[:-1].any() else suspect)
    worst = found[np.argsort(-effects[found])][:_MOST_NAMED]
    return [_describe(fit, axes, axis, effects[axis]) for axis in worst]


def _hinges(fit: Checkable, axes: Axes, knots: Floats, block: Block) -> Floats:
    """Return (axes, 2, rows): the distance below the first knot, and above the second."""
    values = axes.values(fit, block)
    hinges = np.stack([knots[:, :1] - values, values - knots[:, 1:]], axis=1)
    return np.asarray(np.maximum(hinges, 0.0, out=hinges))


def _products(
    fit: Checkable, axes: Axes, knots: Floats, block: Block
) -> tuple[Floats, Floats, tuple[Floats, Floats], float, float]:
    score, information, counts = scores(fit, block)
    hinges, working = _hinges(fit, axes, knots, block), fit.basis.apply(block)
    weighted = hinges * (information * counts)
    return (
        working.tdot(weighted.reshape(-1, len(block))).reshape(len(knots), 2, working.width),
        weighted @ hinges.transpose(0, 2, 1),
        (hinges @ (score * counts), working.tdot(score * counts)),
        float(counts @ (score**2 / np.where(information > 0, information, 1.0))),
        float(counts @ information),
    )


def _sandwich_p(
    rows: Rows, terms: Callable[[Block], tuple[Floats, Floats]], bends: Floats, df: Ints
) -> Floats:
    def walds(meat: Floats) -> Floats:
        inverse = np.linalg.pinv(meat, hermitian=True)
        return np.asarray(np.einsum("ai,aij,aj->a", bends, inverse, bends))

    def by_row(block: Block) -> Floats:
        own, counts = terms(block)
        return (own * counts) @ own.transpose(0, 2, 1)

    if not rows.design.roles.cluster:
        return np.asarray(special.chdtrc(df, walds(rows.reduce(by_row))))
    sums = totals_by_cluster(rows, lambda block: np.multiply(*terms(block)).reshape(-1, len(block)))
    sums, n_clusters = sums.reshape(len(bends), 2, -1), sums.shape[1]
    # Hotelling's distribution, as if from half the clusters: with few, the sandwich is too small.
    spare = np.maximum(n_clusters / 2 - df, 1)
    ratios = walds(sums @ sums.transpose(0, 2, 1)) / df * spare / (spare + df)
    return np.asarray(special.fdtrc(df, spare, ratios))


def _score_terms(
    fit: Checkable,
    axes: Axes,
    knots: Floats,
    slopes: Floats,
    roots: Floats,
    bends: Floats,
    block: Block,
) -> tuple[Floats, Floats]:
    """Return one copy of each row's part in the bends' scores, as (axes, 2, rows), and counts."""
    score, information, counts = scores(fit, block)
    hinges = _hinges(fit, axes, knots, block)
    hinges -= fit.basis.apply(block).dot(slopes.reshape(2 * len(knots), -1)).reshape(hinges.shape)
    hinges = roots.transpose(0, 2, 1) @ hinges
    left = score - information * (bends[:, None] @ hinges)
    return hinges * left, counts


def _describe(fit: Checkable, axes: Axes, axis: int, effect: float) -> Finding:
    if isinstance(fit, LogitFit):
        size = f"a bend would move the log odds by about {number(effect, 2)}"
    else:
        size = f"a bend would explain {effect**2:.0%} of the variance that is left"
    if axis == len(axes.names):
        advice = "Try interactions between the strongest terms"
        advice += "." if isinstance(fit, LogitFit) else ", or transform the response, as by log()."
        return Finding("curvature", f"Residuals curve along the fitted values: {size}.", advice)
    name = axes.names[axis]
    sources = {expr.text: expr.source for expr in axes.exprs}
    advice = "Pass that column on its own, in poly() or ns()."
    if name in sources:
        advice = f"Try ns({sources[name]}, df = 4), or another transform."
        if any(v.expr == Name(name) for v in fit.design.variables):
            advice = f"Try poly({sources[name]}, 2) or ns({sources[name]}, df = 4)."
    return Finding("curvature", f"Residuals curve along {name!r}: {size}.", advice, (name,))
