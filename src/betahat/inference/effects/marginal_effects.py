"""Average marginal effects, with standard errors by the delta method.

An effect is a difference between two average predictions, made with one input changed in every
row: to each level of a factor, from 0 to 1, or by a small step up and down. So transforms and
interactions need no rules of their own. A ratio is such a difference between their logs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base import limits, tolerances
from betahat.base.arrays import Floats
from betahat.base.display import Displayed, Summary, frame
from betahat.base.errors import BetahatError, LimitError, listing, require_choice, warn
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label
from betahat.design import Unseen
from betahat.families.links import IDENTITY, LOG
from betahat.inference.effects.average_predictions import (
    average_by,
    averaged_model,
    averaging_facts,
    df_of,
    errors_text,
    estimates_and_gradients,
    names_in,
    outcome_text,
    predictor_rows,
    require_scale,
    with_errors_if_any,
    with_groups,
)
from betahat.inference.effects.changes import change_sums, plan_changes
from betahat.inference.effects.contrast_weights import Weights, read_weights
from betahat.inference.effects.contrasts import ADJUSTMENTS, Contrasts, contrasts_of
from betahat.inference.effects.each_level import EachLevel
from betahat.inference.effects.estimates import Estimates
from betahat.inference.term_groups import inputs_of
from betahat.linalg.matrices import Matrix, scale_rows, stack_rows
from betahat.results.fit import Fit
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel
from betahat.vcov.wald import ONLY_ROUNDING, estimates_grid, exponentiated, wald_columns

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MarginalEffects(Displayed):
    """Average changes in a prediction; see `marginal_effects`."""

    formula: str
    outcome: str  # what changes, in words
    classes: tuple[Label, ...]  # for each entry, if every class has its own effects; else empty
    terms: tuple[str, ...]
    contrasts: tuple[str, ...]  # "slope", one level less or over the baseline, or "+1"
    groups: Mapping[str, tuple[Label, ...]]  # each entry's level in each column of `by`
    scale: str
    estimate: Floats
    std_error: Floats
    test_df: Floats | float  # one for each effect, if they differ
    errors: str
    notes: tuple[str, ...]
    _model: LinearModel
    _gradients: Matrix
    _rounding: Floats  # of (estimate, std_error); for ratios, of their logs
    _facts: tuple[tuple[str, str], ...]

    @cached_property
    def vcov(self) -> Floats:
        """The covariance matrix of `estimate`."""
        if len(self.estimate) > limits.EFFECTS_IN_VCOV:
            raise LimitError(
                f"vcov takes up to {limits.EFFECTS_IN_VCOV:,} effects, and these are "
                f"{len(self.estimate):,}. Use contrast, or fewer groups."
            )
        return self._estimates.vcov

    @checks_keywords
    def contrast(
        self, weights: Weights, *, across: str | Sequence[str] | None = None, adjust: str = "none"
    ) -> Contrasts:
        """Estimate and test weighted sums of the effects; of ratios, on the log scale.

        The arguments are those of `Means.contrast`. By default the weights run across the groups
        of `by`, or if there are none, across the effects.

        Examples
        --------
        >>> import betahat as bh
        >>> fit = bh.ols("Sales ~ Price * US", "example:carseats")
        >>> effects = bh.marginal_effects(fit, "example:carseats", by="US")
        >>> effects.contrast("pairwise").tidy()["contrast"][0]
        'slope; No - Yes'
        """
        require_choice("adjust", adjust, ADJUSTMENTS)
        labels = with_groups(self.groups, self._names)
        by = list(labels)[: len(self.groups)]
        found = read_weights(weights, labels, across, by or ["term", "contrast"])
        compared = self._estimates.on_scale(LOG if self.scale == "ratio" else IDENTITY)
        facts = (*self._facts, ("Std. errors", self.errors))
        title = "Contrasts", "average marginal effects"
        found = found.with_one_name("contrast")
        return contrasts_of(compared, found, title, facts, adjust, by, self._rounding)

    def tidy(self, level: float = 0.95) -> "pl.DataFrame":
        """Return a row for each effect, with intervals at `level`.

        A ratio's test and interval are made on the log scale.
        """
        return frame(self._columns(level))

    def summary(self) -> Summary:
        """Describe the effects as `print` shows them."""
        grid = estimates_grid(self._columns(0.95), self.test_df)
        facts = [
            ("Ratio of" if self.scale == "ratio" else "Change in", self.outcome),
            *self._facts,
            ("Std. errors", "delta method, " * self._model.has("wald") + self.errors),
        ]
        return Summary(f"Average marginal effects: {self.formula}", facts, [grid], (), self.notes)

    @np.errstate(divide="ignore", invalid="ignore")
    def _columns(self, level: float) -> dict[str, Any]:
        estimate, error = self.estimate, self.std_error
        if self.scale == "ratio":
            logs = wald_columns(np.log(estimate), error / estimate, self.test_df, level)
            tests = exponentiated(logs) | {"estimate": estimate, "std_error": error}
        else:
            tests = wald_columns(estimate, error, self.test_df, level)
        return with_groups(self.groups, self._names | with_errors_if_any(self._model, tests))

    @property
    def _names(self) -> dict[str, list[Any]]:
        classes = {"class": list(self.classes)} if self.classes else {}
        return classes | {"term": list(self.terms), "contrast": list(self.contrasts)}

    @property
    def _estimates(self) -> Estimates:
        # An effect that separation leaves without an error passes none on.
        is_separated = np.isnan(self.std_error) & self._model.is_separated
        gradients = scale_rows(self._gradients, np.where(is_separated, np.nan, 1.0))
        zeros = np.zeros(len(self.estimate))
        return Estimates(self._model, IDENTITY, self.estimate, gradients, zeros, zeros, zeros)


@checks_keywords
def marginal_effects(
    fit: Fit,
    data: object,
    *,
    by: str | Sequence[str] | None = None,
    scale: str = "difference",
    unseen: Unseen = None,
) -> MarginalEffects:
    """Average, over some rows, how much each variable changes the prediction.

    A number's effect is the slope, through every transform and interaction that it enters. A
    factor's is the change from its baseline to each level, and that of a number which takes only 0
    and 1 is the change from 0 to 1. Effects are changes in the mean, which for classes is a
    probability. Counts, trials and sampling weights weight the average.

    Parameters
    ----------
    fit : Fit
        Any fit with coefficients. Its covariance gives the standard errors; a penalised fit
        has none.
    data : frame, dict, path or source
        Rows with the predictors: those it was fitted on, a subgroup such as the treated, or others.
    by : str or list of str, optional
        Columns of `data`, within each of whose groups to average.
    scale : {"difference", "ratio"}
        "ratio" divides one average prediction by the other, which for a probability is a risk
        ratio. A number's is for one unit more in every row.
    unseen : {"error", "missing"}, optional
        "missing" leaves out the rows that have a level which the model was not fitted on.

    Returns
    -------
    MarginalEffects

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ balance + student", "example:default")
    >>> bh.marginal_effects(fit, "example:default").estimate[1].round(3).item()
    -0.015
    """
    model = linear_model_of(fit, "marginal_effects", absorbed=True)
    within = names_in("by", by)
    model, random_facts = averaged_model(model, within, over_rows=True)
    require_scale(model, scale, ("difference", "ratio"))
    if model.link is not IDENTITY or scale == "ratio":  # otherwise, fixed effects cancel
        kind = "on the ratio scale" if model.link is IDENTITY else f"under a {model.link.name} link"
        model.design.require_no_effects(f"marginal_effects {kind}")
    with predictor_rows(model, data, within, unseen) as rows:
        design, held, changes = plan_changes(model, rows)
        changes = [own for own in changes if design.keys.keys().isdisjoint(own.inputs)]
        if not changes:
            raise BetahatError("The model has no variables, so no effects. Add a term.")
        contrasts = [text for change in changes for text in change.contrasts(scale)]
        n_means = len(model.mean_labels) or 1
        factors = {name: EachLevel(model, design, name) for name in held}
        total = partial(change_sums, model, design, held, changes, factors, scale)
        require_few = partial(_require_few_effects, n_means * len(contrasts))
        groups, averages = average_by(model, rows, within, total, require_few)
    sums, n_families = stack_rows(averages), len(groups) * n_means
    rows_of = np.arange(sums.shape[0]).reshape(len(groups), -1)
    compared, origins = (own.ravel() for own in np.hsplit(rows_of, [-n_means * len(changes)]))
    estimate, gradients = _compared(model, sums[compared], len(groups), scale)
    owners = [change for change in changes for _ in change.contrasts(scale)]
    n_owned = [len(change.contrasts(scale)) for change in changes]
    rounding = _rounding(model, sums[origins], scale).repeat(n_owned * n_families, axis=1)
    if n_means > 1:  # the entries go in order of class
        order = np.arange(len(estimate)).reshape(len(groups), n_means, -1).swapaxes(0, 1).ravel()
        estimate, gradients, rounding = estimate[order], gradients[order], rounding[:, order]
    infinite = _separated_inputs(model)
    separated = np.array([not infinite.isdisjoint(own.inputs) for own in owners] * n_families)
    is_stepped = [not (own.levels or own.is_straight or scale == "ratio") for own in owners]
    owners *= n_families
    std_error, is_untestable = np.full(len(owners), np.nan), np.zeros(len(owners), bool)
    if model.has("wald"):
        std_error = np.where(separated, np.nan, np.sqrt(model.covariance.variances(gradients)))
        is_untestable = model.covariance.is_untestable(gradients)
    nothing = float(scale == "ratio")
    found = np.array([np.abs(estimate - nothing), std_error])
    if (is_zero := (found <= rounding).all(axis=0)).any():  # whose ratio would pass for a statistic
        estimate[is_zero], std_error[is_zero] = nothing, 0.0
        gradients = scale_rows(gradients, np.where(is_zero, 0.0, 1.0))
    found[0] += std_error
    rounding += tolerances.SLOPE_ROUNDING * np.tile(is_stepped, n_families) * found
    terms, notes = np.array([own.term for own in owners], object), []
    if lost := dict.fromkeys(terms[np.isnan(estimate) & ~separated]):
        notes.append(
            f"No estimate for some effects of {listing(lost)}: the data cannot tell them from "
            "other terms or lacks a combination of levels, or the link or the scale has no "
            "value there. Drop terms or merge levels."
        )
    if separated.any():
        # The mean is a step there: flat at every row, and infinitely steep between two.
        estimate[separated & [not own.levels for own in owners]] = np.nan
        names = listing(dict.fromkeys(terms[separated]))
        notes.append(
            f"Separation leaves the effects of {names} without standard errors, and a number "
            "among them without a slope. Drop terms, or for logit use firth=True."
        )
    if untestable := dict.fromkeys(terms[is_untestable]):
        reason = (
            "they rest on only one or two clusters. Testing them takes more clusters."
            if model.covariance.has_clusters
            else f"their robust variance is {ONLY_ROUNDING}"
        )
        notes.append(f"No standard error for some effects of {listing(untestable)}: {reason}")
    warn(*notes)
    labels = [group for group in groups for _ in contrasts] * n_means
    return MarginalEffects(
        formula=model.formula,
        outcome=outcome_text(model),
        classes=tuple(k for k in model.mean_labels for _ in range(len(groups) * len(contrasts))),
        terms=tuple(terms),
        contrasts=tuple(contrasts) * n_families,
        groups=dict(zip(within, zip(*labels, strict=True), strict=True)),
        scale=scale,
        estimate=estimate,
        std_error=std_error,
        test_df=df_of(model, gradients),
        errors=errors_text(model),
        notes=(*notes, *model.caveats),
        _model=model,
        _gradients=gradients,
        _rounding=rounding,
        _facts=(*averaging_facts(model), *random_facts),
    )


def _require_few_effects(a_group: int, n_groups: int) -> None:
    if a_group * n_groups > limits.EFFECTS:
        raise LimitError(
            f"With {a_group:,} effects in each group, that passes the limit of "
            f"{limits.EFFECTS:,}. Use fewer groups or levels."
        )


@np.errstate(divide="ignore", invalid="ignore")
def _compared(model: LinearModel, sums: Matrix, n_groups: int, scale: str) -> tuple[Floats, Matrix]:
    """Return differences or ratios from each group's `change_sums` in turn, and their gradients."""
    means, gradients = estimates_and_gradients(model, sums)
    if scale == "difference":
        return means, gradients
    after, before = np.arange(len(means)).reshape(n_groups, 2, -1).swapaxes(0, 1).reshape(2, -1)
    means = np.where(means < 0, np.nan, means)
    ratios = means[after] / means[before]
    moves = gradients[after] - scale_rows(gradients[before], ratios)
    return ratios, scale_rows(moves, 1 / means[before])


@np.errstate(divide="ignore", invalid="ignore")
def _rounding(model: LinearModel, origins: Matrix, scale: str) -> Floats:
    """Return the rounding in the (values, errors) of effects, given the sums they start from."""
    means, gradients = estimates_and_gradients(model, origins)
    variances = model.wald.compact.quadratic(gradients) if model.has("wald") else 0 * means
    sizes: Floats = np.array([np.abs(means) + (errors := np.sqrt(np.abs(variances))), errors])
    if scale == "ratio":
        sizes /= np.abs(means)
    return tolerances.EFFECT_ROUNDING * sizes


def _separated_inputs(model: LinearModel) -> set[str]:
    if np.isfinite(model.coef).all():
        return set()
    infinite, terms = ~np.isfinite(model.coef) & ~model.aliased, model.design.layout.terms
    items = (item for item in terms if infinite[model.places(item.columns)].any())
    return {name for item in items for name in inputs_of(model.design, item)}
