"""The threshold slider's figures: exact at each of a bounded number of stops."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.base.levels import label_text
from betahat.metrics.roc_curve import Roc
from betahat.plot.performance import roc_points
from betahat.reports.units import amount, percent

_COUNTS = ("tn", "fp", "fn", "tp")
_RATES = (
    ("sensitivity", "Sensitivity", "of the truly {1}, the share found"),
    ("specificity", "Specificity", "of the truly {0}, the share predicted {0}"),
    ("false_positive_rate", "False alarm rate", "of the truly {0}, the share predicted {1}"),
    ("precision", "Precision", "of those predicted {1}, the share that are"),
    ("npv", "Negative predictive value", "of those predicted {0}, the share that are"),
    ("error_rate", "Error rate", "of all cases, the share predicted wrongly"),
)


@dataclass(frozen=True)
class Slider:
    """What the page shows at each of some rising thresholds, as text."""

    negative: str
    positive: str
    stops: list[dict[str, str]]
    start: int
    curve: str  # the ROC curve's points, in a square of side 100 with y downwards

    @classmethod
    def of(cls, roc: Roc, start: float) -> "Slider":
        """Stop at `start`, at every 0.01, and where the scores lie, which may be all near zero."""
        short = float(f"{start:.6g}")
        if np.array_equal(roc.confusion(short).matrix, roc.confusion(start).matrix):
            start = short  # as summaries print it, since no row lies between the two
        shares = np.linspace(0, 1, 21)
        sides = (side.values for side in (roc.negatives, roc.positives))
        typical = np.concatenate([v[(shares * (len(v) - 1)).astype(np.intp)] for v in sides])
        near_ends = [float(f"{p:.2g}") for p in typical if p < 0.01]
        near_ends += [round(1 - float(f"{1 - p:.2g}"), 12) for p in typical if p > 0.99]
        cuts = np.unique([*np.arange(101) / 100, *near_ends, start])
        stops = [_stop(row) for row in roc.thresholds(cuts).iter_rows(named=True)]
        points = (
            f"{100 * x:.1f},{100 - 100 * y:.1f}" for x, y in zip(*roc_points(roc), strict=True)
        )
        negative, positive = map(label_text, roc.classes)
        curve = " ".join(dict.fromkeys(points))
        return cls(negative, positive, stops, int(cuts.searchsorted(start)), curve)

    @property
    def rows(self) -> list[list[str]]:
        """The stops without their keys."""
        return [list(stop.values()) for stop in self.stops]

    @property
    def rates(self) -> list[tuple[str, str, str]]:
        """Each rate's key, name and meaning."""
        return [(k, name, words.format(self.negative, self.positive)) for k, name, words in _RATES]


def _stop(row: dict[str, Any]) -> dict[str, str]:
    return {
        "threshold": label_text(row["threshold"]),  # every digit, so that it can be used again
        **{key: amount(row[key]) for key in _COUNTS},
        **{key: percent(row[key]) for key, _, _ in _RATES},
        "x": f"{100 * row['false_positive_rate']:.2f}",
        "y": f"{100 - 100 * row['sensitivity']:.2f}",
    }
