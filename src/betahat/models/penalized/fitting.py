"""Fit a penalised model to prepared rows: check them, follow the path, and keep one penalty."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from betahat import engine
from betahat.base import limits, tuning
from betahat.base.arrays import Floats
from betahat.base.errors import DataError, FormulaError, LimitError, counted
from betahat.base.levels import label_text, positive_index
from betahat.design import Encoding, Rows
from betahat.design.rows import Reduce
from betahat.design.subsets import without_terms
from betahat.families.families import NegativeBinomial
from betahat.families.family import Family
from betahat.families.family_likelihood import FamilyLikelihood, SquaredError
from betahat.families.loss import Likelihood
from betahat.families.response import event_of, first_constant, with_response
from betahat.families.softmax import SoftmaxLikelihood
from betahat.models.penalized import penalty_factors
from betahat.models.penalized.penalty_search import Search, ridge_spacing
from betahat.models.penalized.plan import Plan
from betahat.models.penalized.records import (
    Curve,
    Penalized,
    PenalizedBinomial,
    PenalizedModel,
    PenalizedMultinomial,
    Profiles,
)
from betahat.resampling.splitting import Folds, tuning_folds
from betahat.results.model import as_classifier
from betahat.results.parts import Parts
from betahat.solvers.basis import Basis
from betahat.solvers.elastic_net.data import PenaltyFactors, TrainingSets
from betahat.solvers.elastic_net.in_memory import InMemory
from betahat.solvers.elastic_net.paths import (
    BatchedPath,
    CrossProducts,
    KernelRidge,
    PathSolver,
    WarmStartPath,
)
from betahat.solvers.elastic_net.streamed import Streamed
from betahat.solvers.elastic_net.ties import Ties
from betahat.solvers.negative_binomial import Means, alternate

_LEAST_MIX = 1e-3  # a ridge's path starts where one with this mix would, as glmnet's does
_SMALL_UNITS = 1e-3  # a column this much smaller than another may be beyond that one's path


def fit_penalized(rows: Rows, plan: Plan, family: Family | None) -> Penalized:
    """Fit a family, or with None several classes."""
    with engine.single_threaded_blas():  # its threads would only spin between small products
        return _fit_any(penalty_factors.recoded(rows, plan.unpenalized or ()), plan, family)


def _fit_any(rows: Rows, plan: Plan, family: Family | None) -> Penalized:
    if family is None:
        if rows.design.offsets:
            raise FormulaError(f"With several classes, {plan.name} takes no offset(). Remove it.")
        classes = rows.design.classes
        model = _fit(
            rows, plan, SoftmaxLikelihood(np.arange(len(classes)), has_baseline=False), None
        )
        return as_classifier(model, PenalizedMultinomial, positive_index(classes))
    if isinstance(family, NegativeBinomial):
        return _fit_with_theta(rows, plan, family)
    return _fit_family(rows, plan, family)


def _fit_with_theta(rows: Rows, plan: Plan, family: NegativeBinomial) -> PenalizedModel:
    """Estimate θ in turn with the coefficients, from the tuned Poisson fit."""
    tuned = [_fit_family(rows, plan, replace(family, parameter=np.inf))]

    def means_of(model: PenalizedModel) -> tuple[Reduce, Means]:
        return rows.cached_reduce(), lambda block: (model.mean(block)[0], block.total_weight)

    def refit(_: PenalizedModel, theta: float) -> PenalizedModel:
        # The penalty is tuned again at the θ of the Poisson fit, and is then held.
        own = replace(family, parameter=theta)
        if len(tuned) == 1:
            tuned.append(_fit_family(rows, plan, own))
            return tuned[1]
        return _fit_family(rows, replace(plan, penalty=tuned[1].penalty), own)

    end = alternate(tuned[0], means_of, refit)
    if end is None and len(tuned) == 1:  # the counts are not overdispersed
        return tuned[0]
    model = end[0] if end else refit(tuned[1], np.inf)
    profiles = tuned[1].profiles if tuned[1].curve else model.profiles
    return replace(model, options=tuned[1].options, curve=tuned[1].curve, profiles=profiles)


def _fit_family(rows: Rows, plan: Plan, family: Family) -> PenalizedModel:
    event = event_of(rows, plan.positive)
    is_quadratic = family.name == "gaussian" and family.is_canonical
    likelihood = (SquaredError if is_quadratic else FamilyLikelihood)(family, event)
    model = _fit(rows, plan, likelihood, family)
    return model if event is None else as_classifier(model, PenalizedBinomial, event)


def _fit(rows: Rows, plan: Plan, likelihood: Likelihood, family: Family | None) -> PenalizedModel:
    design = rows.design
    scales = penalty_factors.scales_of(design, plan.unpenalized or (), plan.standardize)
    start = np.zeros((likelihood.shape[0], design.width))
    if isinstance(likelihood, FamilyLikelihood) and not likelihood.is_quadratic:
        likelihood, start[:, design.layout.constant] = _with_null_model(rows, likelihood)
    centred_rows, sparse_centres = penalty_factors.with_sparse_centred(rows)
    folds, penalties = None, plan.penalties or (None if scales.sizes.any() else [0.0])
    if penalties is None or len(penalties) > 1:
        folds = tuning_folds(plan.splitting, rows)
        centred_rows = replace(centred_rows, table=folds.assigned(rows.table, 0))
    trainings = TrainingSets.of(*folds.partition) if folds else TrainingSets()
    is_held = plan.mix == 0 and _is_iterated(centred_rows)
    data = (InMemory.of if is_held else _data)(centred_rows, likelihood, trainings)
    _require_variation(data, design, likelihood, folds)
    moments, places = data.moments, data.places
    if family is None:
        start[:, : design.intercept] = np.log(moments.responses[0])[:, None]
    in_folds = replace(rows, table=centred_rows.table)
    sizes = scales.sizes * penalty_factors.rarity_factors(in_folds, plan.standardize, trainings)
    own_scales = penalty_factors.Scales(sizes[:, places], scales.in_spreads[places])
    factors = penalty_factors.by_training_set(
        moments, own_scales, plan.mix, design.intercept, likelihood.is_quadratic
    )
    ties = None
    if plan.mix == 1:
        factors = penalty_factors.without_duplicates(factors, data, design.intercept)
        ties = penalty_factors.factor_ties(design, data, factors)
    solver = _path_solver(data, factors, start[:, places].ravel(), ties)
    in_design, slopes = np.argsort(places), np.tile(places >= design.intercept, len(start))

    def settled(solved: Floats) -> Floats:
        coef = solved.reshape(start.shape)[:, in_design]
        penalty_factors.settle_ties(design, scales.sizes, coef)
        return coef[:, places].ravel()

    spacing = ridge_spacing(start.size, likelihood.is_quadratic) if plan.mix == 0 else 1
    fold_weights = moments.held_weight[1:]
    search = Search(solver, fold_weights, slopes, settled if plan.mix == 1 else None, spacing)
    spreads = penalty_factors.spreads(moments.columns[0], moments.squares[0])
    if penalties is None and (starts := _path_starts(solver, factors, spreads, plan.mix)):
        is_wide = rows.census.nobs < design.width - design.intercept
        ratio = 0.01 if is_wide else 1e-4
        for largest in starts:
            if not search.tried or search.may_gain_below(largest * np.sqrt(ratio)):
                search.run_path(largest, ratio, may_rise=plan.mix < _LEAST_MIX)
                last = largest
        if plan.mix == 0 and spacing == 1 and not is_wide:  # others are slow with so little penalty
            search.run_to_lower_dip(last, ratio, design.n_classes > 0)
    else:
        search.run(penalties or [0.0])
    penalty = search.choose(plan.rule)

    def centred_at(penalty: float) -> Floats:
        coef = search.coefficients(penalty).reshape(start.shape)[:, in_design]
        coef[:, : design.intercept] -= (coef @ sparse_centres)[:, None]
        if likelihood.is_quadratic:
            coef[:, : design.intercept] += design.response_centre
        if len(coef) > 1:
            # Only differences between classes matter, so free coefficients are made to sum to zero.
            # A ridge's do so too, but for rounding.
            level = (scales.sizes == 0) | (plan.mix == 0)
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


def _with_null_model(rows: Rows, likelihood: FamilyLikelihood) -> tuple[FamilyLikelihood, Floats]:
    """Check the response. Return the loss to minimise, and a constant at which it is finite."""
    plain = without_terms(rows)
    likelihood, tally = with_response(plain, likelihood)
    # Without a barrier, steps jam where a mean first reaches the boundary. The weakest will do.
    weakest = (likelihood, *likelihood.barriers())[-1]
    return weakest, first_constant(plain, likelihood, tally)


def _is_iterated(rows: Rows) -> bool:
    """Whether conjugate gradients in memory would find a ridge sooner than its Hessian's factor."""
    n_values = rows.census.n_rows * rows.design.values_a_row
    is_small = n_values <= tuning.PENALIZED_GLADLY_HELD_VALUES
    return is_small and rows.design.width**3 > tuning.RIDGE_PRODUCTS_A_VALUE * n_values


