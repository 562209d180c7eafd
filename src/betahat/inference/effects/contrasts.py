"""Weighted sums of means or effects, with p-values and intervals adjusted for multiplicity."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from betahat.base import limits, tolerances, tuning
from betahat.base.arrays import Bools, Floats
from betahat.base.display import Displayed, Summary, frame
from betahat.base.errors import BetahatError, LimitError, require_choice, require_flag, warn
from betahat.base.keywords import checks_keywords
from betahat.families.links import IDENTITY, LOG, LOGIT
from betahat.formula import Call
from betahat.inference.effects.average_predictions import (
    outcome_text,
    with_errors_if_any,
    with_groups,
)
from betahat.inference.effects.contrast_weights import (
    RATIO_LINKS,
    Combinations,
    Weights,
    read_weights,
)
from betahat.inference.effects.estimates import Estimates
from betahat.inference.effects.multiplicity import METHODS, adjusted_p, critical_multiples
from betahat.results.linear_model import LinearModel
from betahat.vcov.wald import estimates_grid, exponentiated, own_df

if TYPE_CHECKING:
    import polars as pl

ADJUSTMENTS = ("none", "holm", "bonferroni", "sidak")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contrasts(Displayed):
    """Comparisons of means or of marginal effects; see `Means.pairs` and `Means.contrast`."""

    _compared: Estimates  # the means or effects, on the scale on which they are combined
    _combinations: Combinations
    _values: Floats
    _errors: Floats
    _df: Floats | float  # one for each, if they differ
    _title: tuple[str, str]  # as in "Pairs", of "adjusted means"
    _facts: tuple[tuple[str, str], ...]
    _by: Sequence[str]  # the columns of groups that the user asked for
    _rounding: Floats | float
    adjust: str
    notes: tuple[str, ...]

    @property
    def estimate(self) -> Floats:
        """The differences or ratios, in the order of `tidy`."""
        with np.errstate(over="ignore"):
            return np.exp(self._values) if self._is_ratio else self._values

    @property
    def std_error(self) -> Floats:
        """The standard errors of `estimate`. Ratios are tested on the log scale."""
        return self._errors * (self.estimate if self._is_ratio else 1.0)

    @cached_property
    def vcov(self) -> Floats:
        """The covariance matrix of `estimate`."""
        if len(self._values) > limits.MEANS:
            raise LimitError(f"vcov takes up to {limits.MEANS:,} comparisons. Make fewer.")
        vcov = self._compared.combined(self._combinations.weights).vcov
        return vcov * np.outer(self.estimate, self.estimate) if self._is_ratio else vcov

    @property
    def p_value(self) -> Floats:
        """The adjusted p-values."""
        return np.concatenate([adjusted_p(own, df, self.adjust) for own, df in self._families])

    def tidy(self, level: float = 0.95, *, exponentiate: bool = False) -> "pl.DataFrame":
        """Return a row for each comparison, with intervals at `level`, adjusted as p-values are.

        After a fit to ``log(y)``, `exponentiate` gives ratios of geometric means of y. Standard
        errors stay on the log scale.
        """
        if exponentiate and self._is_ratio:
            raise BetahatError("These comparisons are ratios already. Leave exponentiate out.")
        columns = self._columns(level, as_ratios=exponentiate)
        return frame(geometric(self._compared.model, columns, exponentiate))

    @checks_keywords
    def contrast(
        self, weights: Weights, *, across: str | Sequence[str] | None = None, adjust: str = "none"
    ) -> "Contrasts":
        """Compare these comparisons in turn, which gives differences of differences.

        The arguments are those of `Means.contrast`. By default the weights run across the groups
        of `by`, or if there are none, across the comparisons.

        Examples
        --------
        >>> import betahat as bh
        >>> fit = bh.ols("Sales ~ Urban * US", "example:carseats")
        >>> gaps = bh.means(fit, "example:carseats", "Urban", by="US").pairs()
        >>> gaps.contrast("pairwise").tidy()["contrast"].to_list()
        ['No - Yes; No - Yes']
        """
        require_choice("adjust", adjust, ADJUSTMENTS)
        own = self._combinations
        labels = with_groups(own.groups, {"contrast": own.names})
        by = [name for name in labels if name in self._by]
        found = read_weights(weights, labels, across, by or ["contrast"]).with_one_name("contrast")
        found = replace(found, weights=found.weights @ own.weights, facts=own.facts + found.facts)
        title = "Contrasts", self._title[1]
        return contrasts_of(
            self._compared, found, title, self._facts, adjust, self._by, self._rounding
        )

    def summary(self) -> Summary:
        """Describe the comparisons as `print` shows them."""
        model, link, own = self._compared.model, self._compared.link, self._combinations
        measure = {IDENTITY: "Differences", LOG: "Ratios", LOGIT: "Odds ratios"}.get(link)
        outcome = outcome_text(model) + ("" if measure else f", on the {link.name} scale")
        facts = [(f"{measure or 'Differences'} for", outcome), *own.facts, *self._facts]
        within = " and ".join([*own.groups, *own.within])
        scope = f", within each {within}" if within and self.adjust != "none" else ""
        facts.append(("Adjustment", METHODS[self.adjust] + scope))
        grid = estimates_grid(self._columns(0.95), self._df)
        return Summary(
            f"{' of '.join(self._title)}: {model.formula}", facts, [grid], (), self.notes
        )

    @property
    def _is_ratio(self) -> bool:
        return self._compared.link in RATIO_LINKS

    @property
    def _statistics(self) -> Floats:
        with np.errstate(divide="ignore", invalid="ignore"):
            return self._values / self._errors

    @property
    def _families(self) -> list[tuple[Floats, Floats]]:
        """The statistics that are adjusted together, those of one group, with their df."""
        both = np.array(np.broadcast_arrays(self._statistics, self._df))
        ends = np.cumsum(self._combinations.sizes)
        return [(own[0], own[1]) for own in np.hsplit(both, ends[:-1])]

    def _columns(self, level: float, *, as_ratios: bool = False) -> dict[str, Any]:
        multiples = [critical_multiples(level, own, df, self.adjust) for own, df in self._families]
        margins = self._errors * np.concatenate(multiples)
        ends = {"conf_low": self._values - margins, "conf_high": self._values + margins}
        groups = dict(self._combinations.groups)
        is_class = self._compared.model.mean_labels and "class" in groups
        columns = {
            **({"class": groups.pop("class")} if is_class else {}),
            "contrast": [
                name[bool(as_ratios or self._is_ratio)] for name in self._combinations.names
            ],
            "estimate": self.estimate,
            "std_error": self.std_error,
            **own_df(self._df),
            "statistic": self._statistics,
            "p_value": self.p_value,
            **(exponentiated(ends) if self._is_ratio else ends),
        }
        return with_groups(groups, with_errors_if_any(self._compared.model, columns))


def contrasts_of(
    compared: Estimates,
    combinations: Combinations,
    title: tuple[str, str],
    facts: tuple[tuple[str, str], ...],
    adjust: str,
    by: Sequence[str],
    rounding: Floats | float = 0.0,
) -> Contrasts:
    """Estimate some combinations of means or effects.

    `rounding` is what their (values, errors) have from larger numbers that cancelled.
    """
    if max(combinations.sizes) == 1 or not compared.model.has("wald"):
        adjust = "none"
    values, errors, dfs = [], [], []
    notes: dict[str, None] = {}
    a_row = compared.gradients.size // len(compared.values)  # as stored, if they are sparse
    size = max(1, tuning.INTERVAL_GRADIENT_VALUES // (1 + a_row))
    for start in range(0, len(combinations.names), size):
        some = compared.combined(combinations.weights[start : start + size])
        values.append(some.estimate)
        errors.append(some.std_error)
        dfs.append(some.df)
        notes |= dict.fromkeys(some.notes("comparison"))
    warn(*notes)
    found = np.array([np.concatenate(values), np.concatenate(errors)])
    is_zero = _is_rounding(compared, combinations.weights, found, rounding)
    found[:, is_zero] = 0.0
    return Contrasts(
        _compared=compared,
        _combinations=combinations,
        _values=found[0],
        _errors=found[1],
        _df=np.where(is_zero, np.nan, np.hstack(dfs)) if np.ndim(dfs[0]) else dfs[0],
        _title=title,
        _facts=facts,
        _by=by,
        _rounding=rounding,
        adjust=adjust,
        notes=(*notes, *compared.model.caveats),
    )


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


def _is_rounding(
    compared: Estimates, weights: Any, found: Floats, rounding: Floats | float
) -> Bools:
    """Mark the comparisons that are zero whatever the coefficients, as without an interaction.

    `found` has their values and errors, whose ratio would pass for a test statistic.
    """
    own = np.array([np.abs(compared.values) + (errors := compared.std_error), errors])
    most = abs(weights) @ (tolerances.MEAN_ROUNDING * own + rounding).T
    return np.asarray((np.abs(found) <= most.T).all(axis=0))
