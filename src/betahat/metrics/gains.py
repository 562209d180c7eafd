"""How many of the events the highest scores hold: gains, lift and the KS statistic."""

from typing import Any

import numpy as np

from betahat.base.arrays import Floats
from betahat.metrics.ranking import Ranked


def ks_statistic(negatives: Ranked, positives: Ranked) -> float:
    """Return the widest gap between the two classes' distribution functions."""
    # The gap is widest just before or just after a step of either one, so use the shorter.
    fewer, more = sorted([negatives, positives], key=lambda ranked: len(ranked.values))
    own = fewer.running() / fewer.size
    other = more.at_most(fewer.values) / more.size
    widest = max((own[1:] - other).max(), 0.0)
    # Before a step the other is no higher than after it, so few places need a second search.
    places = np.flatnonzero(other - own[:-1] > widest)
    return float((more.under(fewer.values[places]) / more.size - own[places]).max(initial=widest))


def gains_columns(negatives: Ranked, positives: Ranked, bins: int) -> dict[str, Any]:
    """Cut the rows into equal shares from the highest score down, and count each one's events.

    Rows with the score at which a cut falls are shared between its sides in proportion, which is
    the mean over all their orders.
    """
    size, shares = negatives.size + positives.size, np.arange(1, bins + 1) / bins
    below = size * np.arange(bins - 1, -1, -1) / bins
    # A cut between two rows belongs to the higher, even when weights have been rounded.
    cuts = _lowest_scores_above(negatives, positives, below + size * 1e-12)
    under, tied = positives.under(cuts), positives.at_most(cuts) - positives.under(cuts)
    all_under = under + negatives.under(cuts)
    all_tied = positives.at_most(cuts) + negatives.at_most(cuts) - all_under
    found = positives.size - under - tied * np.clip((below - all_under) / all_tied, 0, 1)
    events, gain = np.diff(found, prepend=0), found / positives.size
    return {
        "bin": np.arange(1, bins + 1),
        "share": shares,
        "min_score": cuts,
        "n": np.full(bins, size / bins),
        "events": events,
        "rate": events / (size / bins),
        "lift": events / (positives.size / bins),
        "gain": gain,
        "cumulative_lift": gain / shares,
    }


def _lowest_scores_above(negatives: Ranked, positives: Ranked, sizes: Floats) -> Floats:
    """Find the lowest score that more than each of `sizes` rows are at or under, by bisection."""
    found = np.full(len(sizes), np.inf)
    for side in (negatives, positives):
        low, high = np.zeros(len(sizes), np.intp), np.full(len(sizes), len(side.values))
        while (is_open := low < high).any():
            middle = (low + high) // 2
            scores = side.values.take(middle, mode="clip")
            is_above = negatives.at_most(scores) + positives.at_most(scores) > sizes
            found = np.where(is_above, np.minimum(found, scores), found)
            high = np.where(is_open & is_above, middle, high)
            low = np.where(is_open & ~is_above, middle + 1, low)
    return found
