"""Standard errors that allow for unequal variances, sampling weights or dependent rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import numpy as np
from scipy.linalg import lapack

from betahat.base import tolerances
from betahat.base.arrays import Bools, Floats, Ints
from betahat.base.errors import BetahatError, counted, listing, warn
from betahat.base.options import ErrorOptions
from betahat.design import Block, Rows
from betahat.design.block import Gram, times
from betahat.families.loss import RowScores, Scores
from betahat.linalg.cholesky import symmetric_product
from betahat.linalg.inverse import Inverse
from betahat.results.clustered_errors import clustered, score_sums
from betahat.results.linear_model import LinearModel
from betahat.results.separated import working_limit
from betahat.results.survey_errors import survey_wald
from betahat.vcov.newey_west import automatic_lags, long_run_products
from betahat.vcov.panels import check_series
from betahat.vcov.strata import Strata, row_products
from betahat.vcov.wald import EXACT_FIT, ONLY_ROUNDING

M = TypeVar("M", bound=LinearModel)


def refuse_leverage_kinds(errors: ErrorOptions) -> None:
    """Refuse HC2 and HC3, which hold only for a model with a family."""
    if (vcov := errors.get("vcov")) in ("HC2", "HC3"):
        raise BetahatError(
            f"{vcov} needs each row's leverage in least squares or a GLM, and this model is "
            "neither. Use HC1."
        )


def needs_sandwich(model: LinearModel) -> bool:
    """Whether a model's options, clusters or weights call for other errors than the classical."""
    roles = model.design.roles
    is_chosen = model.options.get("vcov", "classical") != "classical" or roles.clusters
    is_chosen = is_chosen or roles.is_survey
    return bool(is_chosen or model.has_sampling_weights) and model.wald.is_finite


def sandwich_kind(vcov: str, *, has_mle: bool) -> str:
    """Name the kind of errors that was chosen, or else that clusters or sampling weights get."""
    return vcov if vcov != "classical" else "HC0" if has_mle else "HC1"


def sandwich_correction(vcov: str, kind: str, nobs: Floats | float, df: Floats | float) -> Floats:
    """Return the small-sample factor of errors without clusters, for one fit or for several."""
    divisor = df if kind == "HC1" else nobs - 1 if vcov == "classical" else nobs
    return np.asarray(nobs / np.where(divisor > 0, divisor, np.nan))


def squared_scores(scores: Floats, kind: str, leverages: Callable[[], Any]) -> tuple[Floats, Bools]:
    """Return each row's weight in a sandwich's meat, and mark those lost for a leverage of one."""
    squares = scores**2
    if not (power := {"HC2": 1, "HC3": 2}.get(kind)):
        return squares, np.zeros(squares.shape, bool)
    exact = (leverage := leverages()) > tolerances.FULL_LEVERAGE
    squares[exact] = leverage[exact] = 0.0
    return squares / (1 - leverage) ** power, exact


def with_errors(
    model: M,
    working: Rows,
    row_scores: RowScores | None = None,
    bread: Inverse | None = None,
    *,
    is_whole: bool = True,
) -> M:
    """Give a model the errors that its options, clusters and weights call for, as R would.

    A row's score is its columns in `working` times `row_scores`. By default those are the model's
    working columns, less any fixed effects, and its likelihood's scores. Two-stage least squares
    would give the projected columns, and the residuals of each block's own `batch`. The `bread`
    inverts the slope of the scores' sum, which by default is the model's information. Unless
    the sandwich `is_whole`, the caller will add to it, so a variance of zero loses no test.
    """
    design, classical, vcov = model.design, model.wald, model.options.get("vcov", "classical")
    clusters, nobs = design.roles.clusters, model.census.nobs
    if not needs_sandwich(model):
        return model
    kind = sandwich_kind(vcov, has_mle=model.has("mle") and not design.absorbed)
    if not model.has("family"):
        refuse_leverage_kinds({"vcov": kind})
    if row_scores is None:
        row_scores = partial(
            model.likelihood.scores, parameters=model.working, limit=working_limit(model)
        )
    unit = np.sqrt(model.dispersion) or 1.0  # keeps products of four of the user's numbers in range

    def scores(block: Block) -> Scores:
        found = row_scores(block)
        return found._replace(equations=found.equations / unit)

    bread, wald = bread or classical.inverse, replace(classical, errors=kind)
    notes: list[str] = []
    if clusters:
        return clustered(model, working, kind, scores, bread, unit)
    if design.roles.is_survey:
        meat, strata = _survey_meat(model, working, scores, bread)
        wald, notes = survey_wald(model, replace(wald, sandwich=bread @ (bread @ meat).T), strata)
    elif kind == "HAC":
        notes = check_series(working)
        meat, lags = _newey_west(model, working, scores)
        name = f"HAC (Newey-West, {counted(lags, 'lag')})"
        wald = replace(wald, sandwich=bread @ (bread @ meat).T, errors=name, lags=lags)
    else:
        if design.absorbed and kind in ("HC2", "HC3"):
            raise BetahatError(
                f"{kind} needs each row's leverage, which absorbed fixed effects do not give. Use "
                "HC1, or cluster=."
            )
        meat, notes = _meat(
            working, bread.matrix(), scores, kind, model.coefficients.is_one_equation
        )
        meat *= sandwich_correction(vcov, kind, nobs, model.df_residual)
        if kind != "HC1" and vcov == "classical":
            wald = replace(wald, errors="for sampling weights (HC0 times n/(n − 1))")
        wald = replace(wald, sandwich=bread @ (bread @ meat).T)
    wald = replace(wald, sandwich=wald.covariance * unit**2)
    model = replace(model.with_wald(wald), notes=(*model.notes, *notes))
    return _judged(model) if is_whole and _may_be_singular(model, meat, unit) else model


