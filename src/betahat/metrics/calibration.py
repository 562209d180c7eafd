"""Whether events happen as often as their probabilities say."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Array, Bools, Floats
from betahat.base.display import Displayed, Grid, Summary, frame, number
from betahat.base.errors import require_choice, require_count
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.metrics.arithmetic import RowWeights, normal_margin, ratio
from betahat.metrics.inputs import mark_positive, read_inputs
from betahat.metrics.losses import require_probabilities
from betahat.metrics.ranking import SortedScores

if TYPE_CHECKING:
    import polars as pl


class BinSums(NamedTuple):
    """Each bin's rows, events and probability, all weighted. They merge element by element."""

    rows: Floats
    events: Floats
    expected: Floats
    nobs: Floats  # the rows, whatever their weights
    squared_weights: Floats


def equal_edges(bins: int = 10) -> Floats:
    """Return the edges of equally wide bins from 0 to 1."""
    return np.arange(bins + 1) / bins


def bin_sums(events: Bools, probability: Array, edges: Floats, weights: RowWeights) -> BinSums:
    """Sum rows by bin. A bin includes its upper edge, and the first its lower edge too."""
    bins = np.searchsorted(edges[1:-1], probability)
    total = np.ones(len(bins)) if weights.total is None else weights.total
    sampling = 1.0 if weights.sampling is None else weights.sampling
    columns = total, total * events, total * probability, total / sampling, total * sampling
    return BinSums(*(np.bincount(bins, x, len(edges) - 1).astype(np.float64) for x in columns))


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Displayed):
    """Predicted probabilities beside observed rates, by bin."""

    sums: BinSums
    edges: Floats
    positive: Label
    notes: tuple[str, ...] = ()

    @classmethod
    def of_scores(
        cls, negatives: SortedScores, positives: SortedScores, edges: Floats, positive: Label
    ) -> "Calibration":
        """Bin the probabilities that a ROC curve holds."""
        low, high = (
            bin_sums(np.full(len(side.values), is_event), side.values, edges, side.weights)
            for is_event, side in ((False, negatives), (True, positives))
        )
        return cls(BinSums(*map(np.add, low, high)), edges, positive)

    @property
    def expected_error(self) -> float:
        """The mean gap between predicted and observed, with bins weighted by their rows."""
        rows, events, expected, *_ = self.sums
        return float(ratio(np.abs(events - expected).sum(), rows.sum()))

    def table(self, level: float = 0.95) -> "pl.DataFrame":
        """Return a row for each bin that has rows, with Wilson's interval for `observed`."""
        return frame(self._table(level))

    def summary(self) -> Summary:
        """Describe the bins."""
        facts = [
            ("Rows", f"{self.sums.nobs.sum():,.0f}"),
            ("Positive class", label_text(self.positive)),
        ]
        closing = [("Expected calibration error", number(self.expected_error, 4))]
        return Summary("Calibration", facts, [Grid(self._table(0.95))], closing, self.notes)

    def _table(self, level: float) -> dict[str, Any]:
        used = self.sums.rows > 0
        rows, events, expected, nobs, squared_weights = (sums[used] for sums in self.sums)
        # With unequal weights, the interval uses Kish's effective sample size.
        rows, events, expected = np.array([rows, events, expected]) * (rows / squared_weights)
        z = normal_margin(level)
        centre = events + z**2 / 2
        margin = z * np.sqrt(events * (rows - events) / rows + z**2 / 4)
        return {
            "bin_low": self.edges[:-1][used],
            "bin_high": self.edges[1:][used],
            "n": np.rint(nobs).astype(np.int64),
            "predicted": expected / rows,
            "observed": events / rows,
            "conf_low": np.where(events > 0, (centre - margin) / (rows + z**2), 0.0),
            "conf_high": np.where(events < rows, (centre + margin) / (rows + z**2), 1.0),
        }


@checks_keywords
def calibration(
    truth: object,
    probability: object,
    *,
    bins: int = 10,
    equal: str = "width",
    positive: Label | None = None,
    classes: object = None,
    counts: object = None,
    weights: object = None,
) -> Calibration:
    """Compare the positive class's predicted probability with its observed rate, in bins.

    Parameters
    ----------
    truth, probability, positive, classes, counts, weights
        As in `log_loss`.
    bins : int
    equal : "width" or "rows"
        What the bins share. Equal numbers of rows suit a rare event; ties stay in one bin.

    Examples
    --------
    >>> calibration([0, 0, 1, 1], [0.2, 0.7, 0.8, 0.9], bins=2).table()["n"].to_list()
    [1, 3]
    """
    require_count("bins", bins, most=limits.METRIC_BINS)
    require_choice("equal", equal, ("width", "rows"))
    rows = read_inputs(counts, weights, truth=truth, probability=probability)
    require_probabilities(rows.numbers("probability", matrix=True))
    events, names = mark_positive(rows.labels("truth"), positive)
    values = rows.scores_for("probability", names[1], classes)
    edges = equal_edges(bins)
    if equal == "rows":
        inner = edges[1:-1]
        inner[:] = np.quantile(values, inner, method="inverted_cdf", weights=rows.weights.total)
    return Calibration(bin_sums(events, values, edges, rows.weights), edges, names[1], rows.notes)
