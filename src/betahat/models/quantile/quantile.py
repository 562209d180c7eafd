"""Quantile regression: the public function, and the fit to prepared rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from betahat.base import limits, tolerances
from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError, require_share
from betahat.base.options import ErrorOptions, RegressionOptions, error_options
from betahat.design import Block, Roles, Rows, prepare
from betahat.design.block import Gram, times, total
from betahat.models.model_function import model_function
from betahat.models.quantile.errors import Sums, bandwidth, with_density_errors
from betahat.models.quantile.records import (
    QuantileModel,
    SeveralQuantiles,
    crossed,
    warn_of_crossing,
)
from betahat.models.registry import Entry, register
from betahat.models.responses import refuse_classes
from betahat.results.construction import aliasing_alerts, fitted_to, one_equation
from betahat.results.fit import Fit, as_fit
from betahat.results.sandwich_errors import refuse_leverage_kinds
from betahat.solvers.least_squares import Solution, solve, target
from betahat.solvers.quantile.problem import Problem
from betahat.solvers.quantile.search import optima
from betahat.solvers.quantile.ties import chosen_solution


@model_function
def quantile(
    formula: str,
    data: object,
    *,
    tau: float | Sequence[float] = 0.5,
    **options: Unpack[RegressionOptions],
) -> Fit:
    """Fit a linear model of a quantile of the response, as R's `quantreg::rq` does.

    The solution is exact. Where there are several, it is the one with the least sum of squared
    residuals, and a note says so.

    Parameters
    ----------
    formula : str
        Such as ``"mpg ~ weight + year"``.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    tau : float or sequence of float
        The quantile, between 0 and 1; or several.
    weights : str, optional
        A column by which each row's loss is multiplied.
    vcov : {"classical", "HC0", "HC1", "HAC"}
        The default is `rq`'s "nid", which allows for unequal spread. The HC kinds also allow for
        a quantile that is not linear, and "HAC" for serial correlation.

    Returns
    -------
    CoefficientFit, or QuantileFits for a sequence

    Examples
    --------
    >>> import betahat as bh
    >>> bh.quantile("mpg ~ horsepower", "example:auto", tau=0.9).coef.round(2).tolist()
    [48.12, -0.17]
    """
    refuse_leverage_kinds(options)
    _checked(tau)
    with prepare(formula, data, Roles.of(options)) as rows:
        return as_fit(fit_quantile(rows, tau, options))


def fit_quantile(
    rows: Rows, tau: float | Sequence[float] = 0.5, errors: ErrorOptions | None = None
) -> QuantileModel | SeveralQuantiles:
    """Fit a quantile regression to rows already prepared."""
    taus = _checked(tau)
    refuse_classes(rows, "quantile", "ordinal or logit")
    if rows.table.remote:  # one job then takes the place of one for each step
        rows = rows.cached()
    with rows.limit_blas_threads():
        start = solve(rows)
        rows = replace(rows, notes=(*rows.notes, *aliasing_alerts(rows, start.span.basis)))
        members, n_crossed = _fit_each(rows, start, taus, errors)
    if not _is_sequence(tau):
        return members[0]
    notes = dict.fromkeys(note for member in members for note in member.notes)
    return SeveralQuantiles(
        name="quantile",
        design=rows.design,
        census=rows.census,
        options={**members[0].options, "tau": taus},
        notes=(*notes, *warn_of_crossing(n_crossed)),
        members=tuple(members),
    )


def _one_tau(options: Mapping[str, Any]) -> float:
    """Return the quantile by which a model is to be judged."""
    if _is_sequence(tau := options.get("tau", 0.5)):
        raise BetahatError("Each quantile has a loss of its own. Judge one tau at a time.")
    return _checked(tau)[0]


register(Entry(quantile, fit_quantile, "numbers", tau=_one_tau))


def _is_sequence(tau: object) -> bool:
    return isinstance(tau, list | tuple) or np.ndim(tau) > 0  # type: ignore[arg-type]


def _checked(tau: Any) -> list[float]:
    """Return the quantiles in order."""
    taus = list(tau) if _is_sequence(tau) else [tau]
    for own in taus:
        require_share("tau", own)
        if min(own, 1 - own) < limits.QUANTILE_TAIL:
            raise BetahatError(f"tau must be at least {limits.QUANTILE_TAIL:g} from 0 and from 1.")
    if not 0 < len(taus) == len(set(taus)) <= limits.QUANTILES:
        raise BetahatError(f"tau= takes a number, or up to {limits.QUANTILES} different ones.")
    return sorted(map(float, taus))


def _fit_each(
    rows: Rows, start: Solution, taus: list[float], errors: ErrorOptions | None
) -> tuple[list[QuantileModel], float]:
    """Fit each quantile, and count the rows in which they cross."""
    design, census, basis = rows.design, rows.census, start.span.basis
    shift = design.response_centre * (np.arange(design.width) < len(design.layout.unit))
    values, axes = np.linalg.eigh(_correlations(unscaled := start.unscaled.matrix()))
    problem = Problem(
        centre=design.response_centre,
        whiten=np.sqrt(unscaled.diagonal())[:, None] * axes * np.sqrt(values),
        least_squares=basis.to_working(start.centred - shift),
        n_rows=census.n_rows,
        mean_weight=start.span.total_weight / census.n_rows,
    )
    working = basis.view(rows)
    reduce = working.reserve(4 * len(taus)).cached_reduce()
    widths = np.array([bandwidth(tau, census.nobs) for tau in taus])
    wanted = (np.array(taus)[:, None] + widths[:, None] * [-1, 0, 1]).ravel().tolist()
    problem, found = optima(problem, reduce, wanted)
    chosen = [
        chosen_solution(problem, reduce, own, judge=place % 3 == 1)
        for place, own in enumerate(found)
    ]
    lower, coefs, upper = (np.array([own[0] for own in chosen[k::3]]) for k in range(3))
    rounding = tolerances.QUANTILE_ON_FIT * problem.typical + 4 * np.spacing(abs(problem.centre))
    closing = partial(_closing_sums, problem.centre, taus, coefs, upper - lower, widths, rounding)
    each, squares, n_crossed = reduce(closing)
    models = []
    for tau, coef, (_, has_others), sums in zip(taus, coefs, chosen[1::3], each, strict=True):
        options, notes = {"tau": tau, **error_options(errors)}, [_not_unique(tau)] * has_others
        model = QuantileModel(
            **fitted_to(rows, "quantile", options, notes),
            **one_equation(
                basis, basis.to_design(coef, design) + shift, basis.to_design(coef) + shift
            ),
            pinball=float(sums.loss / start.span.total_weight),
            is_unique=not has_others,
            rounding=float(rounding),
            slope_on_fit=float(
                np.clip(-sums.slope_off_fit / (sums.weight_on_fit or np.inf), tau - 1, tau)
            ),
        )
        models.append(with_density_errors(model, working, problem, sums, squares))
    return models, n_crossed


def _correlations(covariance: Floats) -> Floats:
    scales = np.sqrt(covariance.diagonal())
    return covariance / scales / scales[:, None]


def _not_unique(tau: float) -> str:
    return (
        f"The solution at tau = {tau:g} is not unique. Of those with the least pinball loss, this "
        "one has the least sum of squared residuals."
    )


def _closing_sums(
    centre: float,
    taus: list[float],
    coefs: Floats,
    spreads: Floats,
    widths: Floats,
    rounding: float,
    block: Block,
) -> tuple[tuple[Sums, ...], Gram | None, float]:
    fitted, gaps = np.split(block.dot(np.vstack([coefs, spreads])), 2)
    gaps = np.where(gaps > rounding, gaps, 0.0) / (2 * widths[:, None])
    each = zip(taus, target(block) - centre - fitted, gaps, strict=True)
    return (
        tuple(Sums.of(block, *own, rounding) for own in each),
        None if block.weights is None else block.gram(times(block.weights, block.total_weight)),
        total(crossed(fitted, rounding).astype(float), block.counts),
    )
