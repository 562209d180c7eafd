"""The checks of counts, of events or of successes: overdispersion, and more zeros than expected."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import special

from betahat.base.arrays import Floats
from betahat.base.display import number
from betahat.base.errors import counted
from betahat.design import Block, Rows
from betahat.inference.checks.findings import ALPHA, Finding, takes_vcov
from betahat.inference.checks.residual_terms import counts_of, sampling_weights
from betahat.results.linear_model import LinearModel
from betahat.results.overdispersion import (
    ROW_CAP,
    clear_dispersion,
    gross_cap,
    gross_dispersion,
    pearson_sums,
    way_out,
)

_LARGE_DISPERSION = 1.25
# Zeros beyond those expected: as a share of that number, and of all the rows.
_LARGE_EXCESS, _LEAST_SHARE = 0.05, 0.01


def count_checks(model: LinearModel, rows: Rows) -> tuple[dict[str, list[Finding]], float]:
    """Return the findings, and how many times the variance is the family's; one if not clearly."""
    if model.family.estimates_dispersion or model.design.n_classes:
        return {}, 1.0
    found: dict[str, list[Finding]] = {}
    dispersion = 1.0
    if not model.family.estimates_parameter:
        dispersion = _clear_dispersion(model, rows)
        if model.wald.is_classical:
            found["overdispersion"] = [_overdispersion(model, dispersion)] if dispersion > 1 else []
    # Robust errors ask only that the mean be right.
    if model.family.counts_events and model.wald.is_classical:
        found["excess_zeros"] = _excess_zeros(model, rows)
    return found, dispersion


def _clear_dispersion(model: LinearModel, rows: Rows) -> float:
    """Return Pearson's dispersion if it is both large and significant, and otherwise one."""
    df = model.df_residual

    def sums(block: Block) -> Floats:
        weights = sampling_weights(model, block)
        return np.array([pearson_sums(model, block, x, weights) for x in (ROW_CAP, gross_cap(df))])

    capped, as_in_summary = rows.reduce(sums)
    found = clear_dispersion(capped[0], capped[1], df, _LARGE_DISPERSION, ALPHA)
    return float(max(found, gross_dispersion(as_in_summary, df)))


def _overdispersion(model: LinearModel, dispersion: float) -> Finding:
    name, family = model.design.response.expr.text, model.family
    message = (
        f"The variance of {name!r} is {number(dispersion, 2)} times what the {family.name} family "
        "allows."
    )
    advice = (
        f"The standard errors should be about {number(dispersion**0.5, 2)} times as large. "
        f"{way_out(model.design, family)} A missing term may also be the cause."
    )
    return Finding("overdispersion", message, advice, (name,))


def _excess_zeros(model: LinearModel, rows: Rows) -> list[Finding]:
    """Compare the number of zeros with the sum of their fitted probabilities."""
    (seen, expected, variance), shared = rows.reduce(partial(_zero_sums, model))
    # Estimating the coefficients from the same rows reduces the variance of the excess.
    variance = max(variance - shared @ model.wald.inverse_information @ shared, 1e-300)
    excess = seen - expected
    if excess < max(_LARGE_EXCESS * expected, _LEAST_SHARE * model.nobs):
        return []
    # The tail of a Poisson count with that variance, which also holds where zeros are rare.
    if special.gammainc(variance + excess, variance) >= ALPHA:
        return []
    name = model.design.response.expr.text
    message = f"{name!r} is zero in {counted(seen, 'row')}, where the fit expects {expected:,.0f}."
    advice = "For the mean alone, use vcov='HC3'; or model the zeros apart, by logit."
    if not takes_vcov(model.design):
        advice = "The zeros could be modelled apart, as classes."
    if not model.family.estimates_parameter:
        glm = "" if model.has_option("family") else "glm with "
        advice = f"Try {glm}family='negative_binomial', which expects more. {advice}"
    return [Finding("excess_zeros", message, advice, (name,))]


def _zero_sums(model: LinearModel, block: Block) -> tuple[Floats, Floats]:
    """Sum the zeros, their expectation and variance; and their covariance with the score."""
    zeros, counts = replace(block, y=np.zeros(len(block))), counts_of(block)
    # A mean of zero makes a zero certain, so the deviance there gives its probability.
    probability = np.exp(-(model.both_residuals(zeros).deviance ** 2) / 2)
    score = model.scores(zeros).equations[0]
    terms = np.array([block.y == 0, probability, probability * (1 - probability)])
    return terms @ counts, model.basis.apply(block).tdot(score * probability * counts)
