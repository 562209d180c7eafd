"""Selection of terms: forward, backward, stepwise, or among all subsets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat import engine
from betahat.assess.best_subsets import (
    CRITERIA,
    BestSubset,
    best_by,
    best_of_size,
    described,
    exhaustive_search,
    require_searchable,
)
from betahat.assess.marginality import named_terms, needs_by_term, term_positions
from betahat.assess.stepwise import (
    SelectionStep,
    refusing_exact_fits,
    steps_taken,
    stepwise_search,
    subset_scoring,
)
from betahat.base.display import Displayed, Grid, Summary, frame
from betahat.base.errors import (
    BetahatError,
    collecting_warnings,
    counted,
    require_choice,
    require_count,
    warn,
)
from betahat.base.keywords import checks_keywords
from betahat.base.progress import track
from betahat.design import Encoding, Rows
from betahat.design.learn.opening import opened
from betahat.design.missing.complete_cases import Restricted
from betahat.design.subsets import formula_of, offset_indicators
from betahat.formula import parse
from betahat.models import specs
from betahat.models.responses import prepared
from betahat.resampling.interfaces import Subset
from betahat.results.fit import Fit, as_fit
from betahat.results.linear_model import has_coefficients
from betahat.results.model import Model
from betahat.results.null_and_saturated import takes_weights_as_copies
from betahat.sources import Table

if TYPE_CHECKING:
    import polars as pl

_DIRECTIONS = {
    "both": "stepwise",
    "forward": "forward",
    "backward": "backward",
    "exhaustive": "best subset",
}


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Displayed):
    """The course of a search and the fit that it chose; see `selection_path`."""

    fit: Fit
    direction: str
    criterion: str
    moves: tuple[SelectionStep, ...] = ()  # of a search by steps
    subsets: tuple[BestSubset, ...] = ()  # of an exhaustive one
    size: int | None = None  # if that was given, in place of the criterion

    def tidy(self) -> "pl.DataFrame":
        """Return a row for each step: its change, `n_coefficients`, `deviance` and criterion.

        An exhaustive search has a row for the best model of each `size`: its `terms`, `rss`,
        `r_squared`, `adj_r_squared`, `cp`, `aic` and `bic`.
        """
        return frame(self._columns())

    def summary(self) -> Summary:
        aim = _aim(self.criterion, self.size)
        title = f"{_DIRECTIONS[self.direction].capitalize()} selection by {aim}"
        columns = self._columns()
        if self.subsets:
            shown = ("size", *self._shown_criteria())
            columns = {name: columns[name] for name in shown} | {"change": self._changes()}
        model = self.fit._model
        notes, design = [], model.design
        if has_coefficients(model) and takes_weights_as_copies(model):
            notes.append(
                f"The changes in {aim} are with the weights scaled to a mean of one. Each fit's "
                f"own {aim} takes weights as copies of a row, and may rank these models otherwise."
            )
        if self.subsets and not (design.intercept or design.absorbed):
            notes.append(
                "Without an intercept, R² is about the mean only in models whose columns add up to "
                "a constant, as a factor's do, and otherwise about zero. The two cannot be "
                "compared, so the best adjusted R² is that of the least residual SD."
            )
        return Summary(title, [("Chosen", self.fit.formula)], [Grid(columns)], notes=notes)

    def _shown_criteria(self) -> list[str]:
        if not self.subsets:
            return [self.criterion]
        return ["aic" if self.criterion == "aic" else "cp", "bic", "adj_r_squared"]

    def _best_row(self, criterion: str) -> int:
        """Find the row of the table that a criterion prefers."""
        columns, model = self._columns(), self.fit._model
        if criterion != "adj_r_squared":
            return int(np.argmin(columns[criterion]))
        assert has_coefficients(model)
        df = model.df_residual + model.rank - model.design.intercept - np.array(columns["size"])
        return int(np.argmin(np.array(columns["rss"]) / df))

    def _changes(self) -> list[str]:
        """Say how each best subset differs from the one before, which is shorter than its terms."""
        sets = [own.terms for own in self.subsets]
        return [
            " ".join(
                [*(f"+{x}" for x in now if x not in was), *(f"-{x}" for x in was if x not in now)]
            )
            for was, now in zip([[], *sets], sets, strict=False)
        ]

    def _columns(self) -> dict[str, Sequence[Any]]:
        columns = map(list, zip(*(self.subsets or self.moves), strict=True))
        if self.subsets:
            return dict(zip(BestSubset._fields, columns, strict=True))
        names = (*SelectionStep._fields[:-1], self.criterion)
        return {"step": list(range(len(self.moves))), **dict(zip(names, columns, strict=True))}


@checks_keywords
def select(
    formula: str,
    data: object,
    model: str | specs.Spec = "auto",
    *,
    direction: str = "both",
    criterion: str = "aic",
    keep: str | Sequence[str] = (),
    start: str | Sequence[str] | None = None,
    steps: int | None = None,
    size: int | None = None,
    **options: Any,
) -> Fit:
    """Choose terms one at a time, as R's `step` does, or among all subsets, as `leaps` does.

    A factor or spline enters and leaves whole, and an interaction is present only with those of
    its margins that the formula has.

    Parameters
    ----------
    formula : str
        The largest model to consider. Its intercept, offsets and fixed effects are in every model.
    data : frame, dict, path or source
        Every model uses the rows that are complete for the largest.
    model : str or Spec
        As in `fit`. It must have a likelihood, which quasi families and sampling weights lack.
    direction : {"both", "forward", "backward", "exhaustive"}
        Forward starts from no terms and adds; backward starts from all and drops; both starts
        from all and may do either. Exhaustive finds the best of all subsets, for `ols` with up to
        40 terms to choose among.
    criterion : {"aic", "bic", "cp", "adj_r_squared"}
        Mallows's Cp and the adjusted R² are for an exhaustive search.
    keep : str or list of str
        Terms that every model has, such as ``"age + sex"``.
    start : str or list of str, optional
        Other terms to start from; ``"1"`` for none.
    steps : int, optional
        The most steps to take. Without it, a search among as many columns as rows is refused once
        it heads for an exact fit.
    size : int, optional
        In an exhaustive search, take the best model with at most this many coefficients apart from
        the intercept, whatever the criterion. `flexibility` can choose it by cross-validation.
    **options
        Passed to the model, such as `weights` or `trials`.

    Returns
    -------
    Fit
        The chosen model. Its p-values and intervals ignore the selection. For the steps, call
        `selection_path`.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.select("default ~ .", "example:default", criterion="bic").formula
    'default ~ student + balance'
    """
    search: dict[str, Any] = {"direction": direction, "criterion": criterion, "keep": keep}
    search |= {"start": start, "steps": steps, "size": size}
    return selection_path(formula, data, model, **search, **options).fit


@checks_keywords
def selection_path(
    formula: str,
    data: object,
    model: str | specs.Spec = "auto",
    *,
    direction: str = "both",
    criterion: str = "aic",
    keep: str | Sequence[str] = (),
    start: str | Sequence[str] | None = None,
    steps: int | None = None,
    size: int | None = None,
    **options: Any,
) -> Selection:
    """Search as `select` does, and return each step (`tidy()`) with the chosen model (`fit`).

    An exhaustive search gives the best model of each size in place of steps.

    Parameters
    ----------
    formula, data, model, direction, criterion, keep, start, steps, size
        As in `select`.
    **options
        Passed to the model, such as `weights` or `trials`.

    Examples
    --------
    >>> import betahat as bh
    >>> path = bh.selection_path("default ~ .", "example:default", direction="forward")
    >>> path.tidy()["term"].to_list()
    [None, 'balance', 'student']
    """
    criterion = criterion.lower() if isinstance(criterion, str) else criterion
    _check_search(direction, criterion, start, steps, size)
    wanted = specs.spec_for(formula, model, options)
    roles = wanted.roles
    with opened(formula, data, roles) as table:
        if wanted.model == "auto":
            wanted, _ = specs.resolve_auto(wanted, formula, table, roles)
        wanted = specs.spec(wanted.model, **wanted.options)
        parse(formula).require_suits(wanted.model)
        scoring = subset_scoring(wanted)
        best_subsets = exhaustive_search(wanted) if direction == "exhaustive" else None
        classifies = specs.predicts_classes(wanted, formula, table)
        with prepared(formula, table, roles, classifies=classifies) as every:
            rows, n_effects = _among_effects(every, table, wanted)
            design = rows.design
            kept = named_terms(design, keep, "keep")
            kept |= term_positions(design, offset_indicators(design))
            if best_subsets:
                needs = needs_by_term(design)
                kept = kept.union(*(needs[term] for term in kept))
                require_searchable(design, kept)
                with engine.single_threaded_blas():
                    found = best_subsets(rows, needs, kept)
                if size is None:
                    chosen = best_by(criterion, found, rows.census.nobs, n_effects)
                else:
                    chosen = best_of_size(size, found, design)
                fit = _refit(every, table, chosen, wanted)
                assert has_coefficients(fit)
                with collecting_warnings():  # the chosen fit gave its own
                    refit = partial(_refit, every, table, wanted=wanted)
                    subsets = described(design, found, chosen, fit, n_effects, refit)
                fit = fit.with_caveat(_caveat(design, chosen, direction, _aim(criterion, size)))
                return Selection(as_fit(fit), direction, criterion, subsets=subsets, size=size)
            first = frozenset(() if direction == "forward" else range(len(design.terms)))
            if start is not None:
                first = named_terms(design, start, "start")
            penalty = 2.0 if criterion == "aic" else float(np.log(rows.census.nobs))
            score_subsets = scoring(rows, partial(specs.refit, wanted), penalty)
            search = stepwise_search(rows, score_subsets, first | kept, kept, direction, penalty)
            if steps is None:
                search = refusing_exact_fits(design, rows.census.nobs - n_effects, search)
            else:
                search = islice(search, steps + 1)
            with engine.single_threaded_blas():  # its threads slow a run of small products
                visits = list(track(search, None, "Selecting terms"))
            fit = _refit(every, table, visits[-1].subset, wanted)

    if n_failed := sum(visit.n_failed for visit in visits):
        note = (
            f"The search passed over {counted(n_failed, 'model')} that did not converge or left "
            "no residual degrees of freedom."
        )
        warn(note, kind="selection")
        fit = fit.with_note(note)
    fit = fit.with_caveat(_caveat(design, visits[-1].subset, direction, CRITERIA[criterion]))
    moves = steps_taken(design, visits, penalty, fit.statistics()[criterion])
    return Selection(as_fit(fit), direction, criterion, moves)


def _check_search(
    direction: str, criterion: str, start: object, steps: int | None, size: int | None
) -> None:
    """Refuse options that are not known, or that belong to the other kind of search."""
    require_choice("direction", direction, _DIRECTIONS)
    require_choice("criterion", criterion, CRITERIA)
    if steps is not None:
        require_count("steps", steps)
    is_exhaustive = direction == "exhaustive"
    if is_exhaustive and (start is not None or steps is not None):
        raise BetahatError("An exhaustive search takes no steps. Leave out start= and steps=.")
    if size is not None:
        require_count("size", size)
        if not is_exhaustive:
            raise BetahatError("size= is for direction='exhaustive'. Limit a search with steps=.")
    if not is_exhaustive and criterion not in ("aic", "bic"):
        raise BetahatError(
            f"criterion={criterion!r} is for direction='exhaustive'. Steps go by 'aic' or 'bic'."
        )


def _aim(criterion: str, size: int | None) -> str:
    """Name what decided among the models."""
    return CRITERIA[criterion] if size is None else f"RSS at size {size} or less"


def _caveat(design: Encoding, chosen: Subset, direction: str, aim: str) -> str:
    return (
        f"Chose {len(chosen):,} of {counted(len(design.terms), 'term')} by "
        f"{_DIRECTIONS[direction]} selection on {aim}. The p-values and intervals "
        "ignore the selection, so they overstate the evidence."
    )


def _among_effects(rows: Rows, table: Table, wanted: specs.Spec) -> tuple[Rows, int]:
    """Return the rows as a fit with fixed effects takes them, and the effects' degrees of freedom.

    Which levels it drops, and whether it is conditional, do not depend on the terms.
    """
    if not rows.design.absorbed:
        return rows, 0
    with collecting_warnings():  # the chosen fit gives them
        null = _refit(rows, table, frozenset(), wanted)
    assert has_coefficients(null) and null.effects
    rows = replace(rows, design=replace(rows.design, conditional=null.design.conditional))
    return rows.in_levels(null.effects.kept).recounted().cached(), null.effects.n_parameters


def _refit(rows: Rows, table: Table, subset: Subset, wanted: specs.Spec) -> Model:
    """Fit the chosen terms as a model of their own, on the rows that the search used."""
    design = rows.design
    terms = [design.terms[index] for index in sorted(subset)]
    rule = design.completeness(design.roles).only(rows.census.missing)
    with collecting_warnings() as alerts:
        effects = " + ".join(factor.name for factor in design.absorbed)
        formula = formula_of(design, terms, design.intercept or bool(effects))
        formula += f" | {effects}" if effects else ""
        fit = specs.fit_model(formula, Restricted.of(table, rule), wanted)
    warn(*(alert for alert in alerts if alert not in rows.notes))  # the search gave those
    return fit
