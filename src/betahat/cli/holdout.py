"""The rows that `--test` holds out."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from betahat.assess.split import split
from betahat.base.errors import BetahatError
from betahat.design.unseen import Unseen, stands_in
from betahat.models.registry import option_names
from betahat.models.specs import named_model
from betahat.results.fit import Fit
from betahat.sources import Source

_SPLIT_OPTIONS = ("time", "groups", "rng")


def hold_out(
    source: Source, test: float | None, options: Mapping[str, Any]
) -> tuple[Source, Source | None]:
    """Return the training rows and any test rows, split as the flags in `options` say."""
    if test is None:
        return source, None
    return split(
        source, test, **{name: options[name] for name in _SPLIT_OPTIONS if name in options}
    )


def for_new_levels(fit: Fit) -> Unseen:
    """Judge a test row with a new level as `predict` would score it, or else leave it out."""
    return None if stands_in(fit._model.design) else "missing"


def require_one_fit(options: Mapping[str, Any]) -> None:
    """Refuse the options of `fit` that would give `--test` several fits to judge."""
    if options.get("by") or np.size(options.get("tau", ())) > 1:
        raise BetahatError(
            "--test judges one fit, but --by or several --tau give more. Fit one group with "
            "--where, or one quantile."
        )


def without_split_options(formula: str, model: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the options that only `--test` has a use for. A model that tunes itself keeps them."""
    others = {name: x for name, x in options.items() if name not in _SPLIT_OPTIONS}
    model = named_model(formula, model, others)
    taken = () if model == "auto" else option_names(model)
    return others | {name: x for name, x in options.items() if name in taken}
