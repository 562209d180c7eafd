"""The options that models share, each declared once.

A public function takes a set of them as `**options: Unpack[...]`, which type checkers read.
`takes_options` writes them into its signature and docstring, and the command line makes its flags
from them. Nothing heavy is imported here, so that `--help` is quick.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, TypedDict, TypeVar, get_args, get_type_hints

from betahat.base import limits
from betahat.base.errors import (
    BetahatError,
    quoted,
    require_choice,
    require_column_name,
    require_count,
    require_flag,
)

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Option:
    """What is declared of a keyword, beside its name and type."""

    doc: str
    default: Any = None
    choices: tuple[str, ...] = ()
    check: Callable[[str, Any], None] | None = None  # given the name and a value, may refuse it
    # If it names a column: an amount weighs rows, so zero leaves one out; labels group them.
    column: Literal["amount", "labels"] | None = None
    changes_estimates: bool = True  # if not, refits leave it out and shortcuts ignore it


def _require_clusters(option: str, cluster: object) -> None:
    names = cluster if isinstance(cluster, list | tuple) else [cluster]
    for name in names:
        require_column_name(option, name)
    if not 0 < len(names) == len(set(names)) <= limits.CLUSTER_COLUMNS:
        raise BetahatError(
            f"{option}= takes the name of a column, or a list of up to "
            f"{limits.CLUSTER_COLUMNS} different names."
        )


def _require_keys(option: str, by: object) -> None:
    names = by if isinstance(by, list | tuple) else [by]
    if not 0 < len(names) == len({name for name in names if isinstance(name, str)}):
        raise BetahatError(f"{option}= takes the name of a column, or a list of different names.")


class _Precisions(TypedDict, total=False):
    weights: Annotated[
        str | None,
        Option(
            "A column of precisions. For classes, or counts that are all 0 or 1, they are sampling "
            "weights, whose scale does not matter.",
            column="amount",
        ),
    ]


class _Weights(_Precisions, total=False):
    sampling_weights: Annotated[
        str | None,
        Option(
            "A column of a survey's weights: how many each row stands for. Standard errors then "
            "follow the design, as svyglm's do.",
            column="amount",
        ),
    ]


class _Counts(TypedDict, total=False):
    counts: Annotated[
        str | None, Option("A column saying how many times each row occurred.", column="amount")
    ]


class _Trials(TypedDict, total=False):
    trials: Annotated[
        str | None,
        Option(
            "For a binomial model, a column of numbers of trials. The response counts successes.",
            column="amount",
        ),
    ]


class EncodingOptions(TypedDict, total=False):
    """How untidy predictors become columns. Every model takes these."""

    impute: Annotated[
        bool,
        Option(
            "Fill gaps in the predictors, here and in new rows: a number with the training median, "
            "beside an indicator if it had gaps, and a label with the level (missing).",
            default=False,
            check=require_flag,
        ),
    ]
    lump: Annotated[
        int | None,
        Option(
            "Pool the levels with fewer rows than this as (other), which also takes unseen levels.",
            check=require_count,
        ),
    ]


class ErrorOptions(TypedDict, total=False):
    """How standard errors are estimated."""

    vcov: Annotated[
        str,
        Option(
            "The HC kinds of standard error allow for unequal or misspecified variances, and HAC "
            "for serial correlation too.",
            default="classical",
            choices=("classical", "HC0", "HC1", "HC2", "HC3", "HAC"),
            changes_estimates=False,
        ),
    ]
    lags: Annotated[
        int | None,
        Option(
            "For HAC, how many rows apart errors may be correlated. By default the data decides.",
            check=partial(require_count, least=0),
            changes_estimates=False,
        ),
    ]
    cluster: Annotated[
        str | Sequence[str] | None,
        Option(
            "One or more columns of groups, within which responses may be dependent. With HC3, the "
            "errors are the cluster jackknife's.",
            check=_require_clusters,
            column="labels",
            changes_estimates=False,
        ),
    ]
    strata: Annotated[
        str | None,
        Option(
            "A column of a survey's strata, within which the clusters, or else the rows, were "
            "sampled.",
            column="labels",
            changes_estimates=False,
        ),
    ]


class CountedOptions(_Counts, EncodingOptions, total=False):
    """The options of a model that takes no weights."""


class WeightedOptions(_Weights, CountedOptions, total=False):
    """The options of a model that takes weights, and gives no standard errors."""


class UnsampledOptions(_Trials, _Precisions, CountedOptions, total=False):
    """The options of a model whose likelihood cannot take a survey's weights."""


class DataOptions(_Trials, WeightedOptions, total=False):
    """All the options that say how rows are taken."""