def _may_be_singular(model: LinearModel, meat: Floats, unit: float) -> bool:
    """Whether some variance may be only rounding.

    This decides nothing. It spares most fits the search, which can take longer than they do.
    """
    dispersion, doubt = model.covariance.dispersion, tolerances.SANDWICH_DOUBT
    squares = meat.diagonal()
    # An exact fit has its own warning, and the errors of a survey of everyone are truly zero.
    if EXACT_FIT in model.notes or not (dispersion > 0 and 0 < squares.sum() < np.inf):
        return False
    if (squares * model.wald.inverse.diagonal()).min() < doubt * dispersion / unit**2:
        return True
    if levels := model.wald.inverse.levels:
        own, others = levels.places, levels.others
        across, core = meat[np.ix_(own, others)], meat[np.ix_(others, others)]
        n_values = len(own) + 2 * np.count_nonzero(across) + np.count_nonzero(core)
        if np.count_nonzero(meat) == n_values:  # the levels do not meet here either
            meat, squares = core - across.T / squares[own] @ across, squares[others]
    return bool(len(meat) and lapack.dpotrf(meat - np.diag(doubt * squares))[1])


def _judged(model: M) -> M:
    """Take away the errors that are only rounding, and warn of them."""
    model = model.with_wald(replace(model.wald, shares=()))
    lost = model.covariance.is_cancelled(model.contrasts) & np.isfinite(model.coef)
    if not lost.any():
        return model  # whose `covariance` keeps the search for any joint test
    alerts = warn(
        f"No standard error or test for {listing(compress(model.terms, lost))}: the robust "
        f"variance is {ONLY_ROUNDING}",
        kind="zero_variance",
    )
    wald = replace(model.wald, untestable=tuple(np.flatnonzero(lost).tolist()))
    return replace(model.with_wald(wald), notes=(*model.notes, *alerts))


def _meat(
    rows: Rows, bread: Floats, scores: RowScores, kind: str, one_equation: bool
) -> tuple[Floats, list[str]]:
    """Sum the outer products of the rows' scores."""
    if not one_equation:
        held = rows.reserve(len(bread))
        return held.reduce(lambda b: symmetric_product(_score_matrix(b, scores(b)), b.counts)), []

    def summarize(block: Block) -> tuple[Gram, int]:
        found = scores(block)
        squares, exact = squared_scores(
            found.equations[0], kind, lambda: times(block.quadratic(bread), found.information)
        )
        return block.gram(times(squares, block.counts)), int(np.count_nonzero(exact))

    meat, n_exact = rows.reduce(summarize)
    alerts = []
    if n_exact:
        alerts += warn(
            f"{counted(n_exact, 'row')} with leverage 1 cannot show their variance, so {kind} "
            "errors are too small for the terms that rest on them. Merge levels that have one row.",
            kind="full_leverage",
        )
    return meat.matrix(), alerts


def _survey_meat(
    model: LinearModel, rows: Rows, scores: RowScores, bread: Inverse
) -> tuple[Floats, Strata]:
    """Return the variance of the scores' total, where rows were sampled singly."""

    def add_up(block: Block, groups: Ints, n_groups: int) -> Floats:
        return score_sums(block, scores(block), groups, n_groups)

    def products(multiples: Callable[[Block], Floats]) -> Floats:
        def multiplied(block: Block) -> Scores:
            found, own = scores(block), multiples(block)
            extra = None if found.extra is None else found.extra * own
            return found._replace(equations=found.equations * own, extra=extra)

        return _meat(rows, bread.matrix(), multiplied, "HC0", model.coefficients.is_one_equation)[0]

    return row_products(rows, add_up, products)


def _newey_west(model: LinearModel, rows: Rows, scores: RowScores) -> tuple[Floats, int]:
    """Sum the products of nearby rows' scores. Return them, and the number of lags."""
    design, lags = model.design, model.options.get("lags")
    if design.roles.counts:
        raise BetahatError(
            "HAC errors follow the order of the rows, in which a row with a count has no one "
            "place. Give each observation its own row, or use cluster=."
        )
    if lags is not None and lags >= rows.census.n_rows:
        raise BetahatError(
            f"lags={lags} is too many for {counted(rows.census.n_rows, 'row')}. Use fewer, or "
            "leave lags out to have it chosen."
        )
    held = rows.reserve(3 * model.rank)
    if lags is None:
        # As in R, the choice looks at the sum of the scores of all but the intercept.
        chosen = np.ones(len(model.coef))
        if model.basis.rank > 1:
            chosen[model.places(range(design.intercept))] = 0.0
        estimated = ~model.aliased
        mix = np.linalg.solve(model.contrasts[estimated], chosen[estimated])
        lags = automatic_lags(held, lambda block: mix @ _score_matrix(block, scores(block)))
    return long_run_products(held, lambda block: _score_matrix(block, scores(block)), lags), lags


def _score_matrix(block: Block, scores: Scores) -> Floats:
    """Return each row's score in every parameter, as (parameters, rows)."""
    by_column = (scores.equations[:, None] * block.toarray().T).reshape(-1, len(block))
    return by_column if scores.extra is None else np.vstack([by_column, scores.extra])
