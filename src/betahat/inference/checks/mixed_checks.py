"""The checks of a fit with random effects, which look at what is left after those effects."""

from dataclasses import replace
from functools import partial

from betahat.design import Rows
from betahat.inference.checks.findings import MODEL_THE_VARIANCE, Finding, with_advice
from betahat.inference.checks.residual_checks import residual_checks
from betahat.inference.checks.residual_terms import Axes, Equation, ResponseKind, scores
from betahat.inference.checks.shapes import shape_checks
from betahat.results.linear_model import LinearModel
from betahat.results.overdispersion import way_out


def mixed_checks(model: LinearModel, rows: Rows, notes: list[str]) -> dict[str, list[Finding]]:
    """Return the findings of each kind that applies, adding to `notes` what was passed over."""
    own = model.with_influence(rows)
    if not (found := residual_checks(own, rows, notes, patterns=False)):
        return {}
    found.pop("excess_zeros", None)  # shrunken effects expect too few zeros of their groups
    # Shrinkage also leaves residuals rising with the effects, so those are left off the axis of
    # fitted values. Ignoring them in the score's variance only makes the test cautious.
    equation = replace(
        Equation.of_scores(own, rows, model.population.linear, partial(scores, own)),
        df_dispersion=Equation.of(own).df_dispersion,
    )
    axes, response = Axes.of(model.design, []), ResponseKind.of(rows)
    found = shape_checks(model, rows, equation, axes, response) | found
    # In place of advice about standard errors and models that take no random terms.
    advice = {
        "unequal_variance": MODEL_THE_VARIANCE,
        "overdispersion": (
            f"The standard errors may be too small. {way_out(model.design, model.family)} A "
            "missing term may also be the cause."
        ),
    }
    return with_advice(found, advice)
