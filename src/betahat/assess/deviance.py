"""The deviance of held-out rows, and which one several models can all be judged by."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from betahat.base.arrays import Floats
from betahat.base.errors import BetahatError
from betahat.families.families import Gaussian, Poisson
from betahat.families.family import Family
from betahat.families.links import IDENTITY
from betahat.models import registry
from betahat.models.rivals import plain_model
from betahat.models.specs import Spec, has_link, spec_of
from betahat.results.linear_model import has_coefficients
from betahat.results.model import Model, has_classes

INFINITE_DEVIANCE = (
    "The deviance is infinite: some row's response or prediction is outside the family's range, or "
    "what happened was predicted to be impossible."
)
# Two deviances are taken as the same if they agree on these responses and means.
_PROBE = np.array([0.2, 0.7]), np.array([0.5, 0.1])


class UnitDeviance(NamedTuple):
    """A measure of loss: a family's unit deviance, a pinball loss, or −2 log(probability)."""

    family: Family | None = None  # None for classes, and for a quantile
    tau: float | None = None

    @property
    def metric(self) -> str:
        """The name of its mean among the metrics."""
        return "pinball" if self.tau else "deviance"

    @property
    def name(self) -> str | None:
        """Which deviance a summary says it is."""
        if self.tau:
            return None
        if self.family is None:
            return "of the classes' probabilities"
        parameter = self.family.parameter
        return self.family.title + ("" if np.isnan(parameter) else f" ({parameter:.4g})")

    def is_same(self, other: "UnitDeviance") -> bool:
        """Whether both give every row the same loss, as Poisson's and quasi-Poisson's do."""
        if self.family is None or other.family is None:
            return self == other
        return np.allclose(self.family.half_deviance(*_PROBE), other.family.half_deviance(*_PROBE))

    @np.errstate(all="ignore")
    def of_numbers(self, y: Floats, mean: Floats) -> Floats:
        """Return each row's deviance; infinite where the family rules out its response or mean."""
        if self.tau:
            return np.asarray((y - mean) * (self.tau - (y < mean)))
        family = self.family
        assert family is not None
        possible = family.responses[1](y) & (family.means[0] <= mean) & (mean <= family.means[1])
        halves = np.where(y == mean, 0.0, family.half_deviance(y, mean))
        return np.where(possible & ~np.isnan(halves), 2 * halves, np.inf)


def own_deviance(model: Model) -> UnitDeviance | None:
    """Return a fit's deviance, if the user chose how its response is distributed."""
    if model.tau:
        return UnitDeviance(tau=model.tau)
    if not has_link(spec_of(model)):
        return None
    if has_classes(model):
        return UnitDeviance()
    return UnitDeviance(model.family) if has_coefficients(model) and model.has("family") else None


def own_deviance_name(spec: Spec) -> str | None:
    """Name a model's deviance, if it changes from fit to fit."""
    if (family := _family(spec)) and family.estimates_parameter:
        return f"{family.title}, at each fit's own theta; rank models with compare"
    return None


class CommonDeviance(NamedTuple):
    """The one deviance that several models are judged by."""

    measure: UnitDeviance
    is_shown: bool  # some models have a `family`, and all of those have this deviance
    is_default: bool  # every other model has it too, so it ranks them unless `by` is given

    @classmethod
    def of(cls, specs: Sequence[Spec], n_classes: int) -> "CommonDeviance":
        """Take the deviance of the first model that has a choice of distribution."""
        taus = {tau(spec.options) for spec in specs if (tau := registry.entry(spec.model).tau)}
        if len(taus) > 1:
            raise BetahatError(
                "The models predict different quantiles, so their errors cannot be compared. Give "
                "them one tau."
            )
        # A challenger from scikit-learn is judged on the terms of the models that it challenges.
        specs = [spec for spec in specs if spec.model != registry.ESTIMATOR]
        if taus and not n_classes:
            # A median competes with means on their terms. Any other quantile has its own aim.
            is_default = taus != {0.5} or all(registry.entry(spec.model).tau for spec in specs)
            return cls(UnitDeviance(tau=taus.pop()), is_shown=True, is_default=is_default)
        plain = UnitDeviance(None if n_classes else Gaussian(IDENTITY))
        chosen = [
            plain if n_classes else _comparable_deviance(spec) for spec in filter(has_link, specs)
        ]
        if not chosen:
            return cls(plain, is_shown=False, is_default=False)
        measure, is_shown = chosen[0], all(map(chosen[0].is_same, chosen))
        others = {spec.model for spec in specs if not has_link(spec)}
        sharing = {plain_model(n_classes)} if measure.is_same(plain) else set()
        return cls(measure, is_shown, is_shown and others <= sharing)


def _comparable_deviance(spec: Spec) -> UnitDeviance:
    """Return a deviance that does not depend on what a fit estimates."""
    family = _family(spec) or Gaussian(IDENTITY)
    # A worse fit has a smaller θ, which would shrink its own deviance.
    return UnitDeviance(Poisson(family.link) if family.estimates_parameter else family)


def _family(spec: Spec) -> Family | None:
    family_of = registry.entry(spec.model).family
    return family_of(spec.options) if family_of else None
