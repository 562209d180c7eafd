"""Fit a formula with random terms or smooths, and make a model of the solver's estimate."""

from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from betahat.base.errors import listing
from betahat.design import Rows
from betahat.families.family import Family
from betahat.families.response import event_of
from betahat.linalg.inverse import Inverse
from betahat.models.mixed.refusals import require_identified
from betahat.results.construction import aliasing_alerts, fitted_to, one_equation
from betahat.results.linear_model import LinearModel
from betahat.results.parts import MarginalLikelihood, Parts
from betahat.results.random_effects import RandomEffects, TermEffects
from betahat.solvers.reml.estimate import Estimate
from betahat.solvers.reml.fitting import estimate
from betahat.solvers.reml.joint_errors import JointErrors
from betahat.vcov.wald import Satterthwaite, Wald

M = TypeVar("M", bound=LinearModel)

_ENOUGH_LEVELS = 30  # from which t on the levels' degrees of freedom is within 5% of z


def fit_reml(
    rows: Rows,
    name: str,
    family: Family,
    options: dict[str, Any],
    record: type[M],
    *,
    restricted: bool = True,
) -> tuple[M, Estimate]:
    """Fit prepared rows. A model of classes is still to be given to `as_classifier`."""
    event = event_of(rows, options.get("positive"))
    require_identified(rows, family)
    found = estimate(rows, family, restricted=restricted, event=event)
    notes = aliasing_alerts(rows, found.basis)
    notes += _boundary_notes(rows, found) + _few_levels_notes(rows, found)
    model = record(
        **fitted_to(rows, name, options, notes),
        **one_equation(found.basis, found.coef, found.centred),
        parts=Parts(
            family=found.family or family,
            wald=_wald(rows, found),
            random=_random(found, family),
            reml=MarginalLikelihood(
                "REML" if found.restricted else "ML", found.criterion, found.dispersion
            ),
        ),
    )
    return model, found


def _wald(rows: Rows, found: Estimate) -> Wald:
    inverse = Inverse(found.unscaled)
    if found.satterthwaite is None:
        return Wald.scaled(inverse, np.inf, found.dispersion)
    plain = None if rows.design.smooths else _least_squares_inverse(rows, found)
    wald = Wald(
        inverse,
        np.inf,
        found.dispersion,
        satterthwaite=Satterthwaite(*found.satterthwaite[:2], plain),
    )
    fewest = np.nanmin(wald.df_of(np.eye(found.basis.rank)), initial=np.finfo(float).max)
    return replace(wald, df=float(fewest))


def _least_squares_inverse(rows: Rows, found: Estimate) -> Any:
    """Invert the fixed columns' products, which with smooths could be singular."""
    gram = found.system.products.gram
    if rows.design.roles.weights:  # which, as in lmerTest, have no say in what anova tests
        gram = found.basis.view(rows).reduce(lambda block: block.gram(block.counts)).matrix()
    return np.linalg.inv(gram)


def _random(found: Estimate, family: Family) -> RandomEffects | None:
    if not found.random:
        return None
    terms = tuple(
        TermEffects(
            own.covariance, own.effects, np.sqrt(np.abs(own.variances.diagonal().T)), sensitivities
        )
        for own, sensitivities in zip(found.random, found.sensitivities(), strict=True)
    )
    sigma = float(np.sqrt(found.dispersion)) if family.estimates_dispersion else None
    joint = JointErrors.of(found.system, found.dispersion)
    return RandomEffects(terms, joint, sigma, _ml_criterion(found))


def _ml_criterion(found: Estimate) -> float:
    """Maximise the likelihood by ML now, since a fit keeps nothing with which to do so later."""
    if not found.restricted:
        return found.criterion
    return found.ml_criterion() if found.ml_criterion else np.nan


def _boundary_notes(rows: Rows, found: Estimate) -> list[str]:
    """Say which variances are zero, and which effects are perfectly correlated."""
    notes = []
    for term, own in zip(rows.design.random, found.random, strict=True):
        group, names = term.grouping.name, rows.design.effect_names(term)
        flat = [name for name, x in zip(names, own.covariance.diagonal(), strict=True) if not x]
        if flat:
            notes.append(
                f"The variance of {listing(flat)} among the levels of {group!r} is estimated as "
                "zero: they differ no more than chance would make them. variances(data) shows how "
                "large it may be."
            )
        if own.rank < len(names) - len(flat):
            notes.append(
                f"The effects of {group!r} are estimated to be perfectly correlated, as is common "
                "with few levels or small variances. For a simpler model, drop a slope or write "
                "|| for |."
            )
    return notes


def _few_levels_notes(rows: Rows, found: Estimate) -> list[str]:
    """Say so if tests, lacking Satterthwaite's df, take a variance from few levels as known."""
    if found.satterthwaite is not None or not rows.design.random:
        return []
    fewest = min((term.grouping for term in rows.design.random), key=len)
    if len(fewest) >= _ENOUGH_LEVELS:
        return []
    return [
        f"With only {len(fewest)} levels of {fewest.name!r}, p-values are too small and intervals "
        "too narrow for terms that vary only between them or have random slopes. To correct them, "
        f"let df be {len(fewest)} less the number of such coefficients, counting the intercept; "
        f"multiply their errors by √({len(fewest)}/df), and use t on df."
    ]
