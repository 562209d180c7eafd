"""Adjusted means: a model's predictions at chosen levels, averaged over its other predictors."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from betahat.base.arrays import Floats
from betahat.base.display import Displayed, Summary, frame, number
from betahat.base.errors import BetahatError, counted, listing, quoted, require_choice, warn
from betahat.base.keywords import checks_keywords
from betahat.base.levels import Label, label_text
from betahat.design import Unseen
from betahat.families.links import IDENTITY, LOG
from betahat.formula import columns_of
from betahat.inference.effects.average_predictions import (
    averaged_model,
    averaging_facts,
    errors_text,
    names_in,
    outcome_text,
    predictor_rows,
    require_scale,
    with_errors_if_any,
    with_groups,
)
from betahat.inference.effects.contrast_weights import RATIO_LINKS, Weights, read_weights
from betahat.inference.effects.contrasts import ADJUSTMENTS, Contrasts, contrasts_of, geometric
from betahat.inference.effects.estimates import Estimates
from betahat.inference.effects.grid_averages import (
    balanced_means,
    balanced_over_effects,
    observed_means,
    require_few_means,
)
from betahat.inference.effects.level_shares import AS_IN_ROWS
from betahat.inference.effects.pairs import MeanLabels, pairs_of
from betahat.inference.effects.reference_grid import (
    Axis,
    Points,
    ReferenceGrid,
    n_combinations,
    reference_grid,
)
from betahat.inference.term_groups import inputs_of
from betahat.results.fit import Fit
from betahat.results.linear_fits import linear_model_of
from betahat.results.linear_model import LinearModel
from betahat.sources import as_source
from betahat.vcov.wald import estimates_grid, own_df

if TYPE_CHECKING:
    import polars as pl


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Means(Displayed):
    """Adjusted means; see `means`."""

    _estimates: Estimates
    _labels: MeanLabels
    _facts: tuple[tuple[str, str], ...]
    notes: tuple[str, ...]

    @property
    def outcome(self) -> str:
        """What these are means of, in words."""
        return outcome_text(self._estimates.model)

    @property
    def estimate(self) -> Floats:
        """The means, on the scale of the response, in the order of `tidy`."""
        return self._estimates.on_scale(IDENTITY).estimate

    @property
    def std_error(self) -> Floats:
        """The standard errors of `estimate`, by the delta method."""
        return self._estimates.on_scale(IDENTITY).std_error

    @property
    def vcov(self) -> Floats:
        """The covariance matrix of `estimate`."""
        return self._estimates.on_scale(IDENTITY).vcov

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> "pl.DataFrame":
        """Return a row for each mean, with intervals at `level` made on the link's scale.

        After a fit to ``log(y)``, `exponentiate` gives geometric means of y. Standard errors
        stay on the log scale.
        """
        return frame(geometric(self._estimates.model, self._columns(level), exponentiate))

    @checks_keywords
    def pairs(
        self,
        adjust: str = "tukey",
        *,
        control: Label | Sequence[Label] | None = None,
        scale: str = "link",
    ) -> Contrasts:
        """Compare the means two at a time, within each group of `by` and each class.

        Parameters
        ----------
        adjust : {"tukey", "holm", "bonferroni", "none"}
            How p-values and intervals allow for the number of comparisons in a group. Holm's
            intervals are Bonferroni's. Against a control, Tukey's method becomes Šidák's.
        control : label, optional
            Compare each other level with this one. With several factors, a label for each.
        scale : {"link", "difference", "ratio"}
            "link" gives ratios under a log link, odds ratios under a logit link, and otherwise
            differences on the link's scale. The others compare the means themselves.

        Returns
        -------
        Contrasts
        """
        require_choice("adjust", adjust, ("tukey", "holm", "bonferroni", "none"))
        if control is not None and adjust == "tukey":
            adjust = "sidak"  # the studentized range describes all pairs, not those with one level
        compared, labels = self._on_scale(scale), self._labels
        title, by = ("Pairs", "adjusted means"), list(labels.by)
        return contrasts_of(compared, pairs_of(labels, control), title, self._facts, adjust, by)

    @checks_keywords
    def contrast(
        self,
        weights: Weights,
        *,
        across: str | Sequence[str] | None = None,
        adjust: str = "none",
        scale: str = "link",
    ) -> Contrasts:
        """Estimate and test weighted sums of the means, within each group of `by` and each class.

        Parameters
        ----------
        weights : {"poly", "pairwise"} or dict
            "poly" gives the linear, quadratic and higher trends over equally spaced levels. A dict
            has each contrast's name and weights: a list in the order of `tidy`, for one group or
            for the whole table, or a dict by level, in which levels left out count for nothing.
        across : str or list of str, optional
            The columns of `tidy` that the weights run over; by default, the factors.
        adjust : {"none", "holm", "bonferroni", "sidak"}
            How p-values and intervals allow for the number of contrasts in a group.
        scale : {"link", "difference", "ratio"}
            As for `pairs`.

        Returns
        -------
        Contrasts

        Examples
        --------
        >>> import betahat as bh
        >>> fit = bh.ols("Sales ~ ShelveLoc + Price", "example:carseats")
        >>> shelves = bh.means(fit, "example:carseats", "ShelveLoc")
        >>> shelves.contrast({"others against Bad": [-1, 0.5, 0.5]}).estimate.round(1).tolist()
        [3.4]
        """
        require_choice("adjust", adjust, ADJUSTMENTS)
        compared, labels = self._on_scale(scale), self._labels
        columns = with_groups(labels.factors | labels.by, labels.classes)
        found = read_weights(weights, columns, across, list(columns)[: len(labels.factors)])
        totals, sizes = found.weights.sum(axis=1), abs(found.weights).sum(axis=1)
        if compared.link in RATIO_LINKS and (abs(totals) > 1e-6 * sizes).any():
            raise BetahatError(
                f"On the {compared.link.name} scale, only weights that add up to zero give a "
                "ratio. Correct them, or combine the means themselves with scale='difference'."
            )
        title = "Contrasts", "adjusted means"
        return contrasts_of(compared, found, title, self._facts, adjust, list(labels.by))

    def summary(self) -> Summary:
        """Describe the means as `print` shows them."""
        model = self._estimates.model
        facts = [("Mean of", self.outcome), *self._facts]
        grid = estimates_grid(self._columns(0.95))
        return Summary(f"Adjusted means: {model.formula}", facts, [grid], (), self.notes)

    def _on_scale(self, scale: str) -> Estimates:
        links = {"link": self._estimates.link, "difference": IDENTITY, "ratio": LOG}
        require_scale(self._estimates.model, scale, links)
        return self._estimates.on_scale(links[scale])

    def _columns(self, level: float) -> dict[str, Any]:
        estimates, labels = self._estimates, self._labels
        low, high = estimates.interval(level)
        columns = {"estimate": self.estimate, "std_error": self.std_error, **own_df(estimates.df)}
        columns = with_errors_if_any(
            estimates.model, columns | {"conf_low": low, "conf_high": high}
        )
        return with_groups(labels.factors | labels.by, labels.classes | columns)


@checks_keywords
def means(
    fit: Fit,
    data: object,
    factors: str | Sequence[str] | None = None,
    *,
    by: str | Sequence[str] | None = None,
    at: Mapping[str, object] | None = None,
    average: str = "balanced",
    unseen: Unseen = None,
) -> Means:
    """Estimate the mean response at each level of some predictors, adjusted for the others.

    Parameters
    ----------
    fit : Fit
        Any fit with coefficients. With several classes, the means are their probabilities. A
        penalised fit gives no standard errors.
    data : frame, dict, path or source
        Rows with the predictors, usually those it was fitted on. Absorbed effects need those.
    factors : str or list of str, optional
        The predictors to compare. By default, those that `at` gives several values.
    by : str or list of str, optional
        Predictors within whose levels to compare. For an observed average these are subgroups of
        the rows, and may be any columns.
    at : dict, optional
        Values for numbers, or some levels of factors, as in ``{"age": [40, 60], "years": 1}``.
    average : {"balanced", "observed"}
        "balanced" is emmeans': other factors' levels count equally, numbers are at their means,
        and the average is on the link's scale. "observed" sets `factors` in every row and
        averages the predictions. A balanced mean takes a nested factor, such as plots within
        sites, only at the levels that belong to it.
    unseen : {"error", "missing"}, optional
        "missing" leaves out the rows that have a level which the model was not fitted on.

    Returns
    -------
    Means
        With `tidy`, `pairs` and `contrast`. A mean that the data does not determine is NaN.

    Examples
    --------
    >>> import betahat as bh
    >>> fit = bh.ols("Sales ~ ShelveLoc + US + Price", "example:carseats")
    >>> bh.means(fit, "example:carseats", "ShelveLoc").estimate.round(1).tolist()
    [5.3, 10.1, 7.2]
    """
    model = linear_model_of(fit, "means", absorbed=True)
    if model.design.conditional:
        model.design.require_no_effects("means")
    require_choice("average", average, ("balanced", "observed"))
    at = {} if at is None else at
    if not isinstance(at, Mapping) or not all(isinstance(name, str) for name in at):
        raise BetahatError(
            f"at must give values by name, as in at={{'age': [40, 60]}}, not {quoted(at)}."
        )
    names, within = names_in("factors", factors), names_in("by", by)
    model, random_facts = averaged_model(model, within, over_rows=average == "observed")
    subgroups = [name for name in within if name not in at] if average == "observed" else []
    _require_no_keys(model, [*names, *at, *(name for name in within if name not in subgroups)])
    source = as_source(data)
    with (
        model.training_rows(source) if model.effects else nullcontext() as training,
        predictor_rows(model, source, subgroups, unseen) as rows,
    ):
        is_aliased = bool(model.basis.aliased.any())
        grid = reference_grid(rows, at, nested=average == "balanced", is_aliased=is_aliased)
        if factors is None:
            names = [n for n in at if n not in within and len(grid.require(n).labels) > 1]
        _require_distinct(grid, [*names, *within])
        compared = grid.headed(names)
        set_by = grid.headed(name for name in within if name not in subgroups)
        # A nested factor's level means nothing without those that it is nested in.
        for axis in grid.parents([axis.column for axis in set_by.values()]):
            if all(axis is not other for other in compared.values()):
                set_by[axis.name] = axis
        added = grid.parents([axis.column for axis in (*compared.values(), *set_by.values())])
        compared |= {axis.name: axis for axis in added}
        shown = [*compared.values(), *set_by.values()]
        require_few_means(model, n_combinations([x for x in shown if x.column not in grid.nests]))
        cells = grid.cells(shown)
        require_few_means(model, len(cells.means))
        found: list[tuple[Label, ...]] = [()]
        others, level_weighting = grid.others(shown), AS_IN_ROWS
        given = {grid.require(name).column for name in at}
        if average == "balanced" and training:
            estimates, level_weighting = balanced_over_effects(model, grid, cells, training)
        elif average == "balanced":
            estimates = balanced_means(model, grid, cells, others)
        else:
            others = [axis for axis in others if axis.column in given]
            found, estimates = observed_means(model, rows, grid, shown, others, subgroups, training)
    labels = _labels(cells, compared, set_by, subgroups, found, model.mean_labels)
    notes = estimates.notes("mean")
    warn(*notes)
    facts = [
        *_nesting(grid),
        *_settings(others, given),
        *_effects_facts(model, level_weighting),
        *random_facts,
        ("Std. errors", errors_text(model)),
    ]
    if average == "balanced":
        notes += _interaction_notes(grid, [*compared.values()], others)
    else:
        facts = averaging_facts(model) + facts
    return Means(
        _estimates=estimates, _labels=labels, _facts=tuple(facts), notes=(*notes, *model.caveats)
    )


def _labels(
    cells: Points,
    factors: Mapping[str, Axis],
    set_by: Mapping[str, Axis],
    subgroups: Sequence[str],
    found: Sequence[tuple[Label, ...]],
    classes: Sequence[Label],
) -> MeanLabels:
    """Label the means: the cells, for each subgroup that was `found`, for each class."""
    shown = cells.labels([*factors.values(), *set_by.values()])
    rows = [cell + group for group in found for cell in shown] * (len(classes) or 1)
    names = [*factors, *set_by, *subgroups]
    columns = [(name, [row[place] for row in rows]) for place, name in enumerate(names)]
    by_class = [label for label in classes for _ in range(len(found) * len(shown))]
    sizes = list(Counter(cell[len(factors) :] for cell in shown).values())
    return MeanLabels(
        dict(columns[: len(factors)]),
        dict(columns[len(factors) :]),
        {"class": by_class} if classes else {},
        sizes * (len(rows) // len(shown)),
    )


def _require_distinct(grid: ReferenceGrid, names: Sequence[str]) -> None:
    axes = [axis for name in names if (axis := grid.find(name))]
    columns = [axis.column for axis in axes]
    if twice := [axis.name for axis in axes if columns.count(axis.column) > 1]:
        raise BetahatError(f"{twice[0]!r} is named twice among the factors and by. Name it once.")


def _require_no_keys(model: LinearModel, names: Sequence[str]) -> None:
    design = model.design
    reads = {variable.expr.text: columns_of(variable.expr) for variable in design.variables}
    if keys := [key for name in names for key in reads.get(name, [name]) if key in design.keys]:
        raise BetahatError(
            f"means cannot set {keys[0]!r}, whose fixed effects are absorbed. For the means among "
            f"the rows of each level, pass by={keys[0]!r} and average='observed'."
        )


def _effects_facts(model: LinearModel, how: str) -> list[tuple[str, str]]:
    if not model.effects:
        return []
    if model.census.pruned.n_separated:
        how += ", without the levels whose outcome never varies"
    return [("Fixed effects", how)]


def _nesting(grid: ReferenceGrid) -> list[tuple[str, str]]:
    nests = [
        f"{grid.axes[column].name} in {' and '.join(grid.axes[x].name for x in nest.parents)}"
        for column, nest in grid.nests.items()
    ]
    return [("Nested", "; ".join(nests))] if nests else []


def _settings(others: Sequence[Axis], given: Collection[str]) -> list[tuple[str, str]]:
    """Say what was done with the predictors that are not shown; `at` set the columns `given`."""

    def values(axis: Axis) -> str:
        return _first([number(x) if isinstance(x, float) else label_text(x) for x in axis.labels])

    averaged = [
        f"{axis.name} ({values(axis)})" if axis.column in given else axis.name
        for axis in others
        if len(axis.labels) > 1
    ]
    fixed = [f"{axis.name} = {values(axis)}" for axis in others if len(axis.labels) == 1]
    facts = ("Balanced over", averaged), ("At", fixed)
    return [(heading, _first(items)) for heading, items in facts if items]


def _first(items: Sequence[str], most: int = 8) -> str:
    more = f", and {counted(len(items) - most, 'other')}" if len(items) > most else ""
    return ", ".join(items[:most]) + more


def _interaction_notes(
    grid: ReferenceGrid, compared: Sequence[Axis], others: Sequence[Axis]
) -> list[str]:
    """Point out factors that change the comparison, and that the means average away."""
    columns = {axis.column for axis in compared}
    terms = [set(inputs_of(grid.design, item)) for item in grid.design.layout.terms]
    partners = {name for names in terms if names & columns for name in names}
    partners -= {name for name, nest in grid.nests.items() if columns.intersection(nest.parents)}
    names = [axis.name for axis in others if axis.column in partners and len(axis.labels) > 1]
    if not names:
        return []
    return [
        f"These means average over an interaction with {listing(names)}. Use by= to see each level."
    ]
