"""The options of a penalised fit, checked."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Annotated, Any, TypeAlias, TypedDict

from betahat.base import limits
from betahat.base.errors import BetahatError, quoted, require_choice, require_flag, require_share
from betahat.base.keywords import as_list
from betahat.base.levels import Label
from betahat.base.options import DataOptions, Option
from betahat.families.families import FAMILIES
from betahat.resampling.seeds import Rng
from betahat.resampling.splitting import Splitting

Penalties: TypeAlias = float | Sequence[float] | None
Names: TypeAlias = str | Sequence[str] | None

MIXES = {"ridge": 0.0, "lasso": 1.0}
_RULES = ("min", "1se")


@dataclass(frozen=True)
class Plan:
    """A model's name, then the keywords of `elastic_net` that do not say how rows are taken."""

    name: str
    mix: float = 0.5
    penalty: Penalties = None
    rule: str = "min"
    family: str = "auto"
    link: str | None = None
    power: float | None = None
    standardize: bool | None = None
    unpenalized: Names = None
    folds: int | str = 10
    groups: str | None = None
    time: str | None = None
    rng: Rng = 0
    positive: Label | None = None

    def __post_init__(self) -> None:
        require_share("mix", self.mix, ends=True)
        require_choice("rule", self.rule, _RULES)
        require_choice("family", self.family, ["auto", *FAMILIES, "multinomial"])
        if self.standardize is not None:
            require_flag("standardize", self.standardize)
        # Either may be an iterator, which can be read only once.
        object.__setattr__(self, "penalty", _penalties(self.penalty))
        object.__setattr__(self, "unpenalized", _terms(self.unpenalized))

    @property
    def penalties(self) -> list[float] | None:
        """The distinct penalties, from the largest down; None for a path."""
        return None if self.penalty is None else as_list(self.penalty)

    @property
    def splitting(self) -> Splitting:
        """How rows are split to choose among penalties."""
        return Splitting(self.folds, 1, self.groups, self.time, self.rng)

    def options(self) -> dict[str, Any]:
        """Return the keywords that fit the same model again, in a form that can be saved."""
        implied = ("name", "mix") if self.name in MIXES else ("name",)
        options = {x.name: getattr(self, x.name) for x in fields(self) if x.name not in implied}
        return options if isinstance(self.rng, Integral) else options | {"rng": None}


class _PlanOptions(TypedDict, total=False):
    penalty: Annotated[
        Penalties,
        Option(
            "One penalty, or several to choose from by cross-validation. By default a path of 100 "
            "is tried, and extended if the best is at its end."
        ),
    ]
    rule: Annotated[
        str,
        Option(
            "Keep the penalty of least error, or the largest within a standard error of that.",
            Plan.rule,
            choices=_RULES,
        ),
    ]
    family: Annotated[
        str,
        Option(
            'Any of `glm`\'s, or "multinomial". "auto" is "binomial" for two values, "multinomial" '
            'for other text, "poisson" for counts with ``offset(log(...))`` and otherwise '
            '"gaussian".',
            Plan.family,
        ),
    ]
    link: Annotated[str | None, Option("As in `glm`.")]
    power: Annotated[float | None, Option("As in `glm`.")]
    standardize: Annotated[
        bool | None,
        Option(
            "True scales each column to a standard deviation of one, and False keeps its units. "
            "The default is as True, but shrinks the rare columns of a matrix of mostly zeros more."
        ),
    ]
    unpenalized: Annotated[Names, Option("Terms that, like the intercept, have no penalty.")]
    folds: Annotated[
        int | str, Option("The folds that choose the penalty, as in `cross_validate`.", Plan.folds)
    ]
    groups: Annotated[str | None, Option("A column of groups, each kept in one fold.")]
    time: Annotated[str | None, Option("A column of times. Folds then predict only later rows.")]
    rng: Annotated[Rng, Option("Seeds the folds.", Plan.rng)]
    positive: Annotated[Label | None, Option("Of two classes, the one that is modelled.")]


class PenaltyOptions(_PlanOptions, DataOptions, total=False):
    """The keywords of `ridge`, `lasso` and `elastic_net`."""


def _penalties(given: Penalties) -> Penalties:
    if given is None:
        return None
    values = as_list(given, "penalty", limits.PENALTIES)
    for value in values or [values]:
        if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) < 1e100:
            raise BetahatError(
                f"penalty must be a finite number that is not negative, or a list of them, not "
                f"{quoted(value)}. Leave it out to choose one by cross-validation."
            )
    distinct = sorted(set(map(float, values)), reverse=True)
    return distinct if len(distinct) > 1 else distinct[0]


def _terms(given: Names) -> list[str] | None:
    terms = [] if given is None else as_list(given, "unpenalized")
    if not all(isinstance(term, str) for term in terms):
        raise BetahatError(f"unpenalized must name terms of the formula, not {quoted(terms)}.")
    return terms or None
