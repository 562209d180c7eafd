"""The checks of multinomial and ordinal fits: curvature, and proportional odds.

Either model implies binary regressions: of one class against another, or of being above a
cutpoint. The checks are score tests of those.
"""

from functools import partial
from itertools import combinations, combinations_with_replacement

import numpy as np
from scipy import linalg, special

from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.display import number
from betahat.design import Block, Encoding, Rows
from betahat.design.block import Gram, times
from betahat.inference.checks.curvature import curvature_findings, curvature_sizes
from betahat.inference.checks.findings import ALPHA, MOST_NAMED, SANDWICH_ALPHA, Finding
from betahat.inference.checks.residual_terms import (
    FEWEST_DF,
    Axes,
    Equation,
    ResponseKind,
    RowTerms,
    counts_of,
    sampling_weights,
)
from betahat.inference.term_groups import group_columns, group_name, related_terms
from betahat.linalg.cholesky import orthogonalize
from betahat.results.linear_model import LinearModel
from betahat.sources import Batch
from betahat.vcov.cluster_sums import score_products
from betahat.vcov.wald import Wald

# Each class takes a few passes.
_MOST_CLASSES = 20
# The standard deviation of the change in a term's part of the fit between two cutpoints.
_LARGE_DIFFERENCE = 0.15
_FEWEST_ROWS = 10  # on each side of a cutpoint
_MOST_CUTS = 4


def class_curvature(model: LinearModel, rows: Rows, notes: list[str]) -> dict[str, list[Finding]]:
    """Test the log odds of each class against the commonest, whatever the baseline.

    Among the rows of any two classes the model is a logistic regression, so its test applies.
    """
    design = model.design
    if model.df_residual < FEWEST_DF or not model.rank:
        notes.append("The residuals are too few to be checked.")
        return {}
    commonest, *others = np.argsort(-np.array(model.census.class_totals), kind="stable").tolist()
    if len(others) >= _MOST_CLASSES:
        notes.append(f"Curvature was looked for in the {_MOST_CLASSES} commonest classes only.")
        others = others[: _MOST_CLASSES - 1]
    axes = Axes.of(design, notes)
    rows = rows.reserve(8 * (len(axes.names) + 1) + len(design.classes))
    sizes = np.zeros(len(axes.names) + 1)
    for other in others:
        pair = rows.where(partial(_in_classes, design, (commonest, other)))
        equation = _pair_equation(model, pair, commonest, other)
        sizes = np.maximum(sizes, curvature_sizes(equation, pair, axes, ALPHA / len(others)))
    return {"curvature": curvature_findings(model, axes, sizes, ResponseKind(), model.link.scale)}


def _in_classes(design: Encoding, codes: tuple[int, int], batch: Batch) -> Bools:
    return np.isin(design.outcome(batch), codes)


def _pair_equation(model: LinearModel, pair: Rows, reference: int, event: int) -> Equation:
    """Describe the log odds of one class against another, given only the rows of those two."""
    classes = model.mean_labels
    by_class = np.zeros((len(classes), model.design.width))
    by_class[[classes.index(label) for label in model.equation_labels]] = model.centred
    coef = by_class[[event]] - by_class[reference]

    def scores(block: Block) -> RowTerms:
        both = model.mean(block)[[reference, event]]
        no, yes = both / both.sum(axis=0)
        weights = sampling_weights(model, block)
        residuals = np.where(block.y == event, no, -yes)
        return RowTerms(residuals * weights, no * yes * weights, counts_of(block))

    return Equation.of_scores(model, pair, lambda block: block.dot(coef), scores)


def ordinal_checks(model: LinearModel, rows: Rows, notes: list[str]) -> dict[str, list[Finding]]:
    """Return the findings of each kind, adding to `notes` what was passed over."""
    design = model.design
    if model.df_residual < FEWEST_DF or model.limit:
        notes.append("The residuals are too few, or too near zero, to be checked.")
        return {}
    below = np.cumsum(model.census.class_totals)[:-1]
    rarer_side = np.minimum(below, model.nobs - below)
    axes = Axes.of(design, notes)
    rows = rows.reserve(8 * (len(axes.names) + 1) + 4 * len(design.classes))
    sizes = curvature_sizes(_equation(model, rows, int(rarer_side.argmax())), rows, axes, ALPHA)
    found = {"curvature": curvature_findings(model, axes, sizes, ResponseKind(), model.link.scale)}
    cuts = np.flatnonzero(rarer_side >= _FEWEST_ROWS)
    if len(cuts) > _MOST_CUTS:
        shares = np.linspace(0.1, 0.9, _MOST_CUTS)[:, None]
        cuts = np.unique(cuts[np.abs(below[cuts] / model.nobs - shares).argmin(axis=1)])
    if len(cuts) > 1:
        found["proportional_odds"] = _unequal_slopes(model, rows, cuts)
    elif len(below) > 1:
        notes.append("Too few classes are common enough to compare the slopes of their cutpoints.")
    return found


def _binary_terms(model: LinearModel, cuts: Ints, block: Block) -> tuple[Floats, Floats, Floats]:
    """Return (cuts, rows): the probability at or below each cutpoint, that above it, and a factor.

    The factor turns the residual of being above into the score of the linear predictor.
    """
    below = np.cumsum(model.mean(block), axis=0)[cuts].clip(1e-12, 1 - 1e-12)
    factor = model.link.slope(model.link.apply(below), below) / (below * (1 - below))
    return below, 1 - below, factor


