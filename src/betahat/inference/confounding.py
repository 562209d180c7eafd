"""Crude and adjusted estimates side by side, and the terms that make them differ."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from betahat.base.arrays import Bools, Floats
from betahat.base.display import Displayed, Grid, Summary, frame, number
from betahat.base.errors import BetahatError, DataError, collecting_warnings, listing
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.base.progress import track
from betahat.design import Block, Encoding, Rows
from betahat.design.block import Gram, times
from betahat.design.layout import Placed
from betahat.design.sample_design import Subpopulation
from betahat.design.subsets import formula_of, indicators_of, offset_indicators
from betahat.families.links import LOGIT
from betahat.inference.term_groups import by_inputs, group_columns, group_name, related_terms
from betahat.linalg.cholesky import orthogonalize
from betahat.models import specs
from betahat.results.fit import Fit
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel, has_coefficients
from betahat.vcov.wald import critical_value

if TYPE_CHECKING:
    import polars as pl

_MOST_NOTED = 10


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Confounding(Displayed):
    """Each coefficient with and without the other terms; see `confounding`."""

    formula: str
    nobs: float
    classes: tuple[Label, ...]  # for each entry of a multinomial fit; else empty
    terms: tuple[str, ...]
    crude: Floats
    crude_std_error: Floats
    adjusted: Floats
    adjusted_std_error: Floats
    moved_by: tuple[str | None, ...]  # the term with the largest omitted-variable bias that way
    notes: tuple[str, ...]

    @property
    def sign_changed(self) -> Bools:
        """Which estimates have opposite signs."""
        return np.asarray(np.sign(self.crude) * np.sign(self.adjusted) < 0)

    def tidy(self) -> "pl.DataFrame":
        """Return a row for each coefficient but the intercept."""
        import polars as pl

        return frame(self._columns()).cast({"term": pl.String, "moved_by": pl.String})

    def summary(self) -> Summary:
        """Describe the comparison as `print` shows it."""
        columns = self._columns()
        columns["sign_changed"] = ["yes" if changed else "" for changed in self.sign_changed]
        changes = [self._sign_note(place) for place in np.flatnonzero(self.sign_changed).tolist()]
        return Summary(
            f"Crude and adjusted estimates: {self.formula}",
            [("Rows", f"{self.nobs:,}, the same in every fit")],
            [Grid(columns)],
            notes=[*changes[:_MOST_NOTED], *self.notes],
        )

    def _columns(self) -> dict[str, Any]:
        return ({"class": list(self.classes)} if self.classes else {}) | {
            "term": list(self.terms),
            "crude": self.crude,
            "crude_std_error": self.crude_std_error,
            "adjusted": self.adjusted,
            "adjusted_std_error": self.adjusted_std_error,
            "sign_changed": self.sign_changed,
            "moved_by": list(self.moved_by),
        }

    def _sign_note(self, place: int) -> str:
        crude, adjusted = self.crude[place], self.adjusted[place]
        errors = np.array([self.crude_std_error[place], self.adjusted_std_error[place]])
        unclear = (np.abs([crude, adjusted]) < critical_value(0.95, np.inf) * errors).all()
        owner = f"{label_text(self.classes[place])}/" if self.classes else ""
        cause = f", mostly because of {self.moved_by[place]}" if self.moved_by[place] else ""
        note = (
            f"{owner}{self.terms[place]} changes sign, from {number(crude, 3)} alone to "
            f"{number(adjusted, 3)} adjusted{cause}."
        )
        return f"{note} Neither differs clearly from zero." if unclear else note


@checks_keywords
def confounding(fit: Fit, data: object) -> Confounding:
    """Set each term's estimate when fitted alone beside its estimate in `fit`.

    A crude estimate is adjusted for no column that its term does not read. So `x` and `I(x^2)` are
    fitted together, and an interaction keeps its parts, but each part is fitted without it. Every
    fit uses the same rows and options.

    Parameters
    ----------
    fit : Fit
        Any fit with coefficients and standard errors.
    data : frame, dict, path or source
        The data it was fitted on.

    Returns
    -------
    Confounding

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.logit("default ~ balance + income + student", "example:default")
    >>> found = bh.confounding(fit, "example:default")
    >>> print(found.crude[2].round(3), found.adjusted[2].round(3), found.moved_by[2])
    0.405 -0.647 balance
    """
    model = linear_model_of(fit, "confounding", "wald")
    if model.has("smooths"):
        raise BetahatError(
            "confounding compares coefficients, and those of a smooth mean nothing alone. Fit the "
            "model with and without a term, and compare tidy() or plot.terms."
        )
    if model.design.instruments:
        raise BetahatError(
            "confounding fits each term alone, which leaves none with its instruments. Fit iv with "
            "and without a control, and compare them with table."
        )
    design, comparisons = model.design, list(_crude_models(model.design))
    shape = model.centred.shape
    crude, movers = np.full((2, *shape), np.nan), np.full(shape, None)
    notes = _noncollapsibility_notes(model)
    adjusted, adjusted_errors = _by_column(model)
    if not any(comparison.others for comparison in comparisons):
        notes.append("There are no separate terms to adjust for, so the estimates are the same.")
    if parts := [group_name(each.own) for each in comparisons if each.interacts]:
        notes.append(
            f"The adjusted estimates of {listing(parts)} hold only where what they interact with "
            "is zero or at its baseline. marginal_effects averages over the rows."
        )
    with model.training_rows(data) as rows:
        if model.wald.lags:
            _require_same_order(model, rows)
        products = rows.reduce(_products).matrix()
        for own, fitted, others, _ in track(comparisons, len(comparisons), "Fitting terms alone"):
            columns = group_columns(own)
            places = np.isin(group_columns(fitted), columns)
            try:
                crude[..., columns] = _alone(model, rows, fitted)[..., places]
            except BetahatError as error:
                notes.append(f"{group_name(own)} could not be fitted alone: {error}")
            if others:
                shifts = _omitted_variable_biases(model, products, fitted, others)[..., places]
                biases = shifts * _direction(crude[0][:, columns], adjusted[:, columns])
                names = np.array([*map(group_name, others), None], object)
                strongest = np.where(biases.max(axis=0) > 0, biases.argmax(axis=0), -1)
                movers[:, columns] = names[strongest]
    shown = slice(int(design.intercept), None)
    terms = design.names[shown]
    return Confounding(
        formula=model.formula,
        nobs=model.nobs,
        classes=tuple(label for label in model.equation_labels for _ in terms),
        terms=tuple(terms * shape[0]),
        crude=crude[0, :, shown].ravel(),
        crude_std_error=crude[1, :, shown].ravel(),
        adjusted=adjusted[:, shown].ravel(),
        adjusted_std_error=adjusted_errors[:, shown].ravel(),
        moved_by=tuple(movers[:, shown].ravel()),
        notes=(*notes, *model.caveats),
    )


def _require_same_order(model: LinearModel, rows: Rows) -> None:
    """Refuse rows that give other HAC errors than the fit's. No checksum shows their order."""
    # A group of `by=` has the levels and knots of all groups, so alone it may be another model,
    # whose errors show nothing.
    try:
        with collecting_warnings():
            again = specs.fit_model(model.formula, rows.table, specs.spec_of(model))
    except BetahatError:
        return
    assert has_coefficients(again)

    errors = again.covariance.std_error, model.covariance.std_error
    known = [np.isfinite(own) for own in errors]

    def agree(first: Floats, second: Floats) -> bool:
        gaps = np.abs(first[known[0]] - second[known[1]])
        return bool((gaps <= 1e-3 * errors[1][known[1]]).all())

    if known[0].sum() == known[1].sum() and agree(again.coef, model.coef) and not agree(*errors):
        raise DataError(
            "HAC errors follow the order of the rows, and these are not in the order that the "
            "model was fitted on. Pass the training data as it was."
        )