def _data(rows: Rows, likelihood: Likelihood, trainings: TrainingSets) -> InMemory | Streamed:
    """Stream rows that are many beside their columns, and bring others into memory."""
    design, n_rows = rows.design, rows.census.n_rows
    size, n_values = likelihood.shape[0] * design.width, n_rows * design.values_a_row
    fits = (
        size <= tuning.PENALIZED_MOST_STREAMED
        and len(trainings.held) * design.width**2 <= tuning.PENALIZED_STREAMED_PRODUCTS
    )
    if likelihood.is_quadratic:
        is_tall = 2 * n_rows > size or size <= tuning.PENALIZED_ALWAYS_STREAMED
    else:  # borrowed Hessians serve only where each coefficient has many rows
        is_tall = n_rows > max(100 * size, 10_000)
    is_large = n_values > tuning.PENALIZED_GLADLY_HELD_VALUES and n_rows > size
    if fits and ((is_tall and size <= tuning.PENALIZED_GLADLY_STREAMED) or is_large):
        return Streamed(rows, likelihood, trainings)
    # Small folds are solved as a stack, from the fit to all rows. That start is sure to serve only
    # a loss that is convex everywhere.
    is_convex = likelihood.is_convex and not likelihood.is_restricted
    if is_convex and size <= tuning.STACKED_COEFFICIENTS and len(trainings.held) > 1:
        return Streamed(rows.cached(), likelihood, trainings)
    if n_values > limits.PENALIZED_HELD_VALUES:
        raise LimitError(
            f"With {counted(size, 'coefficient')} the rows must be held in memory, and their "
            f"{n_values:,} values are past the limit of {limits.PENALIZED_HELD_VALUES:,}. Use "
            "fewer rows or columns."
        )
    return InMemory.of(rows, likelihood, trainings)


