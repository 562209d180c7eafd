"""Fit a generalised linear model: check the response, find the maximum, and measure the fit."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from betahat.arrays import Bools, Floats
from betahat.design import Block, Rows
from betahat.design.block import times, total
from betahat.design.separating import without_separating_stand_ins
from betahat.design.subsets import without_terms
from betahat.errors import BetahatError, ConvergenceError, DataError, listing, warn
from betahat.levels import Label, positive_index
from betahat.models.linear.families import Gaussian, NegativeBinomial
from betahat.models.linear.family import Family
from betahat.models.linear.family_likelihood import FamilyLikelihood
from betahat.models.linear.fitting.absorbed_glm import maximize_absorbed, resume_absorbed
from betahat.models.linear.fitting.negative_binomial import maximize_with_theta
from betahat.models.linear.fitting.second_peak import higher_peak, may_have_two_peaks
from betahat.models.linear.fixed_effects import pruned
from betahat.models.linear.generalized import BinomialModel, GlmModel
from betahat.models.linear.likelihood_model import LikelihoodModel, fields_of, finished
from betahat.models.linear.links import INVERSE
from betahat.models.linear.wald import EXACT_FIT, NO_RESIDUAL_DF, Wald
from betahat.models.solvers.firth import maximize_firth
from betahat.models.solvers.maximum_likelihood import Maximum, maximize, resume
from betahat.models.solvers.objective import Objective

_EXACT = 1e-20  # a dispersion, as a share of the null model's, that is only rounding
_ABSURD = 100  # a fitted mean, as a multiple of the largest response

# A sum over the rows, or what gives a block's share of it.
_Sum: TypeAlias = float | Callable[[Block], float]


@dataclass(frozen=True)
class _Range:
    low: float = 0.0
    high: float = 0.0

    def merge(self, other: "_Range") -> "_Range":
        return _Range(min(self.low, other.low), max(self.high, other.high))


class _PositiveGaussian(Gaussian):
    """Keeps a step from jumping the inverse link's pole, beyond which a row's mean is trapped."""

    means = (0.0, np.inf)


class Tally(NamedTuple):
    """What one look at the response finds."""

    mass: float  # the total weight, trials included
    weight: float  # the total weight without them
    total: float  # of the weighted response
    squares: float
    n_on_boundary: int = 0
    offset_total: float = 0.0
    offsets: _Range = _Range()
    n_negative: int = 0

    @property
    def mean(self) -> float:
        """The weighted mean of the response."""
        return self.total / self.mass


def fit_generalized(
    rows: Rows,
    name: str,
    family: Family,
    options: dict[str, Any],
    *,
    whole_counts: bool = False,
) -> GlmModel:
    """Fit a generalised linear model to rows already prepared.

    `options` may hold `positive`, `firth`, `solver`, `vcov` and `lags`. With `whole_counts`, a
    response whose variance the family fixes must count something.
    """
    event = event_of(rows, options.get("positive"))
    likelihood = FamilyLikelihood(family, event)
    if rows.design.absorbed:
        _require_plain_newton(options)
        rows = pruned(rows, partial(_at_ends, likelihood))
    design, plain = rows.design, without_terms(rows)
    tally = _tally(plain, likelihood, whole_counts)
    sampling = event is not None and design.roles.weights is not None
    scale = design.census.nobs / tally.weight if sampling else 1.0
    likelihood = replace(
        likelihood,
        weight_scale=scale,
        typical_mean=_typical_mean(family, tally, design.response.expr.text),
        meets_boundary=tally.n_on_boundary > 0,
    )
    # The solver's tolerances take the loss to be a log likelihood, so its units are divided out.
    unit = _rough_dispersion(family, tally, likelihood.typical_mean, design.census.nobs) * scale
    unit = unit if family.estimates_dispersion else 1.0
    solving = replace(likelihood, weight_scale=scale / unit)
    found, family, theta_std_error = _maximize(rows, solving, tally, options)
    likelihood, solving = replace(likelihood, family=family), replace(solving, family=family)

    fields = fields_of(found, rows)
    fields |= {
        "name": name,
        "options": design.roles.options() | options,
        "family_name": family.name,
        "link_name": family.link.name,
        "family_parameter": family.parameter,
        "theta_std_error": theta_std_error,
        "weight_scale": scale,
        "steps": tuple(step.times(unit) for step in found.history),
    }
    deviance = fields["deviance"] = fields["deviance"] * unit
    fields["inference"] = Wald(fields["inference"].inverse.times(1 / unit), np.inf)
    firth = bool(options.get("firth"))
    saturated: _Sum = np.nan
    shortfall = 0.0
    if family.has_likelihood and not sampling:
        saturated, shortfall = _log_likelihood(plain, likelihood, tally, deviance)
    null_loss, saturated = _in_one_pass(plain, _null_loss(rows, solving, tally, firth), saturated)
    fields |= {"null_deviance": 2 * unit * null_loss, "log_likelihood": saturated - shortfall}
    model = GlmModel(**fields) if event is None else BinomialModel(**fields, event=event)
    if family.estimates_dispersion:
        model = _with_dispersion(model, rows, found.pearson * unit)
        if model.dispersion < _EXACT * unit / scale:
            warn(EXACT_FIT)
            model = model.with_note(EXACT_FIT)
    if design.absorbed:
        model = _with_fixests_correction(model)
    if theta_std_error is not None and np.isinf(family.parameter):
        note = (
            "The counts vary no more than Poisson's, so theta is infinite and the fit is Poisson."
        )
        warn(note)
        model = model.with_note(note)
    if not family.is_convex:
        model = _with_plateau_note(model, rows)
    return finished(model, found, rows)


def require_one_outcome(positive: Label | None, trials: str | None) -> None:
    """Refuse a positive class for a response that counts successes."""
    if trials is not None and positive is not None:
        raise BetahatError("With trials=, the response counts successes. Leave positive out.")


def _require_plain_newton(options: dict[str, Any]) -> None:
    if options.get("firth") or options.get("solver", "newton") != "newton":
        option = "firth=True" if options.get("firth") else "solver='gradient'"
        raise BetahatError(
            f"{option} cannot absorb fixed effects. Leave it out, or give the factors as terms."
        )


def _at_ends(likelihood: FamilyLikelihood, block: Block) -> list[Bools]:
    """Mark the responses at each end of the possible means."""
    y = likelihood.response(block)
    return [y == end for end in likelihood.family.means if np.isfinite(end)]


def without_separating(rows: Rows, family: Family) -> Rows:
    """Leave out what `impute` and `lump` added for rows that are all at one end of the means."""
    likelihood = FamilyLikelihood(family, event_of(rows, None))
    return without_separating_stand_ins(
        rows, lambda block: [~at_end for at_end in _at_ends(likelihood, block)]
    )


def _with_plateau_note(model: GlmModel, rows: Rows) -> GlmModel:
    """Warn where the best fit gives up on some rows, whose loss is no worse at any larger mean."""
    largest = rows.reduce(lambda block: [(model.mean(block).max(), np.abs(block.y).max())])
    mean, y = np.max(largest, axis=0)
    if not mean > _ABSURD * y:
        return model
    [note] = warn(
        f"Fitted means reach {mean:.3g}, though no response is over {y:.3g}, as the "
        f"{model.family.name} family hardly penalises too large a mean. Do not rely on this fit: "
        "take logs of skewed predictors, or use family='gamma'."
    )
    return model.with_note(note)


def _with_fixests_correction(model: GlmModel) -> GlmModel:
    """Multiply the classical covariance by (n − 1)/(n − k), where k counts the fixed effects."""
    wald, df = model.wald, model.df_residual
    scale = wald.scale * ((model.nobs - 1) / df if df > 0 else np.nan)
    return replace(model, inference=replace(wald, scale=scale))


def event_of(rows: Rows, positive: Label | None) -> int | None:
    """Return the class code of a success; None for a response of numbers."""
    design = rows.design
    if design.roles.trials:
        return 1
    if not design.class_totals:
        return None
    if len(classes := design.classes) > 2:
        raise DataError(
            f"This model needs two classes, but {design.response.expr.text!r} has {len(classes)}: "
            f"{listing(classes)}. Use multinomial; or, for counts of successes, give trials=."
        )
    return positive_index(classes, positive)


def _tally(plain: Rows, likelihood: FamilyLikelihood, whole_counts: bool) -> Tally:
    design = plain.design
    if design.class_totals and not (design.offsets or design.roles.weights):
        assert likelihood.event is not None
        nobs, events = design.census.nobs, design.class_totals[likelihood.event]
        return Tally(nobs, nobs, events, events, len(likelihood.family.boundary))
    name = design.response.expr.text

    def look(block: Block) -> Tally:
        y, mass = likelihood.response(block) + 0.0, times(block.mass, block.trials)
        _require_possible(likelihood.family, name, block, y, whole_counts)
        ones, offset = block.dense[0], np.zeros(1) if block.offset is None else block.offset
        return Tally(
            total(ones, mass),
            total(ones, block.mass),
            total(y, mass),
            total(y * y, mass),
            sum(int((y == end).sum()) for end in likelihood.family.boundary),
            0.0 if block.offset is None else total(offset, mass),
            _Range(float(offset.min()), float(offset.max())),
            int(np.count_nonzero(y < 0)),
        )

    return plain.reduce(look)


def _require_possible(family: Family, name: str, block: Block, y: Floats, whole: bool) -> None:
    """Refuse a response that the family cannot give, naming a row."""
    words, possible = family.responses
    if block.trials is not None:
        if (wrong := ~possible(y) | (block.y != np.floor(block.y))).any():
            index = int(wrong.argmax())
            raise DataError(
                f"With trials=, {name!r} must count successes, from 0 to the number of trials, but "
                f"{block.batch.row_name(index)} has {block.y[index]:g} of "
                f"{block.trials[index]:g}. For a proportion, multiply it by the trials."
            )
    elif (wrong := ~possible(y)).any():
        index = int(wrong.argmax())
        raise DataError(
            f"The {family.name} family needs a response that is {words}, but {name!r} is "
            f"{y[index]:g} in {block.batch.row_name(index)}. Correct it, or choose another family."
        )
    elif whole and not family.estimates_dispersion and (wrong := y != np.floor(y)).any():
        # A rate or a share will do, if its weight is the exposure or the number of trials.
        counts = y if block.weights is None else y * block.weights
        if (wrong := wrong & (np.abs(counts - np.rint(counts)) > 1e-3)).any():
            index = int(wrong.argmax())
            quasi = "quasipoisson" if family.counts_events else "quasibinomial"
            raise DataError(
                f"The {family.name} family's standard errors need counts, but {name!r} is "
                f"{y[index]:g} in {block.batch.row_name(index)}. Use family={quasi!r}, or "
                "vcov='HC0'."
            )


def _typical_mean(family: Family, tally: Tally, name: str) -> float:
    """Return the response's mean; or its size, where the link has no value for that mean."""
    mean, size = tally.mean, float(np.sqrt(tally.squares / tally.mass))
    if not family.means[0] < mean < family.means[1]:
        if family.means[1] == 1:
            raise DataError("Every trial has the same outcome, so there is only 1 class to model.")
        raise DataError(f"{name!r} is 0 in every row, so there is nothing to model.")
    with np.errstate(all="ignore"):
        usable = np.isfinite(family.link.apply(np.array(mean))) and abs(mean) > size / 1e3
    return mean if usable or np.isfinite(family.means[0]) else size or 1.0


