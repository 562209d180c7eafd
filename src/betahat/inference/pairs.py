"""Comparisons between adjusted means, two at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.arrays import Floats, Ints
from betahat.display import Displayed, Summary, frame
from betahat.errors import BetahatError, LimitError, listing, require_choice, require_flag, warn
from betahat.formula import Call
from betahat.inference.average_predictions import Estimates, outcome_text
from betahat.inference.multiplicity import adjusted_p, simultaneous_multiple
from betahat.inference.subgroups import with_groups
from betahat.levels import Label, find_label, label_text
from betahat.models.linear.links import IDENTITY, LOG, LOGIT, Link
from betahat.models.linear.predictor import LinearModel
from betahat.models.linear.wald import estimates_grid, exponentiated

if TYPE_CHECKING:
    import polars as pl

MOST_PAIRS = 100_000
_METHODS = {
    "tukey": "Tukey",
    "holm": "Holm, with Bonferroni's intervals",
    "bonferroni": "Bonferroni",
    "none": "none",
    "sidak": "Šidák",
}


@dataclass(frozen=True, eq=False)
class MeanLabels:
    """What each mean is of. Cells vary fastest, then groups, then classes."""

    factors: tuple[str, ...]
    cells: Sequence[tuple[Label, ...]]  # a level of each of `factors`
    by: tuple[str, ...]
    groups: Sequence[tuple[Label, ...]]
    classes: tuple[Label, ...]

    @property
    def n_families(self) -> int:
        """The number of sets of cells."""
        return len(self.groups) * (len(self.classes) or 1)

    def cell_columns(self) -> dict[str, list[Label]]:
        """Return the level of each factor, for every mean."""
        return {
            name: [cell[place] for cell in self.cells] * self.n_families
            for place, name in enumerate(self.factors)
        }

    def group_columns(self, size: int) -> dict[str, list[Label]]:
        """Return the columns of `by`, for a table with `size` rows in each family."""
        groups = [group for group in self.groups for _ in range(size)] * (len(self.classes) or 1)
        return {name: [group[place] for group in groups] for place, name in enumerate(self.by)}

    def class_column(self, size: int) -> dict[str, Any]:
        """Return any column of classes, for a table with `size` rows in each family."""
        column = [label for label in self.classes for _ in range(size * len(self.groups))]
        return {"class": column} if column else {}

    def find(self, control: Label | Sequence[Label]) -> int:
        """Return the place of the cell that a user named, or refuse."""
        wanted: list[Any] = list(control) if isinstance(control, list | tuple) else [control]
        if len(wanted) != len(self.factors):
            raise BetahatError(f"control needs one level for each of {listing(self.factors)}.")
        levels = [list(dict.fromkeys(own)) for own in zip(*self.cells, strict=True)]
        pairs = zip(wanted, levels, strict=True)
        return self.cells.index(tuple(own[find_label(x, own, "control")] for x, own in pairs))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Pairs(Displayed):
    """Differences or ratios of adjusted means; see `Means.pairs`."""

    _model: LinearModel
    _labels: MeanLabels
    _link: Link  # on whose scale the differences are
    _differences: Floats  # (families, contrasts)
    _errors: Floats
    _contrasts: tuple[tuple[str, str], ...]
    _facts: tuple[tuple[str, str], ...]
    adjust: str
    notes: tuple[str, ...]

    @property
    def estimate(self) -> Floats:
        """The differences or ratios, in the order of `tidy`."""
        with np.errstate(over="ignore"):
            return (np.exp(self._differences) if self._is_ratio else self._differences).ravel()

    @property
    def std_error(self) -> Floats:
        """The standard errors of `estimate`. Ratios are tested on the log scale."""
        return self._errors.ravel() * (self.estimate if self._is_ratio else 1.0)

    @property
    def p_value(self) -> Floats:
        """The adjusted p-values."""
        df = self._model.wald.df
        return np.concatenate([adjusted_p(own, df, self.adjust) for own in self._statistics])

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> "pl.DataFrame":
        """Return a row for each comparison, with intervals that hold together at `level`.

        After a fit to ``log(y)``, `exponentiate` gives ratios of geometric means of y. Standard
        errors stay on the log scale.
        """
        if exponentiate and self._is_ratio:
            raise BetahatError("These comparisons are ratios already. Leave exponentiate out.")
        columns = self._columns(level, "/" if exponentiate else None)
        return frame(geometric(self._model, columns, exponentiate))

    def summary(self) -> Summary:
        """Describe the comparisons as `print` shows them."""
        model, link = self._model, self._link
        measure = {IDENTITY: "Differences", LOG: "Ratios", LOGIT: "Odds ratios"}.get(link)
        outcome = outcome_text(model) + ("" if measure else f", on the {link.name} scale")
        facts = [(f"{measure or 'Differences'} for", outcome), *self._facts]
        within = [*self._labels.by, *self._labels.class_column(1)]
        scope = f", within each {' and '.join(within)}" if within and self.adjust != "none" else ""
        facts.append(("Adjustment", _METHODS[self.adjust] + scope))
        grid = estimates_grid(self._columns(0.95), model.wald.df)
        return Summary(f"Pairs of adjusted means: {model.formula}", facts, [grid], (), self.notes)

    @property
    def _is_ratio(self) -> bool:
        return self._link in (LOG, LOGIT)

    @property
    def _statistics(self) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._differences / self._errors

    def _columns(self, level: float, sign: str | None = None) -> dict[str, Any]:
        labels, size, df = self._labels, len(self._contrasts), self._model.wald.df
        n_tests = np.count_nonzero(~np.isnan(self._statistics), axis=1).tolist()
        multiples = [[simultaneous_multiple(level, df, self.adjust, n)] for n in n_tests]
        differences, margins = self._differences.ravel(), (self._errors * multiples).ravel()
        ends = {"conf_low": differences - margins, "conf_high": differences + margins}
        between = f" {sign or ('/' if self._is_ratio else '-')} "
        columns = {
            **labels.class_column(size),
            "contrast": [between.join(pair) for pair in self._contrasts] * labels.n_families,
            "estimate": self.estimate,
            "std_error": self.std_error,
            "statistic": self._statistics.ravel(),
            "p_value": self.p_value,
            **(exponentiated(ends) if self._is_ratio else ends),
        }
        return with_groups(labels.group_columns(size), columns)


def compare_pairs(
    estimates: Estimates,
    labels: MeanLabels,
    facts: tuple[tuple[str, str], ...],
    adjust: str,
    control: Label | Sequence[Label] | None,
    scale: str,
) -> Pairs:
    """Compare the cells of each family; see `Means.pairs`."""
    require_choice("adjust", adjust, ("tukey", "holm", "bonferroni", "none"))
    require_choice("scale", scale, ("link", "difference", "ratio"))
    if scale != "link":
        estimates = estimates.on_scale(LOG if scale == "ratio" else IDENTITY)
    first, second = _pairs(labels, control)
    if len(first) == 1:
        adjust = "none"
    elif control is not None and adjust == "tukey":
        adjust = "sidak"  # the studentized range describes all pairs, not those with one level
    starts = len(labels.cells) * np.arange(labels.n_families)[:, None]
    left, right = (starts + first).ravel(), (starts + second).ravel()
    differences, errors = [], []
    notes: dict[str, None] = {}
    size = max(1, 1_000_000 // (1 + estimates.model.rank))  # so that few gradients are held
    for start in range(0, len(left), size):
        some = estimates.differences(left[start : start + size], right[start : start + size])
        differences.append(some.estimate)
        errors.append(some.std_error)
        notes |= dict.fromkeys(some.notes("comparison"))
    warn(*notes)
    names = [" ".join(map(label_text, cell)) for cell in labels.cells]
    return Pairs(
        _model=estimates.model,
        _labels=labels,
        _link=estimates.link,
        _differences=np.concatenate(differences).reshape(-1, len(first)),
        _errors=np.concatenate(errors).reshape(-1, len(first)),
        _contrasts=tuple((names[a], names[b]) for a, b in zip(first, second, strict=True)),
        _facts=facts,
        adjust=adjust,
        notes=(*notes, *estimates.model.caveats),
    )


def _pairs(labels: MeanLabels, control: Label | Sequence[Label] | None) -> tuple[Ints, Ints]:
    size = len(labels.cells)
    if size < 2:
        raise BetahatError(
            "There is only one mean to compare. Name a factor, or give a number several values "
            "with at=."
        )
    if control is not None:
        place = labels.find(control)
        return np.delete(np.arange(size), place), np.full(size - 1, place)
    if (count := labels.n_families * size * (size - 1) // 2) > MOST_PAIRS:
        raise LimitError(
            f"That makes {count:,} pairs, past the limit of {MOST_PAIRS:,}. Give a control, or "
            "choose levels with at=."
        )
    first, second = np.triu_indices(size, 1)
    return first, second


def geometric(
    model: LinearModel, columns: Mapping[str, Any], exponentiate: bool
) -> Mapping[str, Any]:
    """Undo the log of a response in a table if asked to, refusing where there is none."""
    require_flag("exponentiate", exponentiate)
    if not exponentiate:
        return columns
    response = model.design.response.expr
    is_logged = isinstance(response, Call) and response.function == "log" and len(response.args) < 2
    if not is_logged or model.link is not IDENTITY:
        scale = f"These are on the scale of {response.text}"
        if model.link is not IDENTITY:
            scale += ", with the link undone already"
        raise BetahatError(
            "exponentiate is for a response written as log(y), under the identity link. "
            f"{scale}, so leave it out."
        )
    return exponentiated(columns)
