"""The models to be tried: a list of them, or one model with a setting that varies."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from betahat.assess.selection import select
from betahat.base import limits
from betahat.base.arrays import as_python
from betahat.base.errors import BetahatError, quoted
from betahat.base.keywords import at_most
from betahat.base.levels import Label, positive_index
from betahat.models import registry, specs
from betahat.models.specs import Estimator, Spec
from betahat.results.model import Model, has_classes

# A name, a spec, an estimator or a formula; or a formula with one of the others.
ModelChoice: TypeAlias = str | Spec | Estimator | tuple[str, str | Spec | Estimator]


class Candidate(NamedTuple):
    """A model to be tried."""

    formula: str
    spec: Spec

    @property
    def has_classes(self) -> bool:
        """Whether the model is named, and takes its response as classes whatever the data."""
        spec = self.spec
        return (
            spec.model != "auto" and specs.response_of(spec) == "classes" and not spec.roles.trials
        )

    def spec_for(self, positive: Label | None) -> Spec:
        """Return its spec, with `positive` among the options if the model takes it."""
        if positive is not None and "positive" in registry.option_names(self.spec.model):
            return specs.spec(self.spec, positive=positive)
        return specs.spec(self.spec)

    def fit(
        self,
        data: object,
        positive: Label | None = None,
        *,
        smear: bool = False,
        is_final: bool = False,
    ) -> Model:
        """Fit it. With two classes, `positive` is the event, whether or not it is an option.

        Only a final fit keeps a survey's strata, since a fold may leave one with a single cluster.
        """
        spec = self.spec_for(positive)
        if spec.roles.strata and not is_final:
            spec = replace(spec, options={**spec.options, "strata": None, "cluster": None})
        if spec.search is None:
            fit = specs.fit_model(self.formula, data, spec, smear=smear)
        else:
            fit = select(self.formula, data, replace(spec, search=None), **spec.search)._model
        if positive is not None and has_classes(fit) and len(fit.classes) == 2:
            return replace(fit, event=positive_index(fit.classes, positive))
        return fit


def candidate_of(
    formula: str, model: str | Spec | Estimator, options: Mapping[str, Any]
) -> Candidate:
    """Check a model's options. `positive` is left to the setup, as not every model takes it."""
    own = {name: value for name, value in options.items() if name != "positive"}
    return Candidate(formula, specs.spec_for(formula, model, own))


def named_candidates(
    formula: str, models: object, reserved: str | None = None
) -> dict[str, Candidate]:
    """Read a `ModelChoice`, or a list or dict of them, refusing the name `reserved`."""
    if isinstance(models, str | Spec) or hasattr(models, "get_params"):
        models = [models]
    if not isinstance(models, Iterable):
        raise BetahatError(
            f"models must be a list of names, specs or formulas, not {quoted(models)}."
        )
    entries = models.items() if isinstance(models, Mapping) else ((None, x) for x in models)
    named: dict[str, Candidate] = {}
    for key, entry in at_most(limits.CANDIDATES, "models", entries):
        if isinstance(entry, tuple) and len(entry) == 2:
            candidate = candidate_of(entry[0], entry[1], {})
            name = f"{candidate.spec!r}: {candidate.formula}"
        elif isinstance(entry, str) and "~" in entry:
            candidate, name = candidate_of(entry, "auto", {}), entry
        else:
            candidate = candidate_of(formula, entry, {})
            name = repr(candidate.spec)
        name = name if key is None else str(key)
        if name in named or name == reserved:
            raise BetahatError(f"The name {name!r} is taken. List each model once, or use a dict.")
        named[name] = candidate
    if not named:
        raise BetahatError("models is empty. Name some, or leave it out for those that suit.")
    return named


def in_braces(formula: object, name: str) -> bool:
    """Whether a formula has a place for the setting, as "y ~ poly(x, {degree})" has."""
    return isinstance(formula, str) and f"{{{name}}}" in formula


def with_setting(formula: str, name: str, value: object) -> tuple[str, dict[str, Any]]:
    """Return the formula and the options that give a setting one value."""
    if in_braces(formula, name):
        return formula.replace(f"{{{name}}}", str(value)), {}
    return formula, {name: value}


def varied_setting(settings: Mapping[str, Any]) -> tuple[str, tuple[Any, ...]]:
    """Return the one setting that has a list of values, and those values."""
    lists = [name for name, value in settings.items() if _is_list(value)]
    if len(lists) != 1:
        raise BetahatError(
            "Give one setting a list of values, such as k=[1, 5, 25], shrinkage=[0, 0.5, 1], or "
            "degree=[1, 2, 3] with 'y ~ poly(x, {degree})'."
        )
    return lists[0], distinct_values(lists[0], settings[lists[0]])


def distinct_values(name: str, given: Any) -> tuple[Any, ...]:
    """Check a list of single values, and return the distinct ones as plain Python values."""
    values = list(islice(given, limits.CANDIDATES + 1)) if _is_list(given) else []
    if not 0 < len(values) <= limits.CANDIDATES or not all(map(np.isscalar, values)):
        raise BetahatError(f"{name} must be a list of 1 to {limits.CANDIDATES:,} single values.")
    return tuple(dict.fromkeys(map(as_python, values)))


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | Mapping)