def _noncollapsibility_notes(model: LinearModel) -> list[str]:
    """Warn of links whose estimates change on adjustment with no confounding at all."""
    with np.errstate(divide="ignore"):
        if np.isfinite(model.link.apply(np.ones(1))).all():  # the mean is not held below one
            return []
    what, neutral = f"Estimates on the {model.link.scale} scale shift", 0
    if model.link is LOGIT:
        what, neutral = "Estimates are log odds. Odds ratios shift", 1
    return [
        f"{what} on adjustment even without confounding, moving away from {neutral} "
        "when the other terms predict the outcome. Average marginal effects do not."
    ]


def _by_column(model: LinearModel) -> Floats:
    """Return estimates and standard errors as (2, equations, columns); NaN for the intercept."""
    slopes = range(model.design.intercept, model.design.width)
    values = np.array([model.coef, model.covariance.std_error])[:, model.places(slopes)]
    table = np.full((2, *model.centred.shape), np.nan)
    table[..., slopes.start :] = values.reshape(2, len(model.centred), len(slopes))
    return table


class _CrudeModel(NamedTuple):
    """Terms that read the same columns, and how the model's terms stand to them."""

    own: list[Placed]
    fitted: list[Placed]  # the crude model: these, and the terms that read only some of the columns
    others: list[list[Placed]]  # the rest, in the groups that may be named for a change
    interacts: bool  # whether another term reads these columns and more


