"""Observed against predicted amounts, in order of the predictions: by decile, and as a Gini."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Array, Floats
from betahat.engine.quantiles import bits_to_drop, ordered_keys
from betahat.metrics.arithmetic import ratio
from betahat.metrics.ranking import gains_columns
from betahat.metrics.roc_curve import Roc

_DECILES = 10


@dataclass(frozen=True, eq=False)
class Balance:
    """Exposure, observed and predicted totals for each predicted rate.

    Past `tolerances.BALANCE_CELLS` distinct rates, each loses its last `shift` bits.
    """

    cells: list[Array]
    totals: list[Floats]  # each (3, cells)
    shift: int = 0

    @classmethod
    def of(cls, y: Floats, mean: Floats, exposure: Floats, weights: Floats) -> "Balance":
        """Take the rows that have some exposure, which is 1 for a model with none."""
        used = exposure * weights > 0
        totals = (np.array([exposure, y, mean]) * weights).compress(used, axis=1)
        return cls([ordered_keys(mean[used] / exposure[used])], [totals])

    def merge(self, other: "Balance") -> "Balance":
        """Join two sets of rows."""
        shift = max(self.shift, other.shift)
        cells = [
            own >> (shift - part.shift) if shift > part.shift else own
            for part in (self, other)
            for own in part.cells
        ]
        joined = Balance(cells, self.totals + other.totals, shift)
        return joined.totalled() if sum(map(len, cells)) > 4 * tolerances.BALANCE_CELLS else joined

    def totalled(self) -> "Balance":
        """Sort the cells, and add up those that are equal."""
        cells = np.concatenate(self.cells)
        order = np.argsort(cells)
        cells = cells[order]
        dropped = bits_to_drop(cells[1:] ^ cells[:-1], tolerances.BALANCE_CELLS)
        cells >>= dropped
        starts = np.flatnonzero(np.append(len(cells) > 0, cells[1:] != cells[:-1]))
        totals = np.add.reduceat(np.hstack(self.totals).take(order, axis=1), starts, axis=1)
        return Balance([cells[starts]], [totals], self.shift + dropped)

    def cumulative(self) -> Floats:
        """Return the three running totals from zero, starting at the highest rate."""
        whole = self.totalled()
        cells, totals = whole.cells[0][::-1], whole.totals[0][:, ::-1]
        # Dividing by the exposure rounds, which must not put equal rates in an order.
        ends = cells[:-1] - cells[1:] > tolerances.TIED_RATES_ULPS >> whole.shift
        running = totals.cumsum(axis=1)[:, np.append(ends, True)[: len(cells)]]
        return np.hstack([np.zeros((3, 1)), running])


def gini(cumulative: Floats) -> float:
    """Return twice the area between the Lorenz curve of the observed amounts and the diagonal."""
    exposure, observed, _ = cumulative
    return float(2 * ratio(np.trapezoid(observed, exposure), observed[-1] * exposure[-1]) - 1)


@np.errstate(invalid="ignore")  # a separated fit may predict infinity
def amounts_by_decile(cumulative: Floats, size_name: str) -> dict[str, Any]:
    """Cut the exposure into tenths, dividing in proportion the tied rows that straddle a cut."""
    exposure = cumulative[0]
    cuts, size = np.linspace(0, exposure[-1], _DECILES + 1), exposure[-1] / _DECILES
    observed, predicted = (
        ratio(np.diff(np.interp(cuts, exposure, x)), size) for x in cumulative[1:]
    )
    return {
        "decile": np.arange(1, _DECILES + 1),
        size_name: np.full(_DECILES, size),
        "observed": observed,
        "predicted": predicted,
    }


def events_by_decile(roc: Roc) -> dict[str, Any]:
    """Do as `amounts_by_decile` for probabilities, with the cuts of the gains table."""
    gains = gains_columns(roc.negatives, roc.positives, _DECILES)
    cuts = gains["min_score"]
    # The rows down to a cut each have its probability, and some have more.
    expected = gains["n"].cumsum() * cuts
    for side in (roc.negatives, roc.positives):
        for place, start in enumerate(side.values.searchsorted(cuts, "right")):
            above = slice(start, None)
            expected[place] += side.weights.at(above).sum(side.values[above] - cuts[place])
    predicted = np.diff(expected, prepend=0) / gains["n"]
    return {
        "decile": gains["bin"],
        "n": gains["n"],
        "observed": gains["rate"],
        "predicted": predicted,
    }