class RegressionOptions(WeightedOptions, ErrorOptions, total=False):
    """The options of a model with standard errors."""


class GroupedOptions(RegressionOptions, total=False):
    """The options of a model that can also be fitted to each group of rows."""

    by: Annotated[
        str | Sequence[str] | None,
        Option(
            "One or more columns of groups, each of which gets a fit of its own. For ols, glm, "
            "poisson and logit.",
            check=_require_keys,
            column="labels",
        ),
    ]


class AllOptions(DataOptions, GroupedOptions, total=False):
    """Every shared option, as the binomial models take."""


def declared(record: type) -> dict[str, tuple[Any, Option]]:
    """Return the type and the declaration of each option in a record."""
    hints = get_type_hints(record, include_extras=True)
    return {name: get_args(hint) for name, hint in hints.items()}


OPTIONS = {name: option for name, (_, option) in declared(AllOptions).items()}


def check_options(given: Mapping[str, Any]) -> None:
    """Refuse a bad value of any shared option among `given`, and options that conflict."""
    for name, value in given.items():
        if (option := OPTIONS.get(name)) and value is not option.default:
            if option.choices:
                require_choice(name, value, option.choices)
            if option.check:
                option.check(name, value)
            elif option.column:
                require_column_name(name, value)
    if given.get("sampling_weights") is not None or given.get("strata") is not None:
        _check_survey(given)
    vcov, is_clustered = given.get("vcov", "classical"), given.get("cluster") is not None
    if is_clustered and vcov == "HC2":
        raise BetahatError("Clustered errors have no HC2 form. Leave vcov out, or use HC3.")
    if is_clustered and vcov == "HAC":
        raise BetahatError(
            "HAC errors are for one series, and clustered errors already allow for any serial "
            "correlation within clusters. Leave out vcov or cluster."
        )
    if given.get("lags") is not None and vcov != "HAC":
        raise BetahatError(
            f"lags= is for vcov='HAC', not {quoted(vcov)}. Add that, or leave it out."
        )


def _check_survey(given: Mapping[str, Any]) -> None:
    if given.get("weights") is not None:
        raise BetahatError(
            "A survey's weights go in sampling_weights=, and weights= cannot be combined with "
            "that or with strata=. Leave weights= out."
        )
    if (vcov := given.get("vcov", "classical")) != "classical":
        raise BetahatError(
            "With sampling_weights= or strata=, errors follow the survey's design, which already "
            f"allows for unequal variances. Leave out vcov={quoted(vcov)}."
        )
    if isinstance(cluster := given.get("cluster"), list | tuple) and len(cluster) > 1:
        raise BetahatError(
            "A survey's design takes one column of clusters. Name the units of the first stage "
            "of sampling, whose variation includes that of later stages."
        )


def error_options(given: ErrorOptions | None) -> dict[str, Any]:
    """Return the options by which a model remembers its kind of errors. Its design has the rest."""
    vcov, lags = (given or {}).get("vcov", "classical"), (given or {}).get("lags")
    return {"vcov": vcov} if lags is None else {"vcov": vcov, "lags": int(lags)}


def takes_options(function: F) -> F:
    """Spell out a function's `**options: Unpack[...]` in its signature and its docstring.

    The docstring may describe an option itself, where it means something more particular.
    """
    signature = inspect.signature(function)
    *own, packed = signature.parameters.values()
    options = declared(*get_args(packed.annotation))
    keywords = [
        inspect.Parameter(name, packed.KEYWORD_ONLY, default=option.default, annotation=kind)
        for name, (kind, option) in options.items()
    ]
    function.__signature__ = signature.replace(parameters=[*own, *keywords])  # type: ignore[attr-defined]

    text = inspect.getdoc(function) or ""
    entries = "".join(
        _entry(name, option)
        for name, (_, option) in options.items()
        if not re.search(f"^{name} :", text, re.MULTILINE)
    )
    # The entries go at the end of Parameters, which is the first section.
    opening, *rest = re.split(r"(?=\n\n(?:Returns|Examples)\n-)", text)
    heading = "" if "\nParameters\n-" in opening else "\n\nParameters\n----------"
    function.__doc__ = "".join([opening, heading, entries, *rest])
    return function


def _entry(name: str, option: Option) -> str:
    """Describe an option as a NumPy-style docstring does."""
    choices = ", ".join(f'"{choice}"' for choice in option.choices)
    lines = textwrap.wrap(option.doc, 92)
    return "\n    ".join([f"\n{name} : {{{choices}}}" if choices else f"\n{name}", *lines])
