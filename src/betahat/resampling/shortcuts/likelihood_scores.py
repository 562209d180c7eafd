"""Score the models a term away from one that was fitted by maximum likelihood."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from betahat.base import tolerances, tuning
from betahat.base.arrays import Bools, Floats
from betahat.base.errors import ConvergenceError, collecting_warnings
from betahat.base.progress import track
from betahat.design import Rows
from betahat.design.subsets import with_terms
from betahat.resampling.interfaces import Refit, Score, Subset, no_likelihood
from betahat.resampling.shortcuts.submodels import SubmodelFit, Submodels, can_start_from
from betahat.resampling.shortcuts.subset_scores import coded, keeps_its_columns
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.results.model import has_classes
from betahat.results.null_and_saturated import log_likelihood_by_deviance, mean_copies


class LikelihoodScorer:
    """A `SubsetScorer` that fits the subsets. One that provably cannot win gets its lower bound."""

    def __init__(self, rows: Rows, refit: Refit, penalty: float) -> None:
        self._rows, self._refit, self._penalty = rows, refit, penalty
        self._fitted = lru_cache(maxsize=tuning.SELECTION_FITS_KEPT)(self._fit)
        self._are_nested = keeps_its_columns(rows.design)
        self._submodels: Submodels | None = None
        self._log_likelihood: Callable[[float], float] = float
        self._copies = 0.0  # which divides each likelihood; learned from the first fit
        self._peaks: dict[Subset, SubmodelFit] = {}  # of the subsets last scored
        # For each change of terms, the last subset that it led to, and its deviance.
        self._last: dict[Subset, tuple[Subset, float]] = {}

    def __call__(self, current: Subset, subsets: Sequence[Subset]) -> list[Score]:
        scores = self._near(current, subsets)
        left = [subset for subset in subsets if subset not in scores]
        scores |= {own: self._refitted(own) for own in track(left, len(left), "Trying terms")}
        return [scores[subset] for subset in subsets]

    def _near(self, current: Subset, subsets: Sequence[Subset]) -> dict[Subset, Score]:
        """Score the subsets that need no refit."""
        base = self._peaks.get(current) or self._start(current)
        if base is None or (submodels := self._submodels) is None:
            return {}
        others = [subset for subset in subsets if subset != current]
        places = [submodels.places(sorted(subset)) for subset in others]
        hessian, steps = submodels.steps_from(base, places)
        floors = self._floors(current, others)
        if _has_bounds(submodels.model):
            drops = np.array([subset < current for subset in others])
            changes = least_changes(self._rows, hessian, np.nan_to_num(steps), drops)
            floors = np.maximum(floors, base.deviance + changes)
        floors[np.isnan(steps).any(axis=1)] = -np.inf  # their ranks are not known
        bounds = [self._score(floor, len(own)) for floor, own in zip(floors, places, strict=True)]
        least = np.array([score.criterion(self._penalty) for score in bounds])
        scores = dict(zip(others, bounds, strict=True))
        scores[current], self._peaks = self._score(base.deviance, len(base.places)), {current: base}
        # The likeliest to win is always solved, and first, since its score rules out many others.
        extra = np.array([len(own) - len(base.places) for own in places])
        squares = np.einsum("ij,ij->i", steps @ hessian, steps) / submodels.model.dispersion
        order = np.argsort(self._penalty * extra - np.sign(extra) * squares)
        best = np.inf
        for tried in (order[:1], order[1:]):
            tried = tried[~(least[tried] > best + tolerances.CRITERION_BOUND_SLACK)]
            starts = base.parameters + steps[tried]
            peaks = submodels.peaks([places[k] for k in tried], starts, hessian)
            for subset, peak in zip([others[k] for k in tried], peaks, strict=True):
                if peak is None:
                    del scores[subset]
                    continue
                self._peaks[subset], self._last[subset ^ current] = peak, (subset, peak.deviance)
                scores[subset] = self._score(peak.deviance, len(peak.places))
                best = min(best, *(scores[k].criterion(self._penalty) for k in (current, subset)))
        return scores

    def _floors(self, current: Subset, others: Sequence[Subset]) -> Floats:
        """No model fits better than a larger one that was tried before."""
        earlier = ((own, *self._last.get(own ^ current, (own, -np.inf))) for own in others)
        return np.array([found if own <= larger else -np.inf for own, larger, found in earlier])

    def _start(self, subset: Subset) -> SubmodelFit | None:
        model = self._fitted(subset)
        if model is None or not (self._are_nested and can_start_from(model)):
            return None
        if self._submodels is None:
            self._submodels = Submodels.of(self._rows, model)
            self._log_likelihood = log_likelihood_by_deviance(self._rows, model)
        return self._submodels.peak_of(model, sorted(subset)) if self._submodels else None

    def _score(self, deviance: float, rank: int) -> Score:
        assert self._submodels is not None
        misfit = -2 * self._log_likelihood(deviance) / self._copies if deviance >= 0 else -np.inf
        return Score(deviance, rank, misfit, _separates(self._submodels.model, deviance))

    def _refitted(self, subset: Subset) -> Score:
        if (model := self._fitted(subset)) is None:
            design = self._rows.design
            return Score(np.nan, with_terms(design, coded(design, subset)).width, np.nan)
        # With no residuals, an estimated dispersion is zero and the likelihood has no bound.
        misfit = -2 * model.mle.log_likelihood / self._copies if model.dispersion > 0 else np.nan
        return Score(model.deviance, model.rank, misfit, _separates(model, model.deviance))

    def _fit(self, subset: Subset) -> LinearModel | None:
        design = with_terms(self._rows.design, coded(self._rows.design, subset))
        try:
            with collecting_warnings():
                model = self._refit(replace(self._rows, design=design))
        except ConvergenceError:
            return None
        if has_coefficients(model) and model.has("mle") and not np.isnan(model.mle.log_likelihood):
            self._copies = self._copies or mean_copies(self._rows, model)
            return model
        raise no_likelihood("sampling weights" if model.has_sampling_weights else model.title)


def _separates(model: LinearModel, deviance: float) -> bool:
    return has_classes(model) and deviance < tolerances.CRITERION_BOUND_SLACK


@dataclass(frozen=True, eq=False)
class _Largest:
    values: Floats

    def merge(self, other: "_Largest") -> "_Largest":
        return _Largest(np.maximum(self.values, other.values))


def _has_bounds(model: LinearModel) -> bool:
    """Whether `least_changes` holds for a model's family and link."""
    return (
        model.has("family")
        and model.family.name in ("binomial", "poisson")
        and model.family.is_canonical
    )


def least_changes(rows: Rows, hessian: Floats, steps: Floats, drops: Bools) -> Floats:
    """Return a floor for the change in deviance, given steps from a maximum; -inf where none is.

    Let a step have squared length Q under the Hessian (the score or Wald statistic), and move no
    row's linear predictor by more than m. The means that it predicts to first order satisfy the
    other model's normal equations, so duality gives: adding a term lowers the deviance by at most
    Q / (1 − m), and dropping one raises it by at least Q / (1 + m).
    """
    squares = np.einsum("ij,ij->i", steps @ hessian, steps)
    held = rows.reserve(len(steps))
    reach = held.reduce(lambda block: _Largest(np.abs(block.dot(steps)).max(axis=1))).values
    signs = np.where(drops, 1.0, -1.0)
    room = 1 + signs * reach
    return np.where(room > 0, signs * squares / np.where(room > 0, room, 1.0), -np.inf)