def _path_solver(
    data: InMemory | Streamed, factors: PenaltyFactors, start: Floats, ties: Ties | None
) -> PathSolver:
    if isinstance(data, Streamed):
        if data.likelihood.is_quadratic:
            return CrossProducts(data, factors, ties)
        return BatchedPath(data, factors, start, ties)
    n_rows, columns = data.n_rows, data.columns
    is_wide = n_rows < min(columns.width, tuning.KERNEL_ROWS)
    is_wide &= len(start) >= tuning.KERNEL_COEFFICIENTS
    is_cheap = n_rows**3 < tuning.RIDGE_PRODUCTS_A_VALUE * columns.n_values
    if is_wide and is_cheap and not factors.lasso[0].any():
        return KernelRidge(data, factors, start)
    return WarmStartPath(data, factors, start, ties)


def _require_variation(
    data: InMemory | Streamed, design: Encoding, likelihood: Likelihood, folds: Folds | None
) -> None:
    """Refuse a training set whose response leaves nothing to model, and columns that overflow."""
    moments, name = data.moments, design.response.expr.text
    if not np.isfinite(moments.squares).all() or not np.isfinite(moments.response_squares).all():
        raise DataError("A term or the response is too large to square. Rescale its columns.")
    constant = penalty_factors.spreads(moments.responses, moments.response_squares) == 0
    if isinstance(likelihood, FamilyLikelihood) and design.offsets and not likelihood.is_quadratic:
        constant &= np.isin(moments.responses, likelihood.family.means)
    if constant.any():
        training, equation = np.argwhere(constant)[0].tolist()
        fault = f"{name!r} is the same in every row"
        if design.n_classes:
            absent = int(moments.responses[training].argmin())
            if isinstance(likelihood, FamilyLikelihood) and likelihood.event is not None:
                has_events = moments.responses[training, equation] > 0.5
                absent = abs(likelihood.event - int(has_events))
            fault = f"no row has {name} = {label_text(design.classes[absent])}"
        if not training or folds is None:
            raise DataError(f"The response is constant: {fault}, so there is nothing to model.")
        raise DataError(
            f"With fold {folds.name(data.trainings.held[training].item())!r} held out, {fault}, so "
            "no penalty can be chosen. Use other folds, merge rare classes, or give one penalty."
        )


def _path_starts(
    solver: PathSolver, factors: PenaltyFactors, spreads: Floats, mix: float
) -> list[float]:
    """Return the least penalty at which a lasso has no slopes, divided by the mix.

    Then, if the columns are not standardised, the same for each set in far smaller units.
    """
    scales = factors.scales[0]
    penalized = (scales > 0) & ~factors.barred[0]
    slopes = np.abs(solver.null_gradient()[penalized]) / scales[penalized]
    units = np.resize(spreads, len(penalized))[penalized] / scales[penalized]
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
