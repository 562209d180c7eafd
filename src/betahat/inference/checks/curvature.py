"""Score tests of curvature: a linear spline with two knots, added for each predictor in turn."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np
from scipy import special

from betahat.base.arrays import Floats, Ints
from betahat.base.display import number
from betahat.design import Block, Rows
from betahat.formula import Name
from betahat.inference.checks.findings import MOST_NAMED, SANDWICH_ALPHA, Finding
from betahat.inference.checks.residual_terms import (
    Axes,
    Equation,
    ResponseKind,
    is_interior,
    sampled,
    totals_by_cluster,
    weighted_quantiles,
)
from betahat.results.linear_model import LinearModel

# The root mean square change in the fit, in residual standard deviations or on the link's scale.
_LARGE_CURVATURE = 0.15

# Gives a block's (axes, columns, rows): for each axis, the columns whose addition is tested.
Bends: TypeAlias = Callable[[Block], Floats]


def curvature_sizes(equation: Equation, rows: Rows, axes: Axes, alpha: float) -> Floats:
    """Return the size of the curvature along each axis; zero if small or not significant."""
    hinges = partial(_hinges, equation, axes, _knots(equation, rows, axes))
    return bend_sizes(equation, rows, hinges, alpha)


def bend_sizes(equation: Equation, rows: Rows, added: Bends, alpha: float) -> Floats:
    """Return how far each axis's `added` columns would move the fit; zero if little or by chance.

    Each axis gets a score test, in one pass and, if anything shows, a second. The estimates need
    only be consistent, since the added scores are adjusted for those of the model's columns.
    """
    across, own, gradients, squares, information, variance = rows.reduce(
        partial(_products, equation, added)
    )
    if not (information and squares):
        return np.zeros(len(own))
    slopes = across @ equation.unscaled
    lengths = np.sqrt(np.einsum("aii->ai", own))
    lengths[lengths == 0] = 1.0
    units = lengths[:, :, None] * lengths[:, None]
    # Orthonormalise the hinges' residuals on the model's columns, dropping any that it spans.
    sizes, directions = np.linalg.eigh((own - slopes @ across.transpose(0, 2, 1)) / units)
    free = sizes > 1e-7
    roots = directions * (free / np.sqrt(np.where(free, sizes, 1)))[:, None] / lengths[:, :, None]
    bends = np.einsum("ai,aij->aj", gradients[0] - slopes @ gradients[1], roots)
    gains, df = (bends**2).sum(axis=1), np.maximum(free.sum(axis=1), 1)
    effects = np.sqrt(gains / (information if equation.scale else squares))
    design = rows.design
    plain_classes = bool(design.n_classes) and not design.roles.weights
    if equation.df_dispersion is None:
        # Overdispersion and sampling weights make the scores vary more than the information says.
        p = special.chdtrc(df, gains / (1.0 if plain_classes else max(variance / information, 1.0)))
    else:
        df_residual = equation.df_dispersion - df
        left = np.maximum(squares - gains, 1e-14 * squares)
        p = special.fdtrc(df, df_residual, gains / df * df_residual / left)
    alpha /= max(free.any(axis=1).sum(), 1)
    suspect = (p < alpha) & (np.maximum(effects, np.sqrt(gains / squares)) >= _LARGE_CURVATURE)
    if not suspect.any():
        return np.zeros(len(own))

    # Unequal variances, rare events and clusters can fool that test, so a sandwich must agree.
    terms = partial(_score_terms, equation, added, slopes, roots, bends)
    if plain_classes and not design.roles.cluster:
        # A binary outcome's variance follows from its mean, so only a few events can mislead.
        alpha = SANDWICH_ALPHA
    suspect &= (_sandwich_p(rows, terms, bends, df) < alpha) | (gains > 0.99 * squares)
    return np.where(suspect, effects, 0.0)


def curvature_findings(
    model: LinearModel, axes: Axes, sizes: Floats, response: ResponseKind, scale: str | None
) -> list[Finding]:
    """Describe the largest of `curvature_sizes`, which are on `scale` or else in residual SDs."""
    # Curvature in a predictor shows in the fitted values too, so those are named only alone.
    found = np.flatnonzero(sizes[:-1] if sizes[:-1].any() else sizes)
    findings: list[Finding] = []
    for axis in found[np.argsort(-sizes[found])][:MOST_NAMED]:
        names = axes.names[axis : axis + 1]
        along = repr(names[0]) if names else "the fitted values"
        advice = "Try interactions between the strongest terms"
        if response.can_log:
            advice += ", or transform the response, as by log()."
        else:
            advice += ", or another link=." if model.has_option("link") else "."
        if names:
            advice = _advice(model, axes, names[0], is_first=not findings)
        message = f"Residuals curve along {along}: a bend would {bend_effect(sizes[axis], scale)}."
        findings.append(Finding("curvature", message, advice, names))
    return findings


def bend_effect(size: float, scale: str | None) -> str:
    """Say what a bend of this size would do."""
    if scale:
        return f"move the {scale} by about {number(size, 2)}"
    return f"explain {size**2:.0%} of the variance that is left"


def _knots(equation: Equation, rows: Rows, axes: Axes) -> Floats:
    """Return (axes, 2) knots at the weighted terciles; infinite for an axis of two values."""

    def columns(block: Block) -> list[Floats]:
        _, information, counts = equation.scores(block)
        return [information * counts, axes.values(equation, block)]

    weights, *values = sampled(rows, columns)
    knots = np.tile([-np.inf, np.inf], (len(values), 1))
    for axis, own in enumerate(values):
        if (inside := is_interior(own)).any():
            knots[axis] = weighted_quantiles(own[inside], weights[inside], [1 / 3, 2 / 3])
    return knots


def _hinges(equation: Equation, axes: Axes, knots: Floats, block: Block) -> Floats:
    """Return (axes, 2, rows): the distance below the first knot, and above the second."""
    values = axes.values(equation, block)
    hinges = np.stack([knots[:, :1] - values, values - knots[:, 1:]], axis=1)
    return np.asarray(np.maximum(hinges, 0.0, out=hinges))


def _products(
    equation: Equation, added: Bends, block: Block
) -> tuple[Floats, Floats, tuple[Floats, Floats], float, float, float]:
    score, information, counts = equation.scores(block)
    hinges, working = added(block), equation.basis.apply(block)
    weighted = hinges * (information * counts)
    return (
        working.tdot(weighted.reshape(-1, len(block))).reshape(*hinges.shape[:2], working.width),
        weighted @ hinges.transpose(0, 2, 1),
        (hinges @ (score * counts), working.tdot(score * counts)),
        float(counts @ (score**2 / np.where(information > 0, information, 1.0))),
        float(counts @ information),
        float(counts @ score**2),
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
    sums, n_clusters = sums.reshape(*bends.shape, -1), sums.shape[1]
    # Hotelling's distribution, as if from half the clusters: with few, the sandwich is too small.
    spare = np.maximum(n_clusters / 2 - df, 1)
    ratios = walds(sums @ sums.transpose(0, 2, 1)) / df * spare / (spare + df)
    return np.asarray(special.fdtrc(df, spare, ratios))


def _score_terms(
    equation: Equation,
    added: Bends,
    slopes: Floats,
    roots: Floats,
    bends: Floats,
    block: Block,
) -> tuple[Floats, Floats]:
    """Return one copy of each row's part in the bends' scores, shaped as `added`, and counts."""
    score, information, counts = equation.scores(block)
    hinges = added(block)
    hinges -= equation.basis.apply(block).dot(slopes.reshape(bends.size, -1)).reshape(hinges.shape)
    hinges = roots.transpose(0, 2, 1) @ hinges
    left = score - information * (bends[:, None] @ hinges)
    return hinges * left, counts


def _advice(model: LinearModel, axes: Axes, name: str, *, is_first: bool) -> str:
    sources = {expr.text: expr.source for expr in axes.exprs}
    if name not in sources:
        return "Pass that column on its own, in poly() or ns()."
    source = sources[name]
    if model.has("smooths"):
        return f"Try s({source})."
    # A gam has neither other kinds of errors nor sampling weights.
    is_plain = model.has("wald") and model.wald.is_classical and not model.has_sampling_weights
    smooth = f" Or let the data choose the curve: s({source}), in gam."
    smooth *= is_first and is_plain and model.has("family")
    if any(variable.expr == Name(name) for variable in model.design.variables):
        return f"Try poly({source}, 2) or ns({source}, df = 4).{smooth}"
    return f"Try ns({source}, df = 4), or another transform.{smooth}"
