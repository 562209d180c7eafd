"""The optional parts of a model, and the refusal for a verb that needs one that is missing."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError
from betahat.families.family import Family
from betahat.results.random_effects import RandomEffects
from betahat.results.smooths import Smooths
from betahat.solvers.absorb.fixed_effects import FixedEffects
from betahat.solvers.newton import Step
from betahat.vcov.cluster_products import ClusterProducts
from betahat.vcov.wald import Wald

Part: TypeAlias = Literal[
    # Those of `LinearModel` and `ClassModel`:
    "coefficients",
    "classes",
    # The fields of `Parts`:
    "family",
    "wald",
    "deviance",
    "mle",
    "effects",
    "random",
    "smooths",
    "reml",
    # That of a Gaussian family:
    "normal_errors",
    # Those that a model's class lists in `offers`:
    "influence",
    "additive_errors",
    "robust_weights",
    "penalty",
    "tuning",
    "normal_classes",
    "discriminants",
    "recalibration",
]

# What a verb is said to need, and the way out.
_WORDING: dict[Part, tuple[str, str]] = {
    "coefficients": ("coefficients", "Use a linear model, such as ols or logit."),
    "classes": ("predicted classes", "Use a classifier, such as logit or lda."),
    "family": ("a family for its one response", "Use ols, glm, poisson or logit."),
    "wald": ("standard errors", "Judge it by cross-validation, or use ols, glm or logit."),
    "deviance": ("a deviance", "Test its coefficients with fit.test, or cross-validate."),
    "mle": ("a likelihood maximised by iteration", "Use glm, logit, multinomial or ordinal."),
    "effects": ("absorbed fixed effects", "Name them after a bar, as in 'y ~ x | firm + year'."),
    "random": ("random effects", "Use mixed, with a term such as (1 | subject)."),
    "smooths": ("smooth terms", "Use gam, with a term such as s(x)."),
    "reml": ("variances or penalties estimated by likelihood", "Use mixed or gam."),
    "influence": ("a leverage for each row", "Use a linear model of a number or of two classes."),
    "additive_errors": (
        "residuals that do not grow with its mean",
        "Model the column itself, with a link.",
    ),
    "normal_errors": ("normal errors", "Use ols, or glm with the gaussian family."),
    "robust_weights": ("weights for outlying rows", "Use robust."),
    "normal_classes": ("a normal density for each class", "Use lda, qda or naive_bayes."),
    "discriminants": ("linear discriminants", "Use lda."),
    "recalibration": ("a recalibration", "Use fit.recalibrate."),
    "tuning": ("a penalty or a k to choose", "Use ridge, lasso, elastic_net or knn."),
    "penalty": ("a penalty", "Use ridge, lasso or elastic_net."),
}


def refusal(verb: str, model: str, part: Part, way_out: str | None = None) -> BetahatError:
    """Say that a verb needs a part that a model lacks, and what to do instead."""
    needed, usual = _WORDING[part]
    return BetahatError(
        f"{verb} needs a fit with {needed}, but was given one from {model}. {way_out or usual}"
    )


@dataclass(frozen=True)
class Deviance:
    """The loss that the fit minimises, by which nested fits can be compared."""

    residual: float
    null: float
    is_squares: bool = False  # a sum of squares, so that Wald's parabola is exact


@dataclass(frozen=True, eq=False)
class MaximumLikelihood:
    """The maximum of a likelihood, and the iterations that found it."""

    log_likelihood: float  # NaN if there is none, as under a quasi family or sampling weights
    steps: tuple[Step, ...]
    weight_scale: float = 1.0  # brings sampling weights to a mean of one
    firth: bool = False  # whether Firth's penalty was maximised with it

    @property
    def path(self) -> Floats | None:
        """Each iteration's `coef`, as (steps, coefficients), if the solver kept them."""
        path = [step.coef for step in self.steps if step.coef is not None]
        return np.array(path) if path else None


@dataclass(frozen=True)
class MarginalLikelihood:
    """The maximum of a likelihood from which random effects or smooths are integrated out."""

    method: Literal["REML", "ML"]  # under REML, the fixed effects are integrated out too
    criterion: float  # minus twice its logarithm
    scale: float  # the dispersion


@dataclass(frozen=True, eq=False, kw_only=True)
class Parts:
    """What a linear model has besides its coefficients. Each is absent unless it is given."""

    family: Family | None = None  # how one response varies about its mean
    wald: Wald | None = None  # the uncertainty of the working coefficients
    deviance: Deviance | None = None
    mle: MaximumLikelihood | None = None
    effects: FixedEffects | None = None  # of the design's absorbed factors
    random: RandomEffects | None = None  # of the design's random terms
    smooths: Smooths | None = None
    reml: MarginalLikelihood | None = None
    # For the wild bootstrap. Sums over a cluster's one row in a period are that row, so no file
    # holds them.
    cluster_products: ClusterProducts | None = field(default=None, metadata={"saved": False})
