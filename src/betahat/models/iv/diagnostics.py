"""The tests that go with two-stage least squares, each under the fit's own kind of errors."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import linalg, special

from betahat.base import tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import collecting_warnings
from betahat.linalg.inverse import Inverse
from betahat.results.construction import one_equation
from betahat.results.linear_model import LinearModel
from betahat.results.parts import Parts
from betahat.results.sandwich_errors import with_errors
from betahat.solvers.two_stage import Regression, TwoStage, residual_scores
from betahat.vcov.anderson_rubin import AndersonRubin
from betahat.vcov.wald import Wald, wald_statistic


class Test(NamedTuple):
    """An F test, or a chi-squared test if `df_denominator` is infinite."""

    statistic: float
    df: int
    df_denominator: float
    p_value: float


class FirstStage(NamedTuple):
    """How well the instruments explain one endogenous column."""

    term: str
    test: Test
    partial_r_squared: float
    conditional: float  # Sanderson and Windmeijer's F, given the other endogenous columns


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """The auxiliary regressions of a fit."""

    model: LinearModel
    solved: TwoStage

    def first_stages(self) -> tuple[FirstStage, ...]:
        """Test the instruments in the regression of each endogenous column."""
        axes, estimated = self.solved.axes, self.solved.estimated
        explained = axes.coordinates[axes.start : axes.stop]
        found = []
        for column in estimated:
            outcome, others = np.eye(len(axes.places))[column], estimated[estimated != column]
            test = conditional = self._strength(outcome, len(explained))
            if len(others):  # take out their two-stage fit to this one
                outcome[others] = -np.linalg.lstsq(explained[:, others], explained[:, column])[0]
                conditional = self._strength(outcome, len(explained) - len(others))
            squares = axes.coordinates[axes.start :, column] ** 2
            share = float(squares[: len(explained)].sum() / squares.sum())
            name = axes.rows.design.names[axes.places[column]]
            found.append(FirstStage(name, test, share, conditional.statistic))
        return tuple(found)

    def endogeneity(self) -> Test | None:
        """Test whether the first stages' residuals add to least squares (Wu and Hausman)."""
        axes, estimated = self.solved.axes, self.solved.estimated
        if not (n_tested := axes.span.basis.rank - axes.stop):
            return None
        frame = linalg.block_diag(self.solved.directions, np.eye(n_tested))
        points = frame.T @ axes.coordinates[axes.start : -1, estimated]
        response = np.eye(len(axes.places))[-1]
        regression = axes.regress(response, frame @ np.linalg.qr(points, "complete")[0])
        return self._test(regression, np.eye(len(regression.coef))[-n_tested:], n_tested)

    def overidentification(self) -> Test | None:
        """Test whether the instruments explain the residuals, as valid ones would not."""
        axes, directions = self.solved.axes, self.solved.directions
        if not (df := directions.shape[0] - directions.shape[1]):
            return None
        regression = axes.regress(self.solved.outcome)
        if self.model.wald.is_classical and self._df_residual(regression) > 0:  # Sargan's
            explained = axes.coordinates[axes.start : axes.stop] @ self.solved.outcome
            statistic = float(self.model.nobs * (explained @ explained) / self.solved.second.rss)
            return Test(statistic, df, np.inf, float(special.chdtrc(df, statistic)))
        unused = np.linalg.qr(directions, "complete")[0][:, -df:]
        return self._test(regression, unused.T @ self._along_instruments, df)

    def anderson_rubin(self) -> AndersonRubin | None:
        """Set up the test of the one endogenous coefficient; None if the errors do not allow it."""
        axes, residual = self.solved.axes, self.solved.outcome
        (column,) = self.solved.estimated
        regressor = -np.eye(len(axes.places))[column]
        unit = float(np.sqrt(axes.regress(residual).rss / axes.regress(regressor).rss))
        outcomes, contrasts = np.array([residual, unit * regressor]), self._along_instruments
        estimates = outcomes @ axes.coordinates[axes.start : axes.stop].T
        df = len(contrasts)
        if self.model.wald.is_classical:  # the covariance is spherical, so a plane will do
            plane, triangle = np.linalg.qr(estimates.T)
            estimates, contrasts = triangle.T, plane.T @ contrasts
        mixes = np.array([[1, 0], [0, 1], [1, 1], [1, -1]]) @ outcomes
        walds = [self._fitted(axes.regress(outcome)).wald for outcome in mixes]
        constant, square, above, below = (contrasts @ own.covariance @ contrasts.T for own in walds)
        covariances, scale = np.array([constant, (above - below) / 2, square]), constant.trace()
        found = AndersonRubin(
            int(self.solved.basis.kept[-1]),
            float(-residual[column]),
            unit,
            estimates / np.sqrt(scale),
            covariances / scale,
            df,
            float(walds[0].df_denominator(df)),
            float(walds[0].divisor(df)),
        )
        return found if np.isfinite(found.test(0.0)).all() else None

    @property
    def _along_instruments(self) -> Floats:
        """Contrasts that give a regression's coordinates along the instruments' axes."""
        axes = self.solved.axes
        own = axes.units[axes.start : axes.stop, axes.start : axes.stop]
        return np.pad(linalg.solve_triangular(own, np.eye(len(own))), ((0, 0), (axes.start, 0)))

    def _strength(self, outcome: Floats, df: int) -> Test:
        axes = self.solved.axes
        regression = axes.regress(outcome)
        length = np.linalg.norm(axes.coordinates[axes.start :] @ outcome)
        if (
            np.sqrt(regression.rss) <= tolerances.INSTRUMENT_ROUNDING * length
            and self._df_residual(regression) > 0
        ):
            return Test(np.inf, df, float(self._fitted(regression).wald.df_denominator(df)), 0.0)
        return self._test(regression, self._along_instruments, df)

    def _test(self, regression: Regression, contrasts: Floats, df: int) -> Test:
        fitted = self._fitted(regression)
        wald, chi_squared = fitted.wald, np.nan
        if wald.is_finite and not fitted.covariance.is_untestable_jointly(contrasts):
            covariance = contrasts @ wald.covariance @ contrasts.T
            chi_squared = wald_statistic(contrasts @ regression.coef, covariance)
        statistic, p_value = wald.test(chi_squared, df)
        return Test(statistic, df, float(wald.df_denominator(df)), p_value)

    def _df_residual(self, regression: Regression) -> float:
        return self.model.df_residual + self.model.rank - regression.columns.rank

    def _fitted(self, regression: Regression) -> LinearModel:
        """Give a regression the fit's kind of errors."""
        model, axes, columns = self.model, self.solved.axes, regression.columns
        df = self._df_residual(regression)
        variance, zeros = regression.rss / df if df > 0 else np.nan, np.zeros(columns.width)
        auxiliary = _Auxiliary(
            name=model.name,
            design=axes.rows.design,
            census=model.census,
            options=model.options,
            notes=(),
            **one_equation(columns, zeros, zeros),
            parts=Parts(
                wald=Wald.scaled(Inverse(regression.inverse), df, variance), effects=model.effects
            ),
        )
        with collecting_warnings():  # the fit's own errors have said what there is to say
            return with_errors(auxiliary, axes.shown(axes.rows, regression), residual_scores)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Auxiliary(LinearModel):
    """A regression of which only the errors are wanted."""

    @property
    def dispersion(self) -> float:
        return self.wald.scale