def _crude_models(design: Encoding) -> Iterator[_CrudeModel]:
    groups = related_terms(design)
    for group in groups:
        unrelated = [other for other in groups if other is not group]
        related = by_inputs(design, group)
        for inputs, own in related.items():
            within = [item for key, items in related.items() if key <= inputs for item in items]
            beyond = [items for key, items in related.items() if not key <= inputs]
            within.sort(key=lambda item: item.columns.start)
            yield _CrudeModel(own, within, beyond + unrelated, any(key > inputs for key in related))


def _direction(crude: Floats, adjusted: Floats) -> Floats:
    """Return the sign of crude less adjusted; zero if they differ by rounding, or one is NaN."""
    moved = ~np.isclose(crude, adjusted, rtol=1e-9, atol=0)
    return np.asarray(moved * (1.0 * (crude > adjusted) - (crude < adjusted)))


def _needs_intercept(design: Encoding, group: list[Placed]) -> bool:
    """Whether the model spans a constant, and not by this group's own columns."""
    constant = design.layout.constant
    return bool(constant) and constant.start not in group_columns(group)


def _alone(model: LinearModel, rows: Rows, group: list[Placed]) -> Floats:
    """Fit one group, giving estimates and standard errors as (2, equations, columns)."""
    design = model.design
    intercept = _needs_intercept(design, group)
    formula = formula_of(design, [item.term for item in group], intercept)
    table = Subpopulation.of(rows.table, design.sample)
    with collecting_warnings():  # the full fit has given them already
        alone = specs.fit_model(formula, table, specs.spec_of(model))
    assert has_coefficients(alone)
    marks = set(offset_indicators(design)).union(*(indicators_of(design, x.term) for x in group))
    n_added = len(marks.difference(item.term for item in group))  # by `impute`
    if alone.design.width != intercept + len(group_columns(group)) + n_added:
        raise BetahatError("its factors would be coded differently. Add its parts to the formula.")

    # An interaction's variables may come in another order in the shorter formula.
    def key(name: str) -> tuple[str, ...]:
        return tuple(sorted(name.split(":")))

    places = {key(name): place for place, name in enumerate(alone.design.names)}
    wanted = [places.get(key(design.names[column]), -1) for column in group_columns(group)]
    return np.where(np.array(wanted) < 0, np.nan, _by_column(alone)[..., wanted])


def _products(block: Block) -> Gram:
    return block.with_columns(block.ones[None]).gram(times(block.total_weight, block.trials))


def _omitted_variable_biases(
    model: LinearModel, products: Floats, group: list[Placed], others: list[list[Placed]]
) -> Floats:
    """Regress each other group's part of the fit on this group, as (others, equations, columns).

    For least squares these add up to the crude estimate less the adjusted one, in any order.
    """
    design, own = model.design, group_columns(group)
    base = [design.width, *own] if _needs_intercept(design, group) else own
    factored = orthogonalize(products[np.ix_(base, base)])
    # With the user's origin, which matters where the group's own columns give the constant.
    across = products[base, :-1] + np.outer(products[base, -1], design.column_centres)
    parts = [across[:, used] @ model.centred[:, used].T for used in map(group_columns, others)]
    shifts = factored.compact_inverse @ np.hstack(parts)
    return shifts[-len(own) :].T.reshape(len(others), len(model.centred), len(own))
