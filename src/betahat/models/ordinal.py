"""Ordinal regression: cumulative link models, of which proportional odds is the commonest."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Unpack

import numpy as np

from betahat.base import limits
from betahat.base.arrays import Floats, Ints
from betahat.base.errors import BetahatError, DataError, listing, quoted, require_choice
from betahat.base.keywords import at_most
from betahat.base.levels import Label, label_index, label_text, order_labels, positive_index
from betahat.base.options import ErrorOptions, RegressionOptions, error_options
from betahat.design import Block, Roles, Rows, prepare
from betahat.design.expressions import field_of
from betahat.design.learn.drop_separating import without_separating_columns
from betahat.design.subsets import without_terms
from betahat.families.cumulative import CumulativeLikelihood
from betahat.families.links import LINKS, LOGIT, Link
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.results.construction import fitted_to
from betahat.results.linear_fits import LikelihoodClassifier
from betahat.results.linear_model import LinearModel
from betahat.results.maximum_likelihood import (
    at_maximum,
    class_parts,
    class_weights,
    finished,
    likelihood_closing,
    likelihood_statistics,
)
from betahat.results.model import ClassModel
from betahat.results.sandwich_errors import refuse_leverage_kinds
from betahat.solvers.maximum_likelihood import maximize
from betahat.solvers.separation import Separation
from betahat.vcov.coefficients import Coefficients

_LINKS = ("logit", "probit", "cloglog")


@dataclass(frozen=True, eq=False)
class _WithCutpoints(Coefficients):
    """Slopes, then cutpoints. In `centred`, the intercept stands for the first cutpoint."""

    gaps: Floats

    @property
    def terms(self) -> list[str]:
        """The slopes' names, then the cutpoints', such as ``low|mid``."""
        cutpoints = (f"{a}|{b}" for a, b in pairwise(map(label_text, self.design.classes)))
        return [*self.design.names[1:], *cutpoints]

    @property
    def rank(self) -> int:
        return self.basis.rank + len(self.gaps)

    @property
    def working(self) -> Floats:
        return np.append(super().working, self.gaps)

    def to_coef(self, working: Floats) -> Floats:
        coef, gaps = np.hsplit(working, [self.basis.rank])
        intercept, slopes = np.hsplit(self.basis.to_design(coef, self.design), [1])
        return np.hstack([slopes, -intercept, gaps - intercept])

    def places(self, columns: Sequence[int]) -> Ints:
        cutpoints = range(self.design.width - 1, len(self.coef))
        return np.array([j for c in columns for j in ([c - 1] if c else cutpoints)], np.intp)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OrdinalModel(LinearModel, ClassModel):
    """A cumulative link model; see `ordinal`."""

    gaps: Floats  # from the first cutpoint to each later one

    @property
    def title(self) -> str:
        return "Ordinal regression"

    @property
    def link(self) -> Link:
        return LINKS[self.options["link"]]

    @property
    def ratio(self) -> str | None:
        return LOGIT.ratio if self.link is LOGIT else None

    @property
    def likelihood(self) -> CumulativeLikelihood:
        return CumulativeLikelihood(self.link, len(self.classes), self.mle.weight_scale)

    @cached_property
    def coefficients(self) -> Coefficients:
        return _WithCutpoints(self.design, self.basis, self.coef, self.centred, (), self.gaps)

    @property
    def mean_labels(self) -> list[Label]:
        return self.classes

    @property
    def class_order(self) -> list[Label]:
        return self.classes

    def mean(self, block: Block) -> Floats:
        probabilities = self.likelihood.class_probabilities(self._distances(block))
        return self.blank_open(block, self.basis.blank_undetermined(block, probabilities))

    def mean_gradient(self, block: Block, weights: Floats) -> Floats:
        distances = self._distances(block)
        densities = self.link.slope(distances, self.link.inverse(distances)) * weights
        slopes = self.basis.apply(block).tdot(-np.diff(densities, axis=0))
        gaps = np.diff(np.diag(densities.sum(axis=1)), axis=0)[:, 2:-1]
        return np.hstack([slopes, gaps])

    def row_gradients(self, block: Block) -> Floats:
        distances = self._distances(block)
        densities = self.link.slope(distances, self.link.inverse(distances))
        slopes = -np.diff(densities, axis=0)[..., None] * self.basis.apply(block).toarray()
        gaps = np.diff(np.eye(len(densities)), axis=0)[:, None] * densities.T
        return np.concatenate([slopes, gaps[..., 2:-1]], axis=-1)

    def _distances(self, block: Block) -> Floats:
        cuts = np.arange(len(self.classes) + 1)[:, None]
        return self.likelihood.distances(
            block, np.append(self.centred, self.gaps), self.limit, cuts
        )

    def facts(self) -> list[tuple[str, str]]:
        outcome, *rest = super().facts()
        order = " < ".join(map(label_text, self.classes[:12])) + (
            " < ..." if self.classes[12:] else ""
        )
        link = f"{self.link.name}; a positive slope favours the higher classes"
        return [outcome, ("Order", order), *rest, ("Link", link)]

    def statistics(self) -> dict[str, Any]:
        return super().statistics() | likelihood_statistics(self)

    def closing(self) -> list[tuple[str, str]]:
        return likelihood_closing(self)

    def separation_note(self, separation: Separation) -> str:
        """Say what separation does to the estimates, and the way out."""
        return (
            "Separation: some classes can be ruled out perfectly in some rows, so there is no "
            f"finite estimate for {listing(self.coefficients.separated_terms, 30)}. For finite "
            "ones, merge levels or drop terms."
        )


@model_function
def ordinal(
    formula: str,
    data: object,
    *,
    link: str = "logit",
    order: Sequence[Label] | None = None,
    **options: Unpack[RegressionOptions],
) -> LikelihoodClassifier:
    """Fit a cumulative link model to ordered classes, as R's `ordinal::clm` does.

    The probability of class k or a lower one is F(cutpoint_k − xβ), where F inverts the link.

    Parameters
    ----------
    formula : str
        Such as ``"rating ~ price + brand"``.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    link : {"logit", "probit", "cloglog"}
        "logit" is the proportional odds model.
    order : sequence of labels, optional
        The classes from lowest to highest. Numbers and ordered categoricals do not need it.
    weights : str, optional
        A column of sampling weights. Their scale does not matter, and errors allow for them.
    vcov : {"classical", "HC0", "HC1", "HAC"}
        The HC kinds allow for a misspecified model, and "HAC" for serial correlation too.
    cluster : str or sequence of str, optional
        One or more columns of groups, within which outcomes may be dependent.

    Returns
    -------
    LikelihoodClassifier
        Its `tidy` has the slopes, then the cutpoints.

    Examples
    --------
    >>> import betahat as bh
    >>> bh.ordinal("ShelveLoc ~ Sales", "example:carseats", order=["Bad", "Medium", "Good"]).terms
    ['Sales', 'Bad|Medium', 'Medium|Good']
    """
    refuse_leverage_kinds(options)
    require_choice("link", link, _LINKS)
    with prepare(formula, data, Roles.of(options), response="classes") as rows:
        ends = 0, len(rows.design.classes) - 1
        kept = without_separating_columns(
            _in_order(rows, order), lambda block: [block.y != end for end in ends]
        )
        return LikelihoodClassifier(fit_ordinal(kept, link, order, options))


def fit_ordinal(
    rows: Rows,
    link: str = "logit",
    order: Sequence[Label] | None = None,
    errors: ErrorOptions | None = None,
) -> OrdinalModel:
    """Fit an ordinal regression to rows already prepared."""
    if not rows.design.intercept:  # the cutpoints are intercepts, whatever the formula says
        rows = replace(rows, design=replace(rows.design, intercept=True))
    rows = _in_order(rows, order)
    design, (totals, weight_scale) = rows.design, class_weights(rows)
    likelihood = CumulativeLikelihood(LINKS[link], len(totals), weight_scale)
    cutpoints = LINKS[link].apply(np.cumsum(totals)[:-1] / totals.sum())
    constants = np.append(-cutpoints[0], cutpoints[1:] - cutpoints[0])
    null_loss = -float(totals @ np.log(totals / totals.sum()))
    if design.offsets:
        plain = without_terms(rows)
        constants[0] -= (
            plain.reduce(lambda block: float(np.asarray(block.offset).sum())) / rows.census.n_rows
        )
        null_loss = maximize(plain, likelihood, constants).loss
    found = maximize(rows, likelihood, constants)
    options = {"link": link, "order": list(design.classes), **error_options(errors)}
    model = OrdinalModel(
        **fitted_to(rows, "ordinal", options),
        **at_maximum(found),
        parts=class_parts(found, rows, null_loss, weight_scale),
        event=positive_index(design.classes),
        gaps=found.parameters[found.basis.rank :],
    )
    return finished(model, found, rows, OrdinalModel.separation_note)


register(Entry(ordinal, fit_ordinal, "classes"))


def _in_order(rows: Rows, order: Sequence[Label] | None) -> Rows:
    """Number the classes from lowest to highest, refusing to guess that order."""
    design = rows.design
    name, classes = design.response.expr.text, design.classes
    if order is None:
        field = field_of(design.response.expr, rows.table.fields)
        # Categories that are merely in alphabetical order were not put in order by anyone.
        chosen = field.ordered or field.declared != order_labels(field.declared)
        if not (chosen or all(map(_is_number, classes))):
            raise DataError(
                f"The classes of {name!r} have no order: {listing(classes)}. List them from lowest "
                "to highest in order=."
            )
        return rows
    if isinstance(order, str) or not np.iterable(order):
        raise BetahatError(
            f"order must list the classes from lowest to highest, not {quoted(order)}."
        )
    # It may name classes that these rows lack, as a fold's can.
    labels = at_most(limits.ORDERED_LABELS, "order", order)
    places = [place for label in labels if (place := label_index(label, classes)) >= 0]
    if sorted(places) != list(range(len(classes))):
        raise DataError(f"order must name each class of {name!r} once: {listing(classes, 20)}.")
    return rows.with_class_order([classes[place] for place in places])


def _is_number(label: Label) -> bool:
    return not isinstance(label, str) or bool(re.fullmatch(r"[-+]?\d+(\.\d*)?", label))
