"""Fit a penalised model to prepared rows: check them, follow the path, and keep one penalty."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from betahat import engine
from betahat.base.arrays import Floats
from betahat.base.errors import DataError, FormulaError, LimitError, counted
from betahat.base.levels import label_text, positive_index
from betahat.design import Encoding, Rows
from betahat.families.families import NegativeBinomial
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood
from betahat.families.response import event_of, null_constant
from betahat.models.penalized import penalty_factors
from betahat.models.penalized.losses import FamilyLoss, SoftmaxLoss
from betahat.models.penalized.penalty_search import Search
from betahat.models.penalized.plan import Plan
from betahat.models.penalized.records import (
    Curve,
    Penalized,
    PenalizedBinomial,
    PenalizedModel,
    PenalizedMultinomial,
    Profiles,
)
from betahat.models.penalized.sparse_centres import with_sparse_centred
from betahat.resampling.splitting import Folds, Splitting, make_folds
from betahat.results.model import as_classifier
from betahat.results.parts import Parts
from betahat.solvers.basis import Basis
from betahat.solvers.elastic_net.active_set import MOST_STACKED
from betahat.solvers.elastic_net.data import Loss, Tracer, Trainings, Weighting
from betahat.solvers.elastic_net.in_memory import InMemory
from betahat.solvers.elastic_net.paths import CrossProducts, RowSpace, Stepwise, Waves
from betahat.solvers.elastic_net.stacked import Stacked
from betahat.solvers.elastic_net.streamed import Streamed
from betahat.solvers.negative_binomial import theta_given

MOST_FOLDS = 1_000
_MOST_GLADLY_STREAMED, _MOST_STREAMED = 1_000, 3_000  # coefficients
_MOST_PRODUCTS = 100_000_000  # in the cross-products of all folds
_MOST_GLADLY_HELD, _MOST_HELD = 20_000_000, 2_000_000_000  # values of the design, in memory
_MOST_KERNEL_ROWS = 3_000
_LEAST_MIX = 1e-3  # a ridge's path starts where one with this mix would, as glmnet's does
_SMALL_UNITS = 1e-3  # a column this much smaller than another may be beyond that one's path
_THETA_ROUNDS, _THETA_SETTLED = 50, 1e-8


def fit_penalized(rows: Rows, plan: Plan, family: Family | None) -> Penalized:
    """Fit a family, or with None several classes."""
    with engine.single_threaded_blas():  # its threads would only spin between small products
        return _fit_any(penalty_factors.recoded(rows, plan.unpenalized or ()), plan, family)


def _fit_any(rows: Rows, plan: Plan, family: Family | None) -> Penalized:
    if family is None:
        if rows.design.offsets:
            raise FormulaError(f"With several classes, {plan.name} takes no offset(). Remove it.")
        classes = rows.design.classes
        model = _fit(rows, plan, SoftmaxLoss(len(classes)), None)
        return as_classifier(model, PenalizedMultinomial, positive_index(classes))
    if not isinstance(family, NegativeBinomial):
        return _fit_family(rows, plan, family)
    # θ is first that of the tuned Poisson fit, and at last the best at the penalty chosen.
    model = _fit_family(rows, plan, replace(family, parameter=np.inf))
    tuned = model = _fit_family(rows, plan, replace(family, parameter=_theta(rows, model)))
    for _ in range(_THETA_ROUNDS):
        theta = _theta(rows, model)
        if np.isclose(theta, model.family.parameter, rtol=_THETA_SETTLED):
            break
        fixed = replace(plan, penalty=tuned.penalty)
        model = _fit_family(rows, fixed, replace(family, parameter=theta))
    profiles = tuned.profiles if tuned.curve else model.profiles
    return replace(model, options=tuned.options, curve=tuned.curve, profiles=profiles)


def _theta(rows: Rows, model: PenalizedModel) -> float:
    return theta_given(rows.reduce, lambda block: (model.mean(block)[0], block.mass))


def _fit_family(rows: Rows, plan: Plan, family: Family) -> PenalizedModel:
    event = event_of(rows, plan.positive)
    model = _fit(rows, plan, FamilyLoss(FamilyLikelihood(family, event)), family)
    return model if event is None else as_classifier(model, PenalizedBinomial, event)


def _fit(
    rows: Rows, plan: Plan, loss: FamilyLoss | SoftmaxLoss, family: Family | None
) -> PenalizedModel:
    design = rows.design
    scales = penalty_factors.fixed_scales(design, plan.unpenalized or (), plan.standardize)
    start = np.zeros((loss.n_equations, design.width))
    if isinstance(loss, FamilyLoss) and not loss.is_quadratic:
        start[:, design.layout.constant] = null_constant(rows, loss.likelihood)
    centred_rows, sparse_centres = with_sparse_centred(rows)
    folds, penalties = None, plan.penalties or (None if scales.any() else [0.0])
    if penalties is None or len(penalties) > 1:
        folds = _folds(plan.splitting, rows)
        centred_rows = replace(centred_rows, table=folds.assigned(rows.table, 0))
    data = _data(centred_rows, loss, Trainings.of(folds.partition if folds else None))
    _require_variation(data, design, loss, folds)
    moments, places = data.moments, data.places
    if isinstance(loss, SoftmaxLoss):
        start[:, : design.intercept] = np.log(moments.responses[0])[:, None]
    weightings = penalty_factors.weightings(
        moments, scales[places], plan.mix, design.intercept, loss.is_quadratic
    )
    tracer = _tracer(data, weightings, start[:, places].ravel())
    in_design, slopes = np.argsort(places), np.tile(places >= design.intercept, len(start))

    def settled(solved: Floats) -> Floats:
        coef = solved.reshape(start.shape)[:, in_design]
        penalty_factors.settle_ties(design, scales, coef)
        return coef[:, places].ravel()

    search = Search(tracer, moments.held_mass[1:], slopes, settled if plan.mix == 1 else None)
    spreads = penalty_factors.spreads(moments.columns[0], moments.squares[0])
    if penalties is None and (starts := _path_starts(tracer, weightings[0], spreads, plan.mix)):
        ratio = 0.01 if rows.census.nobs < design.width - design.intercept else 1e-4
        for largest in starts:
            if not search.tried or search.may_gain_below(largest * np.sqrt(ratio)):
                search.run_path(
                    largest, ratio, not isinstance(tracer, RowSpace), plan.mix < _LEAST_MIX
                )
    else:
        search.run(penalties or [0.0])
    penalty = search.choose(plan.rule)

    def centred_at(penalty: float) -> Floats:
        coef = search.coefficients(penalty).reshape(start.shape)[:, in_design]
        coef[:, : design.intercept] -= (coef @ sparse_centres)[:, None]
        if loss.is_quadratic:
            coef[:, : design.intercept] += design.response_centre
        if len(coef) > 1:
            # Only differences between classes matter, so free coefficients are made to sum to zero.
            # A ridge's do so too, but for rounding.
            level = (scales == 0) | (plan.mix == 0)
            coef[:, level] -= coef[:, level].mean(axis=0)
        return coef

    centred = centred_at(penalty)
    return PenalizedModel(
        name=plan.name,
        design=design,
        census=rows.census,
        options=design.roles.options() | plan.options(),
        notes=rows.notes,
        coef=_in_units(design, centred),
        centred=centred,
        basis=Basis.plain(design.width),
        parts=Parts(family=family),
        penalty=penalty,
        mix=float(plan.mix),
        spreads=spreads[in_design],
        profiles=_profiles(search, lambda x: _in_units(design, centred_at(x))),
        curve=_curve(search, folds) if folds and len(search.tried) > 1 else None,
    )


def _in_units(design: Encoding, centred: Floats) -> Floats:
    """Return the user's coefficients. Several classes' intercepts add up to zero."""
    coef = design.uncentre(centred)
    if len(coef) > 1 and design.intercept:
        coef[:, 0] -= coef[:, 0].mean()
    return coef.ravel()


def _folds(splitting: Splitting, rows: Rows) -> Folds:
    try:
        folds = make_folds(splitting, rows)
    except DataError:
        if splitting.folds != Splitting.folds or splitting.time is not None:
            raise
        # There are fewer rows or groups than the default number of folds.
        folds = make_folds(replace(splitting, folds="loo"), rows)
    if folds.size > MOST_FOLDS:
        raise LimitError(
            f"A penalty is chosen from at most {MOST_FOLDS:,} folds, not {folds.size:,}. Use "
            "folds=10."
        )
    return folds


def _data(rows: Rows, loss: Loss, trainings: Trainings) -> InMemory | Streamed:
    """Stream rows that are many beside their columns, and bring others into memory."""
    design, n_rows = rows.design, rows.census.n_rows
    size, n_values = loss.n_equations * design.width, n_rows * design.values_a_row
    fits = size <= _MOST_STREAMED and len(trainings.held) * design.width**2 <= _MOST_PRODUCTS
    # Borrowed Hessians serve other families only where each coefficient has many rows.
    is_tall = n_rows > size if loss.is_quadratic else n_rows > max(100 * size, 10_000)
    is_large = n_values > _MOST_GLADLY_HELD and n_rows > size
    if fits and ((is_tall and size <= _MOST_GLADLY_STREAMED) or is_large):
        return Streamed(rows, loss, trainings)
    if n_values > _MOST_HELD:
        raise LimitError(
            f"With {counted(size, 'coefficient')} the rows must be held in memory, and their "
            f"{n_values:,} values are past the limit of {_MOST_HELD:,}. Use fewer rows or columns."
        )
    return InMemory.of(rows, loss, trainings)


def _tracer(data: InMemory | Streamed, weightings: list[Weighting], start: Floats) -> Tracer:
    if isinstance(data, Streamed):
        quadratic = data.loss.is_quadratic
        return CrossProducts(data, weightings) if quadratic else Waves(data, weightings, start)
    is_wide = data.n_rows < min(data.columns.width, _MOST_KERNEL_ROWS)
    is_ridge = not weightings[0].lasso.any()
    if is_wide and is_ridge:
        return RowSpace(data, weightings, start)
    # Stacked folds start from the fit to all rows, which is sure to serve only a plain convex loss.
    likelihood = data.loss.likelihood if isinstance(data.loss, FamilyLoss) else None
    is_plain = likelihood is None or (likelihood.is_convex and not likelihood.is_restricted)
    is_stacked = is_plain and not is_wide and len(start) <= MOST_STACKED and len(weightings) > 1
    return (Stacked if is_stacked else Stepwise)(data, weightings, start)


def _require_variation(
    data: InMemory | Streamed, design: Encoding, loss: FamilyLoss | SoftmaxLoss, folds: Folds | None
) -> None:
    """Refuse a training set whose response leaves nothing to model, and columns that overflow."""
    moments, name = data.moments, design.response.expr.text
    if not np.isfinite(moments.squares).all() or not np.isfinite(moments.response_squares).all():
        raise DataError("A term or the response is too large to square. Rescale its columns.")
    constant = penalty_factors.spreads(moments.responses, moments.response_squares) == 0
    if isinstance(loss, FamilyLoss) and design.offsets and not loss.is_quadratic:
        constant &= np.isin(moments.responses, loss.likelihood.family.means)
    if constant.any():
        training, equation = np.argwhere(constant)[0].tolist()
        fault = f"{name!r} is the same in every row"
        if design.n_classes:
            absent = int(moments.responses[training].argmin())
            if isinstance(loss, FamilyLoss) and loss.likelihood.event is not None:
                has_events = moments.responses[training, equation] > 0.5
                absent = abs(loss.likelihood.event - int(has_events))
            fault = f"no row has {name} = {label_text(design.classes[absent])}"
        if not training or folds is None:
            raise DataError(f"The response is constant: {fault}, so there is nothing to model.")
        raise DataError(
            f"With fold {folds.name(data.trainings.held[training].item())!r} held out, {fault}, so "
            "no penalty can be chosen. Use other folds, merge rare classes, or give one penalty."
        )


def _path_starts(tracer: Tracer, weighting: Weighting, spreads: Floats, mix: float) -> list[float]:
    """Return the least penalty at which a lasso has no slopes, divided by the mix.

    Then, if the columns are not standardised, the same for each set in far smaller units.
    """
    charged = (weighting.scales > 0) & ~weighting.barred
    slopes = np.abs(tracer.null_gradient()[charged]) / weighting.scales[charged]
    units = np.resize(spreads, len(charged))[charged] / weighting.scales[charged]
    starts = []
    while slopes.any():
        starts.append(float(slopes.max()) / max(mix, _LEAST_MIX))
        slopes = np.where(units < _SMALL_UNITS * units[slopes.argmax()], slopes, 0.0)
    return starts


def _curve(search: Search, folds: Folds) -> Curve:
    penalties = sorted(search.tried, reverse=True)
    errors, std_errors, n_nonzero = map(
        np.array, zip(*map(search.tried.get, penalties), strict=True)
    )
    return Curve(folds.description, np.array(penalties), errors, std_errors, n_nonzero)


def _profiles(search: Search, coef_at: Callable[[float], Floats]) -> Profiles:
    penalties = sorted(search.kept, reverse=True)
    nonzero = [(coef.nonzero()[0], coef[coef != 0]) for coef in map(coef_at, penalties)]
    places = np.flatnonzero(np.bincount(np.concatenate([own for own, _ in nonzero])))
    table = np.zeros((len(penalties), len(places)))
    for row, (own, values) in zip(table, nonzero, strict=True):
        row[np.searchsorted(places, own)] = values
    return Profiles(np.array(penalties), places, table)
