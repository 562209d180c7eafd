"""The restricted wild cluster bootstrap of least squares, computed from the clusters' sums.

A draw multiplies each cluster's residuals under the hypothesis by one of Webb's six weights. Its
estimates and scores are linear in those weights, so nothing is refitted. They are linear in the
hypothesised value too, so one set of draws tests every value, which gives the interval.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from betahat.base import tuning
from betahat.base.arrays import Floats
from betahat.vcov.cluster_products import ClusterProducts
from betahat.vcov.wald import Wald

_WEBB = np.outer([-1, 1], np.sqrt([0.5, 1, 1.5])).ravel()
_TIE = 1e-8  # statistics that differ by less than this share are equal
_LEAST_SHARE = 1e-10  # of a crossing effect's weight; with less left, the others repeat it
# The t statistics between which an interval's ends are sought. Past the last there is no end.
_TRIAL_STATISTICS = np.r_[np.arange(0, 8, 0.125), np.geomspace(8, 1e4, 64)]


class SingleTests(NamedTuple):
    """The draws' squared t statistics for one contrast, as functions of the observed t."""

    estimates: Floats  # (2, draws): a line in the observed t
    variances: Floats  # (3, draws): a parabola in it

    def p_value(self, statistic: float) -> float:
        """Return the p-value of the value that lies so many errors below the estimate."""
        powers = statistic ** np.arange(3.0)
        return _p_value((powers[:2] @ self.estimates) ** 2, statistic**2 * powers @ self.variances)

    def farthest(self, level: float, sign: int) -> float:
        """Return the largest t statistic of this sign that is not rejected at 1 − `level`."""

        def is_kept(size: float) -> bool:
            return self.p_value(sign * size) > (1 - level) * (1 + _TIE)

        # The p-value need not fall steadily, so the search comes in from outside.
        high = np.inf
        for low in _TRIAL_STATISTICS[::-1]:
            if is_kept(low):
                break
            high = low
        while np.isfinite(high) and low < (middle := (low + high) / 2) < high:
            low, high = (middle, high) if is_kept(middle) else (low, middle)
        return float(sign * high)


@dataclass(frozen=True, eq=False)
class WildBootstrap:
    """One set of draws, for any hypotheses about a fit's working coefficients."""

    sums: ClusterProducts
    wald: Wald
    replicates: int
    seed: int

    def p_value(self, contrasts: Floats, departures: Floats) -> float:
        """Test jointly that `contrasts` differ from their estimates by `departures`."""
        axes, triangle = self.wald.orthogonalize(contrasts)
        departures = np.asarray(np.linalg.solve(triangle.T, departures / self.sums.unit), float)
        directions = self.wald.inverse @ axes
        observed = _wald_statistics(departures, self.sums.scores @ directions)
        shift = np.linalg.solve(axes.T @ directions, departures)
        draws = self._draws(directions, np.append(1.0, shift)[None])
        found = [_wald_statistics(estimates[0], scores[0]) for estimates, scores in draws]
        return _p_value(np.concatenate(found), observed)

    def single_tests(self, contrast: Floats) -> tuple[SingleTests, float]:
        """Return the tests of one contrast, and the standard error that their t statistics use."""
        contrast = contrast / (size := np.abs(contrast).max())
        direction = self.wald.inverse @ contrast[:, None]
        error = float(np.linalg.norm(self.sums.scores @ direction))
        mixes = np.diag([1.0, error / (contrast @ direction).item()]) / error
        lines, parabolas = [], []
        for estimates, scores in self._draws(direction, mixes):
            products = np.einsum("idgq,jdgq->ijd", scores, scores)
            lines.append(estimates[..., 0])
            parabolas.append(np.array([products[0, 0], 2 * products[0, 1], products[1, 1]]))
        return SingleTests(np.hstack(lines), np.hstack(parabolas)), error * size * self.sums.unit

    def _draws(self, directions: Floats, mixes: Floats) -> Iterator[tuple[Floats, Floats]]:
        """Yield (mixes, draws, q) estimates, and their (mixes, draws, clusters, q) scores.

        Rows' columns X times the (columns, q) `directions` are their weights in the estimates. A
        row of `mixes` combines the fit's residuals and those q columns into residuals to redraw.
        """
        sums, n_clusters = self.sums, len(self.sums.scores)
        along = sums.products @ directions
        by_level = sums.by_level[..., :-1] @ directions
        scores = np.dstack([sums.scores, along]) @ mixes.T
        level_scores = np.dstack([sums.by_level[..., -1], by_level]) @ mixes.T
        # How each cluster's residuals move the coefficients and effects, and so all the scores.
        moves = np.hstack(
            [self.wald.inverse_information @ scores, self._level_inverse @ level_scores]
        ).transpose(2, 0, 1)
        slopes = np.hstack([along, by_level]).transpose(1, 0, 2).reshape(moves.shape[2], -1)
        shares = scores.transpose(2, 0, 1) @ directions
        rng = np.random.default_rng(self.seed)
        step = max(1, tuning.WILD_DRAW_VALUES // shares.size)
        direct = moves @ slopes if len(slopes) > n_clusters else None
        for start in range(0, self.replicates, step):
            uniforms = rng.random((min(step, self.replicates - start), n_clusters))
            weights = _WEBB[(uniforms * len(_WEBB)).astype(np.intp)]
            drawn = weights[:, :, None] * shares[:, None]
            refitted = weights @ moves @ slopes if direct is None else weights @ direct
            yield weights @ shares, drawn - refitted.reshape(drawn.shape)

    @cached_property
    def _level_inverse(self) -> Floats:
        weights = self.sums.level_weights
        scales = 1 / np.sqrt(np.where(weights > 0, weights, np.inf))
        values, vectors = np.linalg.eigh(self.sums.level_products * np.outer(scales, scales))
        kept = values > _LEAST_SHARE
        root = vectors[:, kept] / np.sqrt(values[kept]) * scales[:, None]
        return np.asarray(root @ root.T)


def _wald_statistics(estimates: Floats, scores: Floats) -> Floats:
    """Return Wald's statistic of (..., q) estimates, from their (..., clusters, q) scores."""
    values, vectors = np.linalg.eigh(scores.mT @ scores)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(
            ((estimates[..., None, :] @ vectors)[..., 0, :] ** 2 / abs(values)).sum(-1)
        )


def _p_value(drawn: Floats, observed: Floats) -> float:
    """Count the sample among the draws. Those with one weight for all clusters tie with it."""
    n_below = np.count_nonzero(drawn < observed * (1 - _TIE))
    return float((1 + len(drawn) - n_below) / (1 + len(drawn)))
