"""A fit by two-stage least squares, and what users see of it."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base.display import Grid, Summary, described_test, frame, number
from betahat.base.errors import listing
from betahat.base.soundness import require
from betahat.design import Block
from betahat.families.loss import Scores
from betahat.models.iv.diagnostics import FirstStage, Test
from betahat.results.fit import as_fit
from betahat.results.hypotheses import read_hypotheses
from betahat.results.linear_fits import CoefficientFit
from betahat.results.linear_model import LinearModel
from betahat.results.wald_tests import WaldTest
from betahat.vcov.anderson_rubin import AndersonRubin

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class InstrumentalModel(LinearModel):
    """A linear model fitted by two-stage least squares; see `iv`."""

    offers = ("additive_errors",)

    sigma: float  # of the residuals from the actual columns, not the projected ones
    first_stages: tuple[FirstStage, ...] = ()
    endogeneity: Test | None = None
    overidentification: Test | None = None
    anderson_rubin: AndersonRubin | None = None  # if the instruments are weak

    @property
    def title(self) -> str:
        return "Two-stage least squares"

    @property
    def dispersion(self) -> float:
        return self.sigma**2

    def require_sound(self) -> None:
        super().require_sound()
        require(self.design.instruments is not None, "it has no instruments")
        if own := self.anderson_rubin:
            require(0 <= own.place < len(self.coef), "its weak coefficient does not exist")
            own.require_sound()

    def scores(self, block: Block) -> Scores:
        precisions = block.ones if block.weights is None else block.weights
        return Scores(precisions * self.residuals(block), information=precisions)

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        columns = super().tidy_columns(level)
        if own := self.anderson_rubin:
            for name, value in own.row(level).items():
                columns[name][own.place] = value
        return columns

    def own_test(self, columns: range) -> tuple[float, int, float, float] | None:
        if not (own := self.anderson_rubin) or own.place not in columns:
            return None
        statistic, p_value = own.test(0.0)
        return statistic, own.df, own.df_denominator, p_value

    def first_stage_columns(self) -> dict[str, Any]:
        """Return the columns of `first_stage`."""
        stages = self.first_stages
        columns = {
            "term": [own.term for own in stages],
            **{name: [getattr(own.test, name) for own in stages] for name in Test._fields},
            "partial_r_squared": [own.partial_r_squared for own in stages],
        }
        if len(stages) > 1:
            columns["conditional_f"] = [own.conditional for own in stages]
        return columns

    def statistics(self) -> dict[str, Any]:
        found = super().statistics() | {"df_residual": self.df_residual, "sigma": self.sigma}
        found["first_stage_f"] = float(np.min([own.conditional for own in self.first_stages]))
        for name in ("endogeneity", "overidentification"):
            test = getattr(self, name)
            found[f"{name}_statistic"] = test.statistic if test else np.nan
            found[f"{name}_p_value"] = test.p_value if test else np.nan
        return found

    def facts(self) -> list[tuple[str, str]]:
        assert self.design.instruments
        first, last = self.design.instruments.columns
        terms = self.design.with_instruments.layout.terms
        instruments = [item.name for item in terms if first <= item.columns.start < last]
        endogenous = [item.name for item in terms if last <= item.columns.start]
        named = [("Endogenous", listing(endogenous)), ("Instruments", listing(instruments))]
        return [*super().facts(), *named]

    def grids(self) -> list[Grid]:
        columns = self.first_stage_columns()
        shown = {"F" if name == "statistic" else name: own for name, own in columns.items()}
        return [*super().grids(), Grid(shown, "First stage")]

    def other_tables(self) -> dict[str, dict[str, Any]]:
        return {"first_stage": self.first_stage_columns()}

    def closing(self) -> list[tuple[str, str]]:
        lines = [
            ("Residual SD", f"{number(self.sigma)} on {self.df_residual:,} degrees of freedom")
        ]
        if self.endogeneity:
            lines.append(("Endogeneity", _described("Wu-Hausman", self.endogeneity)))
        if self.overidentification:
            name = "Sargan" if self.wald.is_classical else "Wald"
            lines.append(("Overidentification", _described(name, self.overidentification)))
        if own := self.anderson_rubin:
            runs = (f"{number(low)} to {number(high)}" for low, high in own.confidence_set(0.95))
            values = ", or ".join(runs) or "empty: no value suits all the instruments"
            lines.append(("Anderson-Rubin 95%", values))
        return lines


def _described(name: str, test: Test) -> str:
    if np.isnan(test.statistic):
        return "no test: too few rows or clusters"
    kind = "F" if np.isfinite(test.df_denominator) else "chi-squared"
    return f"{name} {kind} {described_test(*test)}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AndersonRubinTest(WaldTest):
    """A test of the coefficient that has weak instruments; see `InstrumentalFit.test`."""

    _left_less_right: tuple[AndersonRubin, ...]

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> "pl.DataFrame":
        rows = [own.row(level) for own in self._left_less_right]
        columns = frame({name: [row[name] for row in rows] for name in rows[0]})
        return super().tidy(level, exponentiate=exponentiate).with_columns(columns)

    def summary(self) -> Summary:
        return replace(super().summary(), title="Anderson-Rubin test", notes=self._model.caveats)


class InstrumentalFit(CoefficientFit):
    """A fit by two-stage least squares."""

    _model: InstrumentalModel

    def test(self, *hypotheses: str, **options: Any) -> WaldTest:
        """Do as `CoefficientFit.test`.

        Under weak instruments, a hypothesis about the endogenous coefficient alone gets Anderson
        and Rubin's test.
        """
        found, model = super().test(*hypotheses, **options), self._model
        if not (own := model.anderson_rubin):
            return found
        groups = {item.name: item.columns for item in model.design.layout.terms}
        read = read_hypotheses(hypotheses, model.terms, groups)
        multiples = read.contrasts[:, own.place]
        if not multiples.all() or np.count_nonzero(read.contrasts) > len(multiples):
            return found
        each = tuple(
            replace(own, origin=estimate, unit=own.unit * multiple)
            for estimate, multiple in zip(found.estimate.tolist(), multiples.tolist(), strict=True)
        )
        statistic, p_value = each[0].test(0.0)  # any others say the same
        found = replace(
            found, statistic=statistic, p_value=p_value, df=own.df, df_residual=own.df_denominator
        )
        return AndersonRubinTest(**vars(found), _left_less_right=each)

    def first_stage(self) -> "pl.DataFrame":
        """Test the instruments, under the fit's errors, with a row for each endogenous column.

        The columns are `term`, the F `statistic`, `df`, `df_denominator`, `p_value` and
        `partial_r_squared`. With several rows, `conditional_f` is Sanderson and Windmeijer's: the
        strength that is left for this column once the others are explained.

        Examples
        --------
        >>> import betahat as bh
        >>> fit = bh.iv("mpg ~ year | horsepower ~ displacement", "example:auto")
        >>> fit.first_stage()["term"].to_list()
        ['horsepower']
        """
        return frame(self._model.first_stage_columns())


as_fit.register(InstrumentalModel, InstrumentalFit)
