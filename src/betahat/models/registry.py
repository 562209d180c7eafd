"""The models by name, and what the other layers know of each."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import betahat
from betahat.base.arrays import Floats
from betahat.base.errors import require_choice
from betahat.design import Block
from betahat.families.family import Family
from betahat.resampling.interfaces import FoldSolver, SubsetScoring, SubsetSearch, Tuning
from betahat.results.fit import Fit
from betahat.results.model import Model

# "either" is numbers if the response holds more than two of them, and otherwise classes.
Response: TypeAlias = Literal["numbers", "classes", "either"]

# Each is a public function, whose module calls `register`.
MODELS = (
    *("ols", "robust", "glm", "poisson", "logit", "multinomial", "ordinal", "mixed", "gam"),
    "quantile",
    *("ridge", "lasso", "elastic_net", "lda", "qda", "naive_bayes", "knn", "knn_regression"),
    "iv",
)
ESTIMATOR = "sklearn"  # any scikit-learn estimator, which is not one of `MODELS`
_LONGEST_NAME = 60  # of such an estimator


@dataclass(frozen=True)
class Entry:
    """What the other layers know of a kind of model."""

    function: Callable[..., Fit]  # the public one
    fit_rows: Callable[..., Model]  # takes prepared rows, then the options that name no column
    response: Response | Callable[[Mapping[str, Any]], Response]  # which may depend on the options
    family: Callable[[Mapping[str, Any]], Family] | None = None  # where the options choose one
    tau: Callable[[Mapping[str, Any]], float] | None = None  # the quantile, if it predicts one
    holds_rows: bool = False  # as `Model.holds_rows`
    is_penalized: bool = False  # so it takes far more columns, and gives no standard errors
    tuning: Tuning | None = None
    # Shortcuts, without which the model is refitted for each fold or row:
    solve_folds: FoldSolver | None = None
    leave_one_out: Callable[[Any, Block], Floats] | None = None  # errors, from the fit to all rows
    score_subsets: SubsetScoring | None = None  # without this or a link, `select` refuses the model
    best_subsets: SubsetSearch | None = None  # without this, it refuses an exhaustive search


_ENTRIES: dict[str, Entry] = {}


def register(*entries: Entry) -> None:
    """Make models known by the names of their functions."""
    _ENTRIES.update({own.function.__name__: own for own in entries})


def entry(name: str) -> Entry:
    """Look up the model called `name`."""
    if name not in _ENTRIES:
        require_choice("model", name, MODELS)
        getattr(betahat, name)  # loads it only now: loading them all would slow every command
    return _ENTRIES[name]


def option_names(name: str) -> list[str]:
    """List the keywords that a model takes."""
    return list(inspect.signature(entry(name).function).parameters)[2:]


def whose_option(name: str) -> str:
    """Say which models take an option, if any do."""
    owners = ", ".join(model for model in MODELS if name in option_names(model))
    return f" {name}= is for {owners}." if owners else ""


def estimator_name(estimator: Any) -> str:
    """Name an estimator on one short line, and a pipeline by its steps."""
    if steps := getattr(estimator, "steps", None):
        return " + ".join(estimator_name(step) for _, step in steps)
    text = repr(estimator).removesuffix("()")
    return text if len(text) <= _LONGEST_NAME and "\n" not in text else type(estimator).__name__
