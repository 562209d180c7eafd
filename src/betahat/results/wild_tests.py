"""Which fits the wild cluster bootstrap applies to, and its table of single tests."""

from dataclasses import dataclass

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, counted, require_count, require_share
from betahat.results.linear_model import LinearModel
from betahat.vcov.wild_bootstrap import WildBootstrap

_FEWEST_REPLICATES = 19  # with fewer, nothing is rejected at 5%
_FEWEST_CLUSTERS = 5  # with fewer, there are only 648 distinct statistics


def wild_obstacle(model: LinearModel) -> str | None:
    """Say why the wild cluster bootstrap does not apply to a model, if it does not."""
    clusters = model.design.roles.clusters
    if not model.is_least_squares:
        return (
            f"redraws the residuals of ols, but this fit is from {model.name}. Use ols, or "
            "bh.bootstrap, which resamples clusters."
        )
    if model.design.roles.is_survey:
        return (
            "does not follow a survey's design. Use the fit's own test; or if there are no strata, "
            "refit with weights= in place of sampling_weights=, which gives the same estimates."
        )
    if not clusters:
        return "needs clusters. Refit with cluster=."
    if len(clusters) > 1:
        return "takes one column of clusters. Refit with the one that has the fewest."
    return None


def wild_bootstrap(
    model: LinearModel, replicates: int, rng: int | np.random.Generator | None
) -> WildBootstrap:
    """Set up the draws, or refuse."""
    require_count("replicates", replicates, _FEWEST_REPLICATES, limits.REPLICATES)
    if not (rng is None or isinstance(rng, np.random.Generator)):
        require_count("rng", rng, 0, 2**128)
    if obstacle := wild_obstacle(model):
        raise BetahatError(f"The wild cluster bootstrap {obstacle}")
    if model.wald.df + 1 > limits.WILD_CLUSTERS:
        raise BetahatError(
            f"The wild cluster bootstrap takes up to {limits.WILD_CLUSTERS:,} clusters, and this "
            f"fit has {model.wald.df + 1:,.0f}. If few of them inform a term, use vcov='HC3'."
        )
    if (sums := model.parts.cluster_products) is None:
        raise BetahatError(
            "This fit lacks the clusters' sums that the wild bootstrap needs. If it was loaded "
            "from a file, fit it again: files leave them out, as they can reveal rows. Otherwise "
            f"it is past the limit of {limits.WILD_COLUMNS} columns, or of {limits.WILD_VALUES:,} "
            "sums of columns and of fixed effects that cross clusters: use fewer of those, and "
            "absorb any factor that is nested in the clusters."
        )
    seed = int(np.random.default_rng(rng).integers(2**63))
    return WildBootstrap(sums, model.wald, int(replicates), seed)


@dataclass(frozen=True, eq=False)
class WildTests:
    """The bootstrap of each hypothesis alone."""

    draws: WildBootstrap
    contrasts: Floats
    estimate: Floats  # NaN where there is no test
    notes: tuple[str, ...]

    @classmethod
    def of(
        cls,
        model: LinearModel,
        draws: WildBootstrap,
        contrasts: Floats,
        estimate: Floats,
        std_error: Floats,
    ) -> "WildTests":
        """Describe the tests of some contrasts of the working coefficients."""
        notes = []
        if model.options.get("vcov") == "HC3":
            notes.append("The bootstrap compares statistics with HC1 errors, not the jackknife's.")
        if model.wald.df + 1 < _FEWEST_CLUSTERS:
            notes.append("With under five clusters, even the bootstrap's p-values are rough.")
        return cls(draws, contrasts, np.where(std_error > 0, estimate, np.nan), tuple(notes))

    @property
    def description(self) -> str:
        """The method, in words."""
        return f"wild cluster, restricted, Webb's weights, {counted(self.draws.replicates, 'draw')}"

    def columns(self, level: float) -> dict[str, Floats]:
        """Return p-values, and the intervals of values that the test would not reject."""
        require_share("level", level)
        found = np.full((3, len(self.estimate)), np.nan)
        for place in np.flatnonzero(~np.isnan(self.estimate)):
            estimate = self.estimate[place]
            tests, error = self.draws.single_tests(self.contrasts[place])
            ends = (estimate - error * tests.farthest(level, sign) for sign in (1, -1))
            found[:, place] = tests.p_value(estimate / error), *ends
        return dict(zip(("p_value", "conf_low", "conf_high"), found, strict=True))
