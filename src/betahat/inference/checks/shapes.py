"""Whether the terms have the right shapes: curvature, and smooths with too few knots."""

from functools import partial

import numpy as np

from betahat.base.arrays import Floats
from betahat.design import Block, Encoding, Rows
from betahat.design.expressions import evaluate
from betahat.design.smooths import Smooth
from betahat.formula import columns_of
from betahat.inference.checks.curvature import (
    bend_effect,
    bend_sizes,
    curvature_findings,
    curvature_sizes,
)
from betahat.inference.checks.findings import ALPHA, Finding
from betahat.inference.checks.residual_terms import (
    Axes,
    Equation,
    ResponseKind,
    sampled,
)
from betahat.results.linear_model import LinearModel

_FINER = 3  # how many times as many knots the trial curve has
_MOST_ADDED = 100


def shape_checks(
    model: LinearModel, rows: Rows, equation: Equation, axes: Axes, response: ResponseKind
) -> dict[str, list[Finding]]:
    """Look for curvature, which along a smooth means that its `k` is too small."""
    sizes, found = curvature_sizes(equation, rows, axes, ALPHA), {}
    if smooths := model.design.smooths:
        found["small_k"] = _small_k(model, rows, equation)
        smoothed = {name for smooth in smooths for name in columns_of(smooth.covariate)}
        along = {expr.text for expr in axes.exprs if smoothed.issuperset(columns_of(expr))}
        sizes[[*(name in along for name in axes.names), bool(found["small_k"])]] = 0.0
    return {"curvature": curvature_findings(model, axes, sizes, response, equation.scale)} | found


def _small_k(model: LinearModel, rows: Rows, equation: Equation) -> list[Finding]:
    """Test each smooth against a broken line with more knots, added to the fit."""
    design, findings = model.design, []
    for smooth in design.smooths:
        knots = _finer_knots(design, smooth, rows)
        if len(knots) <= smooth.k:  # the smooth can already take any value at each point
            continue
        added = partial(_tents, design, smooth, knots)
        alpha = ALPHA / len(design.smooths)
        [size] = bend_sizes(equation, rows.reserve(4 * len(knots)), added, alpha)
        if size:
            message = (
                f"{smooth.name} is too stiff at k = {smooth.k}: a finer curve would "
                f"{bend_effect(size, equation.scale)}."
            )
            advice = (
                f"Try k = {len(knots)}. If that changes little, look for "
                "a jump, a missing term, or errors that are correlated along it."
            )
            findings.append(Finding("small_k", message, advice, (smooth.name,)))
    return findings


def _covariate(design: Encoding, smooth: Smooth, block: Block) -> tuple[Floats, Floats]:
    """Return what a smooth is a function of, and what multiplies it in each row."""
    values = np.asarray(evaluate(smooth.covariate, block.batch, design.state), np.float64)
    multiplier = np.ones(len(block))
    for index in smooth.term.term.variables[1:]:
        by = design.variables[index].values(block.batch, design.state)
        multiplier *= by if smooth.level is None else by == smooth.level
    return values, multiplier


def _finer_knots(design: Encoding, smooth: Smooth, rows: Rows) -> Floats:
    """Return knots at quantiles of the distinct values, among the rows that the smooth affects."""
    values, multiplier = sampled(rows, partial(_covariate, design, smooth))
    distinct = np.unique(values[multiplier != 0])
    size = min(_FINER * smooth.k, smooth.k + _MOST_ADDED, len(distinct))
    return distinct.take(np.rint(np.linspace(0, len(distinct) - 1, size)).astype(np.intp))


def _tents(design: Encoding, smooth: Smooth, knots: Floats, block: Block) -> Floats:
    """Return (1, knots, rows): linear B-splines, which are one at a knot and zero at the next."""
    values, multiplier = _covariate(design, smooth, block)
    places = np.arange(len(knots), dtype=np.float64)
    distances = np.abs(np.interp(values, knots, places) - places[:, None])
    return np.asarray(np.maximum(1 - distances, 0.0) * multiplier)[None]
