"""Multinomial logistic regression."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from betahat.design import Block, Roles, Rows, prepare
from betahat.errors import FormulaError, listing, warn
from betahat.levels import Label, find_label, label_text, positive_index
from betahat.models.linear.coefficients import separated_terms
from betahat.models.solvers.likelihood import Likelihood
from betahat.models.solvers.maximum_likelihood import LikelihoodFit, estimate
from betahat.models.solvers.separation import Separation


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class MultinomialFit(LikelihoodFit):
    """Log odds of each class against a baseline; see `multinomial`."""

    model: ClassVar[str] = "multinomial"
    title: ClassVar[str] = "Multinomial regression"

    @property
    def baseline(self) -> Label:
        """The class that the others are compared with."""
        return self.classes[int(self.class_to_equation.argmin())]

    @property
    def compared(self) -> list[Label]:
        """The classes that have an equation, in the order of `coef`."""
        return [
            label for label, slot in zip(self.classes, self.class_to_equation, strict=True) if slot
        ]

    @property
    def terms(self) -> list[str]:
        """The names of `coef`, as ``class/term``."""
        return [f"{label_text(k)}/{name}" for k in self.compared for name in self.design.names]

    def tidy_columns(self, level: float = 0.95) -> dict[str, Any]:
        names, compared = self.design.names, self.compared
        classes = [label for label in compared for _ in names]
        return {"class": classes} | super().tidy_columns(level) | {"term": names * len(compared)}

    def reproduces(self, rows: Rows) -> bool:
        def loss(block: Block) -> float:
            return (
                Likelihood(self.class_to_equation)
                .terms(block, self.centred, self.limit, False)
                .loss
            )

        deviance = 2 * rows.holding(3 * len(self.class_to_equation)).reduce(loss)
        return abs(deviance - self.deviance) <= 1e-7 * (1 + self.deviance)

    def facts(self) -> list[tuple[str, str]]:
        outcome, *rest = super().facts()
        baseline = label_text(self.baseline)
        if self.baseline == self.positive:
            baseline += ", so the estimates are log odds against the positive class"
        return [outcome, ("Baseline class", baseline), *rest]


def multinomial(
    formula: str, data: object, *, baseline: Label | None = None, counts: str | None = None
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
    counts : str, optional
        A column saying how many times each row occurred.

    Returns
    -------
    MultinomialFit

    Examples
    --------
    >>> import betahat as bh
    >>> bh.multinomial("ShelveLoc ~ Sales", "example:carseats").terms
    ['Good/Intercept', 'Good/Sales', 'Medium/Intercept', 'Medium/Sales']
    """
    with prepare(formula, data, Roles(counts=counts), response="classes") as rows:
        return fit_multinomial(rows, baseline)


def fit_multinomial(rows: Rows, baseline: Label | None = None) -> MultinomialFit:
    """Fit a multinomial regression to rows already prepared."""
    design = rows.design
    if design.offsets:
        raise FormulaError(
            "multinomial takes no offset(). Remove it, or use logit for two classes."
        )
    classes = design.classes
    first = 0 if baseline is None else find_label(baseline, classes, "baseline")
    class_to_equation = np.insert(np.arange(1, len(classes)), first, 0)
    totals = np.array(design.class_totals)
    found = estimate(
        rows, Likelihood(class_to_equation), np.log(np.delete(totals, first) / totals[first])
    )
    shares = totals / totals.sum() if design.intercept else np.full(len(totals), 1 / len(totals))
    fit = MultinomialFit(
        **found.fields(design),
        options={**design.roles.named(), "baseline": baseline},
        notes=rows.notes,
        event=positive_index(classes),
        class_to_equation=class_to_equation,
        deviance=2 * found.loss,
        null_deviance=-2 * float(totals @ np.log(shares)),
        saturated=0.0,
    )
    alerts = found.basis.aliasing_notes(design)
    if found.separation:
        alerts.append(_separation_note(fit, found.separation))
    warn(*alerts)
    return replace(fit, notes=(*fit.notes, *alerts))


def _separation_note(fit: MultinomialFit, separation: Separation) -> str:
    labels = [fit.baseline, *fit.compared]
    apart = (separation.pairs + separation.pairs.T) > 0
    # The class that is ruled out against the most others, in the most rows.
    involved = separation.pairs.sum(axis=0) + separation.pairs.sum(axis=1)
    worst = int(np.lexsort((involved, apart.sum(axis=0)))[-1])
    others = [label for label, is_apart in zip(labels, apart[worst], strict=True) if is_apart]
    names = separated_terms(fit)
    way_out = "Merge classes or levels, or drop terms."
    if worst == 0 and len(labels) > 2:
        way_out = f"It is the baseline; baseline={others[0]!r} may give the others finite ones."
    return (
        f"Separation: class {labels[worst]!r} can be told perfectly from {listing(others)} in some "
        f"or all rows, so there is no finite estimate for {listing(names, 12)}. {way_out}"
    )