def _scores(model: LinearModel, cuts: Ints, block: Block) -> tuple[Floats, Floats]:
    """Return each cutpoint's score and information, as (cuts, rows)."""
    below, above, factor = _binary_terms(model, cuts, block)
    weighted = factor * sampling_weights(model, block)
    residuals = np.where(block.y > cuts[:, None], below, -above)
    return weighted * residuals, weighted * factor * below * above


def _equation(model: LinearModel, rows: Rows, cut: int) -> Equation:
    """Describe the regression of being above one cutpoint."""

    def scores(block: Block) -> RowTerms:
        score, information = _scores(model, np.array([cut]), block)
        return RowTerms(score[0], information[0], counts_of(block))

    return Equation.of_scores(model, rows, model.linear, scores)


def _unequal_slopes(model: LinearModel, rows: Rows, cuts: Ints) -> list[Finding]:
    """Brant's test of each term, with one Newton step in place of each cutpoint's own fit."""
    design, basis = model.design, model.basis
    gradients, informations, spread = rows.reduce(partial(_sums, model, cuts))
    # From each cutpoint's gradient to the change in its coefficients of the design's columns.
    inverses = [basis.to_design(orthogonalize(own.matrix()).inverse()).T for own in informations]
    inverse = linalg.block_diag(*inverses)
    steps = (inverse @ gradients.ravel()).reshape(len(cuts), design.width)
    expected = inverse @ _expected_variance(model, rows, cuts) @ inverse.T
    observed = inverse @ _sandwich(model, rows, cuts) @ inverse.T
    products = spread.matrix() / spread.total_weight
    covariance = products - np.outer(products[0], products[0])

    groups, found = related_terms(design), []
    alpha = ALPHA / max(len(groups), 1)
    for group in groups:
        own = np.intersect1d(group_columns(group), basis.kept)
        places = np.add.outer(design.width * np.arange(len(cuts)), own).ravel()
        differences = np.kron(np.diff(np.eye(len(cuts)), axis=0), np.eye(len(own)))
        by_model, by_sandwich = (
            _p_value(
                differences @ steps.ravel()[places],
                differences @ variance[np.ix_(places, places)] @ differences.T,
                wald,
            )
            for variance, wald in ((expected, None), (observed, model.wald))
        )
        gaps = (a[own] - b[own] for a, b in combinations(steps, 2))
        size = max(abs(gap @ covariance[np.ix_(own, own)] @ gap) for gap in gaps) ** 0.5
        needed = SANDWICH_ALPHA if model.wald.is_classical else alpha
        if size >= _LARGE_DIFFERENCE and by_model < alpha and by_sandwich < needed:
            found.append((size, group_name(group), tuple(item.name for item in group)))
    advice = "The fit gives one slope to all. Compare with multinomial, or try another link=."
    return [
        Finding(
            "proportional_odds",
            f"The effect of {name!r} differs between the cutpoints, by about {number(size, 2)} on "
            f"the {model.link.scale} scale for one standard deviation of it.",
            advice,
            names,
        )
        for size, name, names in sorted(found, reverse=True)[:MOST_NAMED]
    ]


def _sums(model: LinearModel, cuts: Ints, block: Block) -> tuple[Floats, tuple[Gram, ...], Gram]:
    """Sum each cutpoint's gradient and information, and the products of the design's columns."""
    working, counts = model.basis.apply(block), counts_of(block)
    score, information = _scores(model, cuts, block)
    informations = tuple(working.gram(own * counts) for own in information)
    return working.tdot(score * counts), informations, block.gram(block.total_weight)


def _expected_variance(model: LinearModel, rows: Rows, cuts: Ints) -> Floats:
    """Return the covariance of all the cutpoints' gradients if the model is true."""
    pairs = list(combinations_with_replacement(range(len(cuts)), 2))

    def products(block: Block) -> tuple[Gram, ...]:
        below, above, factor = _binary_terms(model, cuts, block)
        weighted, working = factor * sampling_weights(model, block), model.basis.apply(block)
        lower, upper = weighted * below, weighted * above
        return tuple(working.gram(times(lower[j], upper[k], block.counts)) for j, k in pairs)

    blocks = dict(zip(pairs, (gram.matrix() for gram in rows.reduce(products)), strict=True))
    each = range(len(cuts))
    return np.block([[blocks[min(j, k), max(j, k)] for k in each] for j in each])


def _sandwich(model: LinearModel, rows: Rows, cuts: Ints) -> Floats:
    """Return the empirical covariance of the same gradients, by row or by cluster."""

    def terms(block: Block) -> Floats:
        columns = model.basis.apply(block).toarray().T
        return np.reshape(_scores(model, cuts, block)[0][:, None] * columns, (-1, len(block)))

    products = score_products(rows.reserve(2 * len(cuts) * model.basis.rank), terms)
    return products * (1 + model.wald.is_clustered / model.wald.df)


def _p_value(departures: Floats, covariance: Floats, wald: Wald | None) -> float:
    """Return the p-value of Wald's test, leaving out departures that the others imply."""
    factored = orthogonalize(covariance)
    free = factored.independent
    statistic = ((departures @ factored.combinations)[free] ** 2 / factored.squares[free]).sum()
    df = int(free.sum())
    return wald.test(statistic, df)[1] if wald else float(special.chdtrc(df, statistic))
