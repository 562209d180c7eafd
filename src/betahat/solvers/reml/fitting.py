"""The one way in to fits with random effects or smooths."""

from contextlib import nullcontext
from dataclasses import replace

from betahat.base import tuning
from betahat.design import Rows
from betahat.families.family import Family
from betahat.solvers.reml.estimate import Estimate
from betahat.solvers.reml.gaussian import fit_gaussian
from betahat.solvers.reml.laplace import fit_laplace


def estimate(
    rows: Rows, family: Family | None = None, *, restricted: bool = True, event: int | None = None
) -> Estimate:
    """Estimate the coefficients, variances and penalties of the rows' design.

    With `restricted`, the fixed coefficients are integrated out of the likelihood, as in REML.
    Smooths need that. `event` is the code of a success, for a response of classes.
    """
    crossed = sorted(len(term.grouping) for term in rows.design.random)[:-1]
    with nullcontext() if sum(crossed) > tuning.BLAS_THREADED_WIDTH else rows.limit_blas_threads():
        if family is None or (family.name, family.link.name) == ("gaussian", "identity"):
            return replace(fit_gaussian(rows, restricted), family=family)
        return fit_laplace(rows, family, restricted, event)
