"""What the residual checks need of each row, in one form for every model."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Array, Bools, Floats, Ints
from betahat.design import Block, Encoding, Rows
from betahat.design.block import Gram, level_sums
from betahat.design.expressions import State, evaluate
from betahat.families.links import Link
from betahat.formula import Expr, Name, columns_of
from betahat.linalg.cholesky import orthogonalize
from betahat.results.linear_model import LinearModel
from betahat.solvers.basis import Basis
from betahat.vcov.cluster_sums import cluster_sums

SAMPLE_ROWS = 10_000
FEWEST_DF = 5
_MOST_AXES = 500
# A call of log(), or a column named as log_pay and lnwage are.
_LOGGED = re.compile(r"(?<![a-z])(log|ln)", re.IGNORECASE)


class RowTerms(NamedTuple):
    """Each row's score and information in the linear predictor, and the row's count."""

    score: Floats
    information: Floats
    counts: Floats


def scores(model: LinearModel, block: Block) -> RowTerms:
    """Return a block's terms of the estimating equations."""
    found = model.scores(block)
    assert found.information is not None
    return RowTerms(found.equations[0], found.information, counts_of(block))


def estimates_scale(model: LinearModel) -> bool:
    """Whether a model of one equation estimates its residuals' scale, which no family fixes."""
    return not model.has("family") or model.family.estimates_dispersion


def counts_of(block: Block) -> Floats:
    """Return how many times each row occurred."""
    return np.ones(len(block)) if block.counts is None else block.counts


def sampling_weights(model: LinearModel, block: Block) -> Floats | float:
    """Return each row's sampling weight, with a mean of one; or one, if there are none."""
    if not model.has_sampling_weights:
        return 1.0
    return np.asarray(block.scaled_weights(model.mle.weight_scale if model.has("mle") else 1.0))


@dataclass(frozen=True, eq=False)
class Equation:
    """One linear predictor and its estimating equations: all that a score test needs."""

    linear: Callable[[Block], Floats]  # gives (1, rows)
    scores: Callable[[Block], RowTerms]
    basis: Basis
    unscaled: Floats  # the inverse information of the working columns
    df_dispersion: float | None  # None where the dispersion is known to be one
    link: Link

    @classmethod
    def of(cls, model: LinearModel) -> "Equation":
        """Describe a model of one equation."""
        df = model.df_residual if estimates_scale(model) else None
        unscaled = model.wald.inverse_information
        return cls(model.linear, partial(scores, model), model.basis, unscaled, df, model.link)

    @classmethod
    def of_scores(
        cls,
        model: LinearModel,
        rows: Rows,
        linear: Callable[[Block], Floats],
        scores: Callable[[Block], RowTerms],
    ) -> "Equation":
        """Describe a binary regression that a model of several classes implies, in one pass."""

        def information(block: Block) -> Gram:
            _, weights, counts = scores(block)
            return model.basis.apply(block).gram(weights * counts)

        unscaled = orthogonalize(rows.reduce(information).matrix()).inverse()
        return cls(linear, scores, model.basis, unscaled, None, model.link)

    @property
    def scale(self) -> str | None:
        """What the linear predictor is called, if it has no units, as log odds have none."""
        with np.errstate(divide="ignore"):
            return self.link.scale if np.isneginf(self.link.apply(np.zeros(1))).all() else None


class ResponseKind(NamedTuple):
    """What the response's values say about which checks and advice make sense."""

    events: bool = True  # it takes two values, or counts successes in trials
    can_log: bool = False

    @classmethod
    def of(cls, rows: Rows) -> "ResponseKind":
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


@dataclass(frozen=True, eq=False)
class Axes:
    """The numbers along which residuals are examined: the predictors, then the fitted values."""

    exprs: tuple[Expr, ...]
    names: tuple[str, ...]  # of the predictors
    state: State

    @classmethod
    def of(cls, design: Encoding, notes: list[str]) -> "Axes":
        """Take each numeric input once: as the formula first uses it alone, or else as it is."""
        chosen: dict[str, Expr] = {}
        for variable in design.variables:
            inputs = columns_of(variable.expr)
            alone = len(inputs) == 1 and variable.width is None
            # A column that keeps its gaps is complete only as the formula uses it.
            for name in (n for n in inputs if alone or n in design.scorable.required):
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


def sampled(rows: Rows, columns: Callable[[Block], Sequence[Array]]) -> Floats:
    """Compute some columns for a sample of the rows, as (columns, rows)."""
    return np.hstack(rows.sample(SAMPLE_ROWS).reduce(lambda block: [np.vstack(columns(block))]))


def is_interior(values: Floats) -> Bools:
    """Mark the values that lie between the least and the greatest, along the last axis."""
    low, high = values.min(axis=-1, keepdims=True), values.max(axis=-1, keepdims=True)
    return np.asarray((values > low) & (values < high))


def weighted_quantiles(values: Floats, weights: Floats, shares: list[float]) -> Floats:
    """Return the values below which the given shares of the weight lie."""
    order = np.argsort(values)
    ends = np.cumsum(weights[order])
    places = np.searchsorted(ends, ends[-1] * np.array(shares) * (1 - 1e-9))
    return np.asarray(values[order[places]])