def _rough_dispersion(family: Family, tally: Tally, typical: float, nobs: float) -> float:
    """Return the dispersion of the null model, to within an order of magnitude."""
    spread = max(tally.squares - tally.total * tally.mean, 1e-14 * tally.mass * typical**2)
    return float(spread / nobs / family.variance(np.array(typical)))


def _maximize(
    rows: Rows, likelihood: FamilyLikelihood, tally: Tally, options: dict[str, Any]
) -> tuple[Maximum, Family, float | None]:
    """Return the maximum, the family there, and the standard error of any θ."""
    family, design = likelihood.family, rows.design
    can_stay_positive = (design.intercept or design.absorbed) and not tally.n_negative
    if isinstance(family, Gaussian) and family.link is INVERSE and can_stay_positive:
        likelihood = replace(likelihood, family=_PositiveGaussian(INVERSE))
    constant = _first_constant(without_terms(rows), likelihood, tally)

    def search(own: FamilyLikelihood, near: Maximum | None = None) -> Maximum:
        if rows.design.absorbed:
            return (
                resume_absorbed(rows, own, near) if near else maximize_absorbed(rows, own, constant)
            )
        if near:
            return resume(rows, own, near)
        return maximize(rows, own, constant, options.get("solver", "newton"))

    if isinstance(likelihood.family, NegativeBinomial):
        return maximize_with_theta(rows, likelihood, search)
    if options.get("firth"):
        return maximize_firth(rows, likelihood, constant), likelihood.family, None
    found = search(likelihood)
    if may_have_two_peaks(likelihood) and not design.absorbed:
        found = higher_peak(rows, likelihood, found)
    return found, family, None


