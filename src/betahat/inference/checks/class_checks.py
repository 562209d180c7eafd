"""The checks of a classifier that go class by class: curved log odds, and unequal variances."""

from dataclasses import replace
from functools import partial
from typing import Protocol, runtime_checkable

import numpy as np

from betahat.base.arrays import Bools, Floats
from betahat.base.display import number
from betahat.base.levels import label_text
from betahat.design import Block, Design, Rows
from betahat.design.block import level_sums
from betahat.design.features import Features
from betahat.inference.checks.curvature import bend_sizes, curvature_findings
from betahat.inference.checks.findings import ALPHA, Finding
from betahat.inference.checks.levene import CAPPED_AT, levene
from betahat.inference.checks.residual_terms import (
    FEWEST_DF,
    SAMPLE_ROWS,
    Axes,
    Equation,
    Response,
    Scores,
    counts_of,
    sampling_weights,
    weighted_quantiles,
)
from betahat.results.linear_model import LinearModel
from betahat.sources import Batch

# Each class takes a few passes.
_MOST_CLASSES = 20
_MOST_NAMED = 3


@runtime_checkable
class SharedCovariance(Protocol):
    """A fit that gives each class its own means, and all of them one covariance."""

    @property
    def means(self) -> Floats:
        """(classes, terms), without the constant."""

    @property
    def covariance(self) -> Floats:
        """(terms, terms)."""


def class_curvature(model: LinearModel, rows: Rows, notes: list[str]) -> dict[str, list[Finding]]:
    """Test the log odds of each class against the commonest, whatever the baseline.

    Among the rows of any two classes the model is a logistic regression, so its test applies.
    """
    design = model.design
    if model.df_residual < FEWEST_DF or not model.rank:
        notes.append("The residuals are too few to be checked.")
        return {}
    commonest, *others = np.argsort(-np.array(design.class_totals), kind="stable").tolist()
    if len(others) >= _MOST_CLASSES:
        notes.append(f"Curvature was looked for in the {_MOST_CLASSES} commonest classes only.")
        others = others[: _MOST_CLASSES - 1]
    axes = Axes.of(design, notes)
    rows = rows.holding(8 * (len(axes.names) + 1) + len(design.classes))
    sizes = np.zeros(len(axes.names) + 1)
    for other in others:
        pair = rows.where(partial(_in_classes, design, (commonest, other)))
        equation = _pair_equation(model, pair, commonest, other)
        sizes = np.maximum(sizes, bend_sizes(equation, pair, axes, ALPHA / len(others)))
    return {"curvature": curvature_findings(model, axes, sizes, Response(), model.link.scale)}


def _in_classes(design: Design, codes: tuple[int, int], batch: Batch) -> Bools:
    return np.isin(design.outcome(batch), codes)


def _pair_equation(model: LinearModel, pair: Rows, reference: int, event: int) -> Equation:
    """Describe the log odds of one class against another, given only the rows of those two."""
    classes = model.mean_labels
    by_class = np.zeros((len(classes), model.design.width))
    by_class[[classes.index(label) for label in model.equation_labels]] = model.centred
    coef = by_class[[event]] - by_class[reference]

    def scores(block: Block) -> Scores:
        both = model.mean(block)[[reference, event]]
        no, yes = both / both.sum(axis=0)
        weights = sampling_weights(model, block)
        residuals = np.where(block.y == event, no, -yes)
        return Scores(residuals * weights, no * yes * weights, counts_of(block))

    return Equation.of_scores(model, pair, lambda block: block.dot(coef), scores)


def class_variances(model: SharedCovariance, rows: Rows) -> dict[str, list[Finding]]:
    """Compare the classes' spreads in each numeric column, by Brown and Forsythe's test."""
    design = rows.design
    features, n_classes = Features.of(design), len(design.classes)
    # The columns of an interaction with a factor depend on its coding, and are no one's variable.
    numeric = (x.columns for x in design.layout.terms if not any(x.n_levels + x.n_summed))
    features = replace(features, columns=np.array([j for own in numeric for j in own], np.intp))
    rows = rows.holding(4 * len(features.columns))
    medians, varied = _class_medians(features, rows)
    if not varied.any():
        return {}
    caps = CAPPED_AT * np.sqrt(np.abs(model.covariance.diagonal()))[features.columns - 1, None]

    def moments(block: Block) -> Floats:
        sizes = np.minimum(np.abs(features.numbers(block) - medians[:, block.y]), caps)
        return np.array([level_sums(block.y, n_classes, block.counts, sizes**k) for k in range(3)])

    sums = rows.reduce(moments)
    tested = [(levene(sums[..., j], ALPHA / varied.sum()), j) for j in np.flatnonzero(varied)]
    unequal = sorted(((spread, j) for spread, j in tested if spread), reverse=True)
    findings = []
    for spread, column in unequal[:_MOST_NAMED]:
        name = features.names[column]
        wide, narrow = (label_text(design.classes[k]) for k in (spread.widest, spread.narrowest))
        message = (
            f"The classes' variances are unequal: {name!r} is {number(spread.ratio, 2)} times as "
            f"spread out in {wide!r} as in {narrow!r}."
        )
        advice = "The fit gives every class one covariance. Compare with qda, or transform it."
        findings.append(Finding("unequal_variance", message, advice, (name,)))
    return {"unequal_variance": findings}


def _class_medians(features: Features, rows: Rows) -> tuple[Floats, Bools]:
    """Return (columns, classes) medians of a sample, and which columns take over two values.

    The variance of the rest, like that of a factor's indicators, only repeats their mean.
    """

    def gather(block: Block) -> list[Floats]:
        assert block.counts is not None
        return [np.vstack([block.y, block.counts, features.numbers(block)])]

    sample = np.hstack(rows.sample(SAMPLE_ROWS).reduce(gather))
    y, counts, columns = sample[0].astype(np.intp), sample[1], sample[2:]
    medians = np.zeros((len(columns), len(rows.design.classes)))
    for code in np.unique(y):
        own = y == code
        medians[:, code] = [weighted_quantiles(x[own], counts[own], [0.5])[0] for x in columns]
    low, high = columns.min(axis=1, keepdims=True), columns.max(axis=1, keepdims=True)
    return medians, ((columns > low) & (columns < high)).any(axis=1)
