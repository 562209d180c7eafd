"""Levene's test of whether groups differ in the mean size of their deviations."""

from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np
from scipy import special

from betahat.base.arrays import Bools, Floats
from betahat.base.display import number
from betahat.base.levels import label_text
from betahat.design import Block, Rows
from betahat.design.block import level_sums
from betahat.design.features import Features
from betahat.inference.checks.findings import ALPHA, MOST_NAMED, Finding
from betahat.inference.checks.residual_terms import (
    counts_of,
    is_interior,
    sampled,
    weighted_quantiles,
)

# Sizes are capped at this many standard deviations, so that outliers do not pass for spread.
CAPPED_AT = 4.0
# The standard deviation, across groups, of the mean size, over the overall mean.
_LARGE_SPREAD = 0.15
_SMALLEST_GROUP = 8


class Spread(NamedTuple):
    """How much groups differ in spread."""

    effect: float  # as `_LARGE_SPREAD` measures it
    ratio: float  # of the mean sizes in these two groups:
    widest: int
    narrowest: int


def levene(
    sums: Floats, alpha: float, design_effect: float = 1.0, most_df: float = np.inf
) -> Spread | None:
    """Return a difference that is both large and significant, if there is one.

    `sums` is (3, groups): the number of rows, and the sums of the sizes and of their squares.
    """
    kept = np.flatnonzero(sums[0] >= _SMALLEST_GROUP)
    sizes, totals, squares = sums[:, kept]
    if len(kept) < 2 or not totals.any():
        return None
    means, mean = totals / sizes, totals.sum() / sizes.sum()
    df, df_within = len(kept) - 1, sizes.sum() - len(kept)
    between = sizes @ (means - mean) ** 2
    within = max((squares - totals * means).sum() / df_within, 1e-12 * mean**2)
    effect = np.sqrt(max(between - df * within, 0) / sizes.sum()) / mean
    p = special.fdtrc(df, min(df_within, most_df), between / df / within / design_effect)
    if not (p < alpha and effect >= _LARGE_SPREAD):
        return None
    ratio = means.max() / max(means.min(), 1e-3 * mean)
    return Spread(effect, ratio, int(kept[means.argmax()]), int(kept[means.argmin()]))


class SharedCovariance(Protocol):
    """A fit that gives each class its own means, and all of them one covariance."""

    @property
    def means(self) -> Floats:
        """(classes, terms), without the constant."""

    @property
    def covariance(self) -> Floats:
        """(terms, terms)."""


def class_variances(model: SharedCovariance, rows: Rows) -> dict[str, list[Finding]]:
    """Compare the classes' spreads in each numeric column, by Brown and Forsythe's test."""
    design = rows.design
    features, n_classes = Features.of(design), len(design.classes)
    # The columns of an interaction with a factor depend on its coding, and are no one's variable.
    numeric = (x.columns for x in design.layout.terms if not any(x.n_levels + x.n_summed))
    features = replace(features, columns=np.array([j for own in numeric for j in own], np.intp))
    rows = rows.reserve(4 * len(features.columns))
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
    for spread, column in unequal[:MOST_NAMED]:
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
    sample = sampled(rows, lambda block: [block.y, counts_of(block), features.numbers(block)])
    y, counts, columns = sample[0].astype(np.intp), sample[1], sample[2:]
    medians = np.zeros((len(columns), len(rows.design.classes)))
    for code in np.unique(y):
        own = y == code
        medians[:, code] = [weighted_quantiles(x[own], counts[own], [0.5])[0] for x in columns]
    return medians, np.asarray(is_interior(columns).any(axis=1))