def null_constant(rows: Rows, likelihood: FamilyLikelihood) -> Floats:
    """Check the response, and return a constant that gives every row a possible mean."""
    plain = without_terms(rows)
    tally = _tally(plain, likelihood, whole_counts=False)
    typical = _typical_mean(likelihood.family, tally, rows.design.response.expr.text)
    return _first_constant(plain, replace(likelihood, typical_mean=typical), tally)


def _first_constant(plain: Rows, likelihood: FamilyLikelihood, tally: Tally) -> Floats:
    """Return a constant that, with any offsets, gives every row a possible mean."""
    eta = likelihood.family.link.apply(np.array([likelihood.typical_mean]))
    constants = [
        eta - shift
        for shift in (tally.offset_total / tally.mass, tally.offsets.low, tally.offsets.high)
    ]
    if plain.design.offsets and likelihood.is_restricted:
        objective = Objective(plain.reduce, likelihood)
        return min(constants, key=lambda constant: objective(constant, False).loss)
    return constants[0]


def _in_one_pass(plain: Rows, *sums: _Sum) -> list[float]:
    shares = [each for each in sums if callable(each)]
    found = iter(plain.reduce(lambda block: tuple(f(block) for f in shares)) if shares else ())
    return [next(found) if callable(each) else each for each in sums]


