"""Levene's test of whether groups differ in the mean size of their deviations."""

from typing import NamedTuple

import numpy as np
from scipy import special

from betahat.base.arrays import Floats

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
