"""A fitted quantile regression, for one quantile or several, and what users see of several."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from betahat.base import tolerances
from betahat.base.arrays import Array, Bools, Floats
from betahat.base.display import Grid, frame, number
from betahat.base.errors import BetahatError, counted, listing, quoted, warn
from betahat.base.soundness import require
from betahat.design import Block, Scorer, Unseen
from betahat.families.loss import Scores
from betahat.results.back_transform import InOriginalUnits, PredictionScale, on_scale
from betahat.results.fit import Fit, as_fit
from betahat.results.linear_fits import CoefficientFit
from betahat.results.linear_model import LinearModel
from betahat.results.model import Columns, Model
from betahat.results.parts import Part


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class QuantileModel(LinearModel):
    """A linear model of one quantile; see `quantile`."""

    pinball: float  # the mean loss
    is_unique: bool
    rounding: float  # a residual within this is zero
    slope_on_fit: float  # what such a row adds to the estimating equations, so that they balance

    @property
    def title(self) -> str:
        return "Quantile regression"

    @property
    def tau(self) -> float:
        return float(self.options["tau"])

    @property
    def dispersion(self) -> float:
        return self.wald.scale if self.parts.wald else np.nan

    def require_sound(self) -> None:
        super().require_sound()
        require(0 < self.tau < 1, "tau is not between 0 and 1")

    def assumptions(self) -> dict[str, object]:
        return super().assumptions() | {"quantiles": self.tau}

    def scores_of(self, residuals: Floats, block: Block) -> Scores:
        """Return each row's term of the estimating equations, given its residual."""
        is_on_fit = np.abs(residuals) <= self.rounding
        slopes = np.where(is_on_fit, self.slope_on_fit, self.tau - (residuals < 0))
        weights = block.ones if block.weights is None else block.weights
        return Scores(weights * slopes, information=weights)

    def scores(self, block: Block) -> Scores:
        return self.scores_of(self.residuals(block), block)

    def statistics(self) -> dict[str, Any]:
        own = {"df_residual": self.df_residual, "pinball": self.pinball}
        return {"tau": self.tau} | super().statistics() | own | {"is_unique": self.is_unique}

    def facts(self) -> list[tuple[str, str]]:
        return [("Quantile", f"{self.tau:g}"), *super().facts()]

    def closing(self) -> list[tuple[str, str]]:
        return [("Pinball loss", number(self.pinball))]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SeveralQuantiles(Model):
    """A model for each of several quantiles, from the lowest."""

    members: tuple[QuantileModel, ...]

    @property
    def title(self) -> str:
        return self.members[0].title

    def require(self, verb: str, *parts: Part, way_out: str | None = None) -> None:
        raise BetahatError(
            f"{verb} is for one quantile, and this fit has several. Pick one, as in "
            f"fits[{self.members[0].tau:g}]."
        )

    def require_sound(self) -> None:
        super().require_sound()
        require(bool(self.members), "it has no quantiles")
        for member in self.members:
            require(member.terms == self.terms, "its fits have other terms")
            require(member.nobs == self.nobs, "its fits are of other rows")

    def score(self, block: Block) -> Floats:
        return np.vstack([member.score(block) for member in self.members])

    def scorer(self, unseen: Unseen = None) -> Scorer:
        return super().scorer(unseen)._replace(size=len(self.members))

    def row_columns(self) -> list[Columns]:
        return [Columns([f"fitted_{member.tau:.15g}" for member in self.members], self.score)]

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        each = [member.tidy_columns(level) for member in self.members]
        taus = np.repeat([member.tau for member in self.members], len(self.terms))
        stacked = {name: np.concatenate([own[name] for own in each]) for name in each[0]}
        return {"tau": taus} | stacked | {"term": self.terms * len(each)}

    def facts(self) -> list[tuple[str, str]]:
        shared = [fact for member in self.members for fact in member.facts()[1:]]
        return list(dict.fromkeys(shared))

    def other_tables(self) -> dict[str, dict[str, Any]]:
        each = [member.statistics() for member in self.members]
        return {"quantiles": {name: [own[name] for own in each] for name in each[0]}}

    def grids(self) -> list[Grid]:
        return [
            Grid(grid.columns, f"Quantile {member.tau:g}, pinball loss {number(member.pinball)}")
            if place == 0
            else grid
            for member in self.members
            for place, grid in enumerate(member.grids())
        ]


def crossed(fitted: Floats, rounding: float) -> Bools:
    """Mark the rows in which (quantiles, rows) predictions are out of order."""
    slack = rounding + tolerances.QUANTILE_JITTER * np.abs(fitted[1:])
    return np.asarray((np.diff(fitted, axis=0) < -slack).any(axis=0))


def warn_of_crossing(n_rows: float) -> list[str]:
    """Say in how many rows the quantiles cross, if in any."""
    message = (
        f"The fitted quantiles cross in {counted(n_rows, 'row')}: a lower one is above a higher. "
        "Few such rows are usual at the edge of the data; many call for curves or interactions."
    )
    return warn(message, kind="crossing") if n_rows else []


class QuantileFits(Fit):
    """A fit for each of several quantiles.

    ``fits[0.5]`` is one quantile's ordinary fit, and iteration gives the quantiles in order.
    `tidy` and `glance` start with the column `tau`.
    """

    _model: SeveralQuantiles

    @property
    def tau(self) -> list[float]:
        """The quantiles, from the lowest."""
        return [member.tau for member in self._model.members]

    @property
    def coef(self) -> Floats:
        """The estimates, as (quantiles, terms)."""
        return np.array([member.coef for member in self._model.members])

    @property
    def std_error(self) -> Floats:
        """The standard errors of `coef`."""
        return np.array([self[tau].std_error for tau in self])

    def glance(self) -> Any:
        """Return a Polars frame with a row of statistics for each quantile."""
        return frame(self._model.other_tables()["quantiles"])

    def predict(
        self, data: object, *, scale: PredictionScale = "response", unseen: Unseen = None
    ) -> Array:
        """Predict each quantile for each row, as (rows, quantiles), warning of any that cross."""
        members = self._model.members
        original = members[0] if scale == "link" else on_scale(members[0], scale)
        fitted = self._model.scorer(unseen).run(data)
        warn_of_crossing(int(crossed(fitted, max(own.rounding for own in members)).sum()))
        return (original.mean_of(fitted) if isinstance(original, InOriginalUnits) else fitted).T

    def residuals(self, data: object, *, unseen: Unseen = None) -> Floats:
        """Return each row's response less each quantile, as (rows, quantiles)."""
        return np.column_stack([self[tau].residuals(data, unseen=unseen) for tau in self])

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name not in self._statistics:
            tau = self.tau[0]
            if name in dir(self[tau]):
                raise AttributeError(
                    f"{name} is for one quantile. Pick one, as in fits[{tau!r}].{name}.", name=None
                )
        return super().__getattr__(name)

    def __iter__(self) -> Iterator[float]:  # type: ignore[override]
        return iter(self.tau)

    def __getitem__(self, tau: float) -> CoefficientFit:  # type: ignore[override]
        for member in self._model.members:
            if isinstance(tau, float) and abs(member.tau - tau) < 1e-15:
                return CoefficientFit(member)
        raise BetahatError(
            f"There is no quantile {quoted(tau)}. The quantiles are {listing(self.tau)}."
        )


as_fit.register(SeveralQuantiles, QuantileFits)