def _null_loss(rows: Rows, likelihood: FamilyLikelihood, tally: Tally, firth: bool) -> _Sum:
    """Return the loss with no terms but any intercept and offsets."""
    design, plain, family = rows.design, without_terms(rows), likelihood.family
    has_constant = design.intercept or bool(design.absorbed)
    if design.offsets and has_constant:
        solve = maximize_firth if firth else maximize
        with suppress(ConvergenceError):
            return solve(plain, likelihood, _first_constant(plain, likelihood, tally)).loss
        return np.nan
    if not has_constant:
        loss = Objective(plain.reduce, likelihood)(np.zeros(1), False).loss
        return loss if np.isfinite(loss) else np.nan
    scale = likelihood.weight_scale
    mean = np.array([(tally.total * scale + firth / 2) / (tally.mass * scale + firth)])
    if design.class_totals:
        sizes = np.array([tally.mass - tally.total, tally.total]) * scale
        return total(family.half_deviance(np.array([False, True]), mean), sizes)

    def loss_at_mean(block: Block) -> float:
        halves = family.half_deviance(likelihood.response(block), mean)
        return total(halves, times(likelihood.weights(block), block.counts))

    return loss_at_mean


def log_likelihood_by_deviance(rows: Rows, model: LikelihoodModel) -> Callable[[float], float]:
    """Return what gives the log likelihood of the same model on other terms, from its deviance."""
    if not (isinstance(model, GlmModel) and model.family.estimates_dispersion):
        return lambda deviance: model.log_likelihood + (model.deviance - deviance) / 2
    plain, likelihood = without_terms(rows), model.likelihood
    tally = _tally(plain, likelihood, whole_counts=False)

    def at(deviance: float) -> float:
        saturated, shortfall = _log_likelihood(plain, likelihood, tally, deviance)
        return _in_one_pass(plain, saturated)[0] - shortfall

    return at


def _log_likelihood(
    plain: Rows, likelihood: FamilyLikelihood, tally: Tally, deviance: float
) -> tuple[_Sum, float]:
    """Return the saturated model's log likelihood, and how far the fit's falls short of it."""
    design, family = plain.design, likelihood.family
    if design.class_totals:
        return 0.0, deviance / 2
    if not (dispersion := family.fitted_dispersion(deviance, design.census.nobs, tally.mass)):
        return np.inf, 0.0

    def saturated(block: Block) -> float:
        y, weights = likelihood.response(block), likelihood.weights(block)
        return total(family.saturated(y, weights, dispersion), block.counts)

    return saturated, deviance / (2 * dispersion)


def _with_dispersion(model: GlmModel, rows: Rows, pearson: float) -> GlmModel:
    """Scale the covariance by the dispersion, given Pearson's statistic if that is known."""
    df, dispersion = model.df_residual, np.nan
    if df > 0:
        if not np.isfinite(pearson):
            pearson = rows.reduce(partial(_pearson_squares, model))
        dispersion = pearson / df
    else:
        warn(NO_RESIDUAL_DF)
        model = model.with_note(NO_RESIDUAL_DF)
    wald = Wald.scaled(model.wald.inverse, df, dispersion)
    return replace(model, pearson_dispersion=dispersion, inference=wald)


def _pearson_squares(model: GlmModel, block: Block) -> float:
    return total(np.nan_to_num(model.both_residuals(block).pearson) ** 2, block.counts)
