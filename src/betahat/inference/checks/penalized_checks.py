"""The checks of a penalised fit.

Shrinkage leaves a trend in its residuals, which tests of their pattern would take for a fault. So
those test the same terms without the penalty. Unusual rows are judged by the fit itself.
"""

from dataclasses import replace

from betahat.base.errors import BetahatError, collecting_warnings
from betahat.design import Rows
from betahat.inference.checks.class_checks import class_curvature
from betahat.inference.checks.findings import Finding, with_advice
from betahat.inference.checks.residual_checks import residual_checks
from betahat.models import specs
from betahat.models.rivals import unpenalized_spec
from betahat.results.linear_model import LinearModel, has_coefficients

_ROWS_A_COEFFICIENT = 5
_MOST_REFITTED = 2_000  # coefficients
_SHRINKAGE = "A large penalty can also leave extreme rows far from the fit."


def penalized_checks(model: LinearModel, rows: Rows, notes: list[str]) -> dict[str, list[Finding]]:
    """Return the findings of each kind that applies, adding to `notes` what was passed over."""
    found: dict[str, list[Finding]] = {}
    advice = _advice(model)
    if (refit := _without_penalty(model, rows, notes)) is not None:
        skipped: list[str] = []
        found = (class_curvature if refit.mean_labels else residual_checks)(refit, rows, skipped)
        if not found:
            notes += skipped
            return found
        found = {kind: found[kind] for kind in ("curvature", *advice) if kind in found}
    if (own := model.with_influence(rows)).has("influence") and own.rank:
        if not (unusual := residual_checks(own, rows, [], patterns=False)):
            notes.append("Unusual rows go unchecked: the residuals are too few or too near zero.")
        for kind in (kind for kind in ("outliers", "influential_rows") if kind in unusual):
            found[kind] = [replace(x, advice=f"{x.advice} {_SHRINKAGE}") for x in unusual[kind]]
    return with_advice(found, advice)


def _advice(model: LinearModel) -> dict[str, str]:
    """Give what to say in place of advice about standard errors."""
    roles = model.design.roles
    start = "A transformed" if roles.is_survey else "Weights, a transformed"
    look = "Look" if roles.trials else "Try family='negative_binomial', or look"
    return {
        "unequal_variance": f"{start} response or another family= may predict better.",
        "overdispersion": f"{look} for a missing term.",
        "excess_zeros": "Try family='negative_binomial', or model the zeros apart.",
        "serial_correlation": (
            "Shuffled folds then favour too small a penalty. Pass time= or groups=."
        ),
    }


def _without_penalty(model: LinearModel, rows: Rows, notes: list[str]) -> LinearModel | None:
    cause = "there are too few rows for each column, or too many columns"
    if len(model.coef) <= min(model.nobs / _ROWS_A_COEFFICIENT, _MOST_REFITTED):
        try:
            with collecting_warnings():  # of aliasing and separation, which a penalty is for
                refit = specs.refit(unpenalized_spec(specs.spec_of(model)), rows)
        except BetahatError as error:
            cause = f"that failed: {error}".removesuffix(".")
        else:
            assert has_coefficients(refit)
            return refit
    notes.append(
        f"Patterns in the residuals go unchecked. They need a fit with no penalty, and {cause}."
    )
    return None
