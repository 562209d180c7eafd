"""What the residual checks need of each row, in one form for `ols`, `logit` and `robust`."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from betahat.arrays import Floats, Ints
from betahat.design import Block, Design, Rows
from betahat.design.block import level_sums
from betahat.design.expressions import State, evaluate
from betahat.formula import Expr, Name, columns_of
from betahat.models.basis import Basis
from betahat.models.linear.influence import linear_influence
from betahat.models.linear.sandwich import cluster_sums
from betahat.models.logit import LogitFit
from betahat.models.ols import LeastSquaresFit
from betahat.models.robust import RobustFit

Checkable: TypeAlias = LeastSquaresFit | LogitFit | RobustFit

SAMPLE_ROWS = 10_000
FEWEST_DF = 5
_MOST_AXES = 500
# A call of log(), or a column named as log_pay and lnwage are.
_LOGGED = re.compile(r"(?<![a-z])(log|ln)", re.IGNORECASE)


class Scores(NamedTuple):
    """What multiplies x in one copy of each row's gradient and information."""

    score: Floats
    information: Floats
    counts: Floats


def scores(fit: Checkable, block: Block) -> Scores:
    """Return a block's terms of the estimating equations."""
    ones = np.ones(len(block))
    counts = ones if block.counts is None else block.counts
    if isinstance(fit, LogitFit):
        chances = fit.score(block)
        variance = chances[0] * chances[1] * (ones if block.trials is None else block.trials)
        return Scores(fit.raw_residuals(block, chances), variance, counts)
    residuals = fit.residuals(block)[0]
    if isinstance(fit, RobustFit):
        return Scores(residuals * fit.row_weights(residuals), ones, counts)
    weights = ones if block.weights is None else block.weights
    return Scores(residuals * weights, weights, counts)


@dataclass(frozen=True, eq=False)
class Equation:
    """One linear predictor and its estimating equations: all that a score test needs."""

    linear: Callable[[Block], Floats]  # gives (1, rows)
    scores: Callable[[Block], Scores]
    basis: Basis
    unscaled: Floats  # the inverse information of the working columns
    df_dispersion: float | None  # None where the dispersion is known to be one

    @classmethod
    def of(cls, fit: Checkable) -> "Equation":
        """Describe a fit of one equation."""
        df = None if isinstance(fit, LogitFit) else fit.df_residual
        return cls(fit.linear, partial(scores, fit), fit.basis, fit.unscaled, df)


class Response(NamedTuple):
    """What the response's values say about which checks and advice make sense."""

    events: bool = True  # it takes two values, or counts successes in trials
    can_log: bool = False

    @classmethod
    def of(cls, rows: Rows) -> "Response":
        """Look at the response, in one pass if it is a number."""
        design = rows.design
        if design.response.levels or design.roles.trials:
            return cls()

        def up_to_three(block: Block) -> list[float]:
            low, high = block.y.min(), block.y.max()
            return [low, high, *block.y[(block.y > low) & (block.y < high)][:1]]

        values = set(rows.reduce(up_to_three))
        if len(values) <= 2:
            return cls()
        return cls(False, min(values) > 0 and not _LOGGED.search(design.response.expr.text))


def totals_by_cluster(rows: Rows, terms: Callable[[Block], Floats]) -> Floats:
    """Add up a block's (k, rows) terms within the fit's clusters, as (k, clusters)."""

    def add_up(block: Block, groups: Ints, n_groups: int) -> Floats:
        return level_sums(groups, n_groups, None, terms(block))

    return cluster_sums(rows, add_up).T


def influence(fit: Checkable, block: Block) -> list[Floats]:
    """Return leverage, standardised and studentised residuals, and Cook's distance."""
    if not isinstance(fit, RobustFit):
        return fit.influence(block)
    residuals = fit.residuals(block)[0]
    hat, weights = fit.basis.apply(block).quadratic(fit.unscaled), fit.row_weights(residuals)
    scaled = residuals / fit.sigma if fit.sigma else np.where(weights, 0.0, np.inf)
    hat, standard, _, cooks = linear_influence(scaled, hat, fit.rank, fit.df_residual)
    # The scale already resists each row, and a row pulls only as hard as its weight lets it.
    with np.errstate(invalid="ignore"):
        return [hat, standard, standard, cooks * weights**2]


@dataclass(frozen=True, eq=False)
class Axes:
    """The numbers along which residuals are examined: the predictors, then the fitted values."""

    exprs: tuple[Expr, ...]
    names: tuple[str, ...]  # of the predictors
    state: State

    @classmethod
    def of(cls, design: Design, notes: list[str]) -> "Axes":
        """Take each numeric input once: as the formula first uses it alone, or else as it is."""
        chosen: dict[str, Expr] = {}
        for variable in design.variables:
            inputs = columns_of(variable.expr)
            alone = len(inputs) == 1 and variable.width is None
            for name in inputs:
                if variable.levels is None and design.fields[name].kind in ("number", "date"):
                    chosen.setdefault(name, variable.expr if alone else Name(name))
        names = []
        for name, expr in chosen.items():
            width = design.fields[name].width
            names += [f"{name}[{k + 1}]" for k in range(width)] if width else [expr.text]
        if len(names) > _MOST_AXES:
            notes.append(f"Residuals were examined along the first {_MOST_AXES} predictors only.")
        return cls(tuple(chosen.values()), tuple(names[:_MOST_AXES]), design.state)

    def values(self, equation: Equation, block: Block) -> Floats:
        """Return (predictors + 1, rows)."""
        columns = (evaluate(expr, block.batch, self.state) for expr in self.exprs)
        stacked = np.vstack([*(np.asarray(column).T for column in columns), equation.linear(block)])
        stacked[len(self.names)] = stacked[-1]
        return np.asarray(stacked[: len(self.names) + 1], np.float64)


def weighted_quantiles(values: Floats, weights: Floats, shares: list[float]) -> Floats:
    """Return the values below which the given shares of the weight lie."""
    order = np.argsort(values)
    ends = np.cumsum(weights[order])
    places = np.searchsorted(ends, ends[-1] * np.array(shares) * (1 - 1e-9))
    return np.asarray(values[order[places]])
