"""Multinomial logistic regression."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from betahat.base.arrays import Floats, Ints
from betahat.base.errors import FormulaError, listing
from betahat.base.levels import Label, find_label, label_text, positive_index
from betahat.base.options import ErrorOptions, RegressionOptions, error_options
from betahat.base.soundness import require
from betahat.design import Block, Roles, Rows
from betahat.families.links import LOGIT, Link
from betahat.families.softmax import SoftmaxLikelihood, log_odds
from betahat.models.model_function import model_function
from betahat.models.registry import Entry, register
from betahat.models.responses import prepare_classes, refuse_measurement
from betahat.resampling.shortcuts.likelihood_scores import LikelihoodScorer
from betahat.results.construction import fitted_to
from betahat.results.fit import Classifier, as_fit, shown
from betahat.results.linear_fits import LikelihoodFit
from betahat.results.linear_model import LinearModel
from betahat.results.maximum_likelihood import (
    at_maximum,
    class_parts,
    class_weights,
    finished,
    likelihood_closing,
    likelihood_statistics,
)
from betahat.results.model import ClassModel, softmax
from betahat.results.sandwich_errors import refuse_leverage_kinds
from betahat.solvers.maximum_likelihood import maximize
from betahat.solvers.separation import Separation


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MultinomialModel(LinearModel, ClassModel):
    """Log odds of each class against a baseline."""

    class_to_equation: Ints  # counting from 1; the baseline has 0

    @property
    def title(self) -> str:
        return "Multinomial regression"

    @property
    def link(self) -> Link:
        return LOGIT

    @property
    def likelihood(self) -> SoftmaxLikelihood:
        return SoftmaxLikelihood(self.class_to_equation, self.mle.weight_scale)

    @property
    def baseline(self) -> Label:
        """The class that the others are compared with."""
        return self.classes[int(self.class_to_equation.argmin())]

    @property
    def equation_labels(self) -> list[Label]:
        pairs = zip(self.classes, self.class_to_equation, strict=True)
        return [label for label, equation in pairs if equation]

    @property
    def mean_labels(self) -> list[Label]:
        return self.classes

    def require_sound(self) -> None:
        each_once = sorted(self.class_to_equation.tolist()) == [*range(len(self.classes))]
        require(each_once, "class_to_equation repeats a class")
        super().require_sound()

    def log_odds(self, block: Block) -> Floats:
        return log_odds(block, self.centred, self.limit)[self.class_to_equation]

    def mean(self, block: Block) -> Floats:
        probabilities = softmax(self.log_odds(block))
        return self.blank_open(block, self.basis.blank_undetermined(block, probabilities))

    def mean_gradient(self, block: Block, weights: Floats) -> Floats:
        probabilities, working = self.score(block), self.basis.apply(block)
        compared = probabilities[self.class_to_equation > 0]
        # Every class moves with every equation. Looping over the fewer of classes and columns
        # leaves the products of all pairs of classes to BLAS.
        if 0 < working.width < len(probabilities):
            columns = working.toarray().T * weights
            gradients = -np.stack([probabilities @ (compared * own).T for own in columns], axis=-1)
        else:
            gradients = -np.array([working.tdot(compared * (p * weights)) for p in probabilities])
        gradients[self.class_to_equation > 0, np.arange(len(compared))] += working.tdot(
            compared * weights
        )
        return gradients.reshape(len(probabilities), -1)

    def row_gradients(self, block: Block) -> Floats:
        probabilities, is_compared = self.mean(block), self.class_to_equation > 0
        own = np.eye(len(probabilities))[:, None, is_compared]
        slopes = probabilities[..., None] * (own - probabilities[is_compared].T)
        gradients = slopes[..., None] * self.basis.apply(block).toarray()[:, None]
        return np.reshape(gradients, (*probabilities.shape, self.rank))

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        names, compared = self.design.names, self.equation_labels
        classes = [label for label in compared for _ in names]
        return {"class": classes} | super().tidy_columns(level) | {"term": names * len(compared)}

    def facts(self) -> list[tuple[str, str]]:
        outcome, *rest = super().facts()
        baseline = label_text(self.baseline)
        if self.baseline == self.positive:
            baseline += ", so the estimates are log odds against the positive class"
        return [outcome, ("Baseline class", baseline), *rest]

    def statistics(self) -> dict[str, Any]:
        return super().statistics() | likelihood_statistics(self)

    def closing(self) -> list[tuple[str, str]]:
        return likelihood_closing(self)

    def separation_note(self, separation: Separation) -> str:
        """Say what separation does to the estimates, and the way out."""
        labels = [self.baseline, *self.equation_labels]
        apart = (separation.pairs + separation.pairs.T) > 0
        # The class that is ruled out against the most others, in the most rows.
        involved = separation.pairs.sum(axis=0) + separation.pairs.sum(axis=1)
        worst = int(np.lexsort((involved, apart.sum(axis=0)))[-1])
        others = [label for label, is_apart in zip(labels, apart[worst], strict=True) if is_apart]
        names = self.coefficients.separated_terms
        way_out = "Merge classes or levels, or drop terms."
        if worst == 0 and len(labels) > 2:
            way_out = f"It is the baseline; baseline={others[0]!r} may give the others finite ones."
        return (
            f"Separation: class {labels[worst]!r} can be told perfectly from {listing(others)} in "
            f"some or all rows, so there is no finite estimate for {listing(names, 12)}. {way_out}"
        )


class MultinomialFit(LikelihoodFit, Classifier):
    """A multinomial regression; see `multinomial`."""

    _model: MultinomialModel

    baseline = shown("baseline", "The class that the others are compared with.")


as_fit.register(MultinomialModel, MultinomialFit)


@model_function
def multinomial(
    formula: str,
    data: object,
    *,
    baseline: Label | None = None,
    **options: Unpack[RegressionOptions],
) -> MultinomialFit:
    """Fit the log odds of each class against a baseline class, jointly.

    Parameters
    ----------
    formula : str
        Such as ``"ShelveLoc ~ Sales + Price"``. The response has two or more classes.
    data : frame, dict, path or source
        The rows. Those with a missing value are dropped, with a warning.
    baseline : label, optional
        The class to compare with; by default the first level.
    weights : str, optional
        A column of sampling weights. Their scale does not matter, and errors allow for them.
    vcov : {"classical", "HC0", "HC1", "HAC"}
        The HC kinds allow for a misspecified model, and "HAC" for serial correlation too.
    cluster : str or sequence of str, optional
        One or more columns of groups, within which outcomes may be dependent.

    Returns
    -------
    MultinomialFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.multinomial("ShelveLoc ~ Sales", "example:carseats").terms
    ['Good/Intercept', 'Good/Sales', 'Medium/Intercept', 'Medium/Sales']
    """
    refuse_leverage_kinds(options)
    roles = Roles.of(options)
    with prepare_classes(formula, data, roles, can_separate=True) as rows:
        return MultinomialFit(fit_multinomial(rows, baseline, options))


def fit_multinomial(
    rows: Rows, baseline: Label | None = None, errors: ErrorOptions | None = None
) -> MultinomialModel:
    """Fit a multinomial regression to rows already prepared."""
    refuse_measurement(rows)  # `select` prepares its own rows
    design = rows.design
    if design.offsets:
        raise FormulaError(
            "multinomial takes no offset(). Remove it, or use logit for two classes."
        )
    classes = design.classes
    first = 0 if baseline is None else find_label(baseline, classes, "baseline")
    class_to_equation = np.insert(np.arange(1, len(classes)), first, 0)
    totals, weight_scale = class_weights(rows)
    constants = np.log(np.delete(totals, first) / totals[first])
    found = maximize(rows, SoftmaxLikelihood(class_to_equation, weight_scale), constants)
    shares = totals / totals.sum() if design.intercept else np.full(len(totals), 1 / len(totals))
    model = MultinomialModel(
        **fitted_to(rows, "multinomial", {"baseline": baseline, **error_options(errors)}),
        **at_maximum(found, len(constants)),
        parts=class_parts(found, rows, -float(totals @ np.log(shares)), weight_scale),
        event=positive_index(classes),
        class_to_equation=class_to_equation,
    )
    return finished(model, found, rows, MultinomialModel.separation_note)


register(Entry(multinomial, fit_multinomial, "classes", score_subsets=LikelihoodScorer))
