"""Flags that several commands share, each named after the Python keyword it sets."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, get_args, is_typeddict

from typer import Argument, Option

import betahat as bh
from betahat.base.options import declared
from betahat.cli.values import read_numbers, read_order, read_priors

if TYPE_CHECKING:
    from betahat.sources import Source

FormulaArgument: TypeAlias = Annotated[
    str, Argument(metavar="FORMULA", help='As in R, in quotes: "y ~ x + log(z)".')
]
DataArgument: TypeAlias = Annotated[
    str,
    Argument(
        metavar="DATA",
        help="A CSV, TSV, JSON, Parquet, Arrow, xlsx, Stata, SPSS or SAS file, a folder or quoted "
        "glob of them, example:NAME, or - for standard input.",
    ),
]
ModelArgument: TypeAlias = Annotated[
    str, Argument(metavar="MODEL", help="A file written by --save.")
]
ExponentiateFlag: TypeAlias = Annotated[
    bool, Option("--exponentiate", help="Give odds, rate or risk ratios, as the link allows.")
]
JsonFlag: TypeAlias = Annotated[bool, Option("--json", help="Print one strict JSON object.")]
ReportFlag: TypeAlias = Annotated[
    str | None, Option(metavar="FILE", help="Write a self-contained HTML page.")
]
PositiveFlag: TypeAlias = Annotated[
    str | None, Option(metavar="LABEL", help="The class that counts as the event.")
]
ScaleFlag: TypeAlias = Annotated[
    str | None,
    Option(metavar="response|original", help="original judges a fit to log(y) by y itself."),
]
TestFlag: TypeAlias = Annotated[
    float | None,
    Option(
        metavar="SHARE", help="Hold out rows to judge on: with --time the latest, else at random."
    ),
]
ThresholdFlag: TypeAlias = Annotated[
    float | None,
    Option(metavar="P", help="With two classes, predict the positive one above this probability."),
]
UnseenFlag: TypeAlias = Annotated[
    str | None,
    Option(
        metavar="error|missing",
        help="What a level that is new to the model gives. By default an error, unless it was "
        "fitted with --impute, --lump or a penalty. A new group of a random term is predicted, "
        "except under error.",
    ),
]


def _flag(metavar: str, meaning: str, *names: str) -> Any:
    return Option(*names, metavar=metavar, help=meaning)


@dataclass(frozen=True)
class FileFlags:
    """The options of `bh.source`."""

    where: Annotated[str | None, _flag("CONDITION", 'Use only rows such as "year < 2005".')] = None
    separator: Annotated[str | None, _flag("CHAR", "Between cells: a character, tab or space.")] = (
        None
    )
    decimal: Annotated[str | None, _flag(".|,", "The decimal mark.")] = None
    encoding: Annotated[str | None, _flag("NAME", "If not UTF-8, UTF-16 or Windows-1252.")] = None
    sheet: Annotated[str | None, _flag("NAME", "A workbook's sheet, or its number from 1.")] = None
    dates: Annotated[str | None, _flag("dmy|mdy", "How to read 01/02/2024.")] = None
    header: Annotated[int | None, _flag("LINE", "The line of names; 0 if there is none.")] = None
    skip: Annotated[int | None, _flag("LINES", "How many lines below it are not rows.")] = None
    footer: Annotated[int | None, _flag("LINES", "How many last lines are not rows.")] = None
    text: Annotated[list[str] | None, _flag("COLUMN", "Read as categories. Repeatable.")] = None
    missing: Annotated[list[str] | None, _flag("TEXT", "Means missing. Repeatable.")] = None

    def source(self, data: str) -> "Source":
        """Read data as these flags say."""
        return bh.source(data, **given(self))


@dataclass(frozen=True)
class FamilyFlags:
    """How the response is modelled and the slopes penalised, which can settle the model itself."""

    family: Annotated[
        str | None,
        _flag(
            "NAME",
            "glm, ridge, lasso, elastic_net: gaussian, binomial, quasibinomial, poisson, "
            "quasipoisson, negative_binomial, gamma, inverse_gaussian or tweedie; under a "
            "penalty, multinomial too. mixed and gam take some. Alone, it implies glm.",
        ),
    ] = None
    link: Annotated[
        str | None,
        _flag(
            "NAME",
            "glm, poisson, ordinal, mixed, gam: identity, log, inverse, sqrt, logit, probit or "
            "cloglog.",
        ),
    ] = None
    power: Annotated[float | None, _flag("P", "glm, gam: the tweedie family's power.")] = None
    order: Annotated[
        str | None, _flag("A,B,C", "ordinal: the classes, lowest first. Implies ordinal.")
    ] = None
    penalty: Annotated[
        str | None,
        _flag("X[,X...]", "ridge, lasso, elastic_net: one, or several to choose from."),
    ] = None
    mix: Annotated[
        float | None, _flag("SHARE", "elastic_net: 0 is ridge and 1 lasso. Implies elastic_net.")
    ] = None
    rule: Annotated[
        str | None, _flag("min|1se", "The penalty of least error, or the largest within 1 SE.")
    ] = None
    unpenalized: Annotated[
        list[str] | None, _flag("TERM", "A term that is free of the penalty. Repeatable.")
    ] = None

    def options(self) -> dict[str, Any]:
        """Return the keywords that were given."""
        options = given(self)
        if self.order is not None:
            options["order"] = read_order(self.order)
        if self.penalty is not None:
            usage = "--penalty takes a number, or several to choose from, as '1,0.1,0.01'"
            options["penalty"] = read_numbers(self.penalty, float, usage)
        return options


@dataclass(frozen=True)
class ModelFlags:
    """The options of particular models. Those left out keep the model's own defaults."""

    positive: PositiveFlag = None
    firth: Annotated[bool | None, Option("--firth", help="logit: use Firth's penalty.")] = None
    method: Annotated[str | None, _flag("NAME", "mixed: REML or ML.")] = None
    solver: Annotated[str | None, _flag("NAME", "logit: newton or gradient.")] = None
    step_size: Annotated[float | None, _flag("SIZE", "logit: plain gradient descent.")] = None
    baseline: Annotated[str | None, _flag("LABEL", "multinomial: the reference class.")] = None
    psi: Annotated[str | None, _flag("NAME", "robust: huber or bisquare.")] = None
    tau: Annotated[str | None, _flag("P[,P...]", "quantile: one, or several; 0.5.")] = None
    priors: Annotated[str | None, _flag("A=P,B=P", "lda, qda, naive_bayes: class shares.")] = None
    shrinkage: Annotated[float | None, _flag("SHARE", "lda, qda: towards the diagonal.")] = None
    k: Annotated[
        str | None,
        _flag(
            "N[,N...]|auto",
            "knn, knn_regression: neighbours, or several to choose from.",
            "--k",
            "-k",
        ),
    ] = None
    standardize: Annotated[bool | None, Option(help="knn and penalties: scale numbers.")] = None
    folds: Annotated[str | None, _flag("N|COLUMN", "The folds that choose a penalty or k; 10.")] = (
        None
    )
    groups: Annotated[str | None, _flag("COLUMN", "Keep each group in one of them.")] = None
    time: Annotated[str | None, _flag("COLUMN", "Have them, and --test, predict later rows.")] = (
        None
    )
    rng: Annotated[int | None, _flag("N", "Seeds them; 0.", "--seed", "--rng")] = None

    def options(self) -> dict[str, Any]:
        """Return the keywords that were given."""
        options = _with_folds(given(self))
        if self.tau is not None:
            usage = "--tau takes a number, or several, as '0.1,0.5,0.9'"
            options["tau"] = read_numbers(self.tau, float, usage)
        if self.k is not None and self.k != "auto":
            usage = "--k takes a whole number, several to choose from, as '1,5,25', or auto"
            options["k"] = read_numbers(self.k, int, usage)
        if self.priors is not None:
            options["priors"] = read_priors(self.priors)
        return options


@dataclass(frozen=True)
class StudyFlags:
    """The options of `bh.compare` that are not given to every model."""

    folds: Annotated[str | None, _flag("N|loo|COLUMN", "How to split the rows; 10 folds.")] = None
    rng: Annotated[int | None, _flag("N", "Seeds the folds; 0.", "--seed", "--rng")] = None
    repeats: Annotated[int | None, _flag("N", "How many times to deal the folds.")] = None
    groups: Annotated[str | None, _flag("COLUMN", "Keep each group in one fold.")] = None
    time: Annotated[str | None, _flag("COLUMN", "Predict only later rows.")] = None
    by: Annotated[str | None, _flag("METRIC", "What ranks the models.")] = None
    positive: PositiveFlag = None

    def options(self) -> dict[str, Any]:
        """Return the keywords that were given."""
        return _with_folds(given(self))


@dataclass(frozen=True)
class AimFlags:
    """What a threshold is chosen for."""

    cost_fp: Annotated[float | None, _flag("COST", "Of a false positive.")] = None
    cost_fn: Annotated[float | None, _flag("COST", "Of a false negative.")] = None
    sensitivity: Annotated[float | None, _flag("SHARE", "Or the sensitivity to reach.")] = None


def given(flags: object) -> dict[str, Any]:
    """Return the flags of a group that the user set."""
    return {name: value for name, value in vars(flags).items() if value is not None}


def _with_folds(options: dict[str, Any]) -> dict[str, Any]:
    """Read `--folds` as a number if it is one, and not as a column's name."""
    if options.get("folds", "").isdecimal():
        options["folds"] = int(options["folds"])
    return options


def _declared_flags(record: type) -> Iterator[inspect.Parameter]:
    """Make a flag of each option in a record of `base/options.py`."""
    for name, (kind, option) in declared(record).items():
        metavar = "COLUMN" if option.column else "|".join(option.choices) or "N"
        flag: Any = Annotated[kind | None, _flag(metavar, option.doc)]
        if kind is bool:
            flag = Annotated[bool | None, Option("--" + name.replace("_", "-"), help=option.doc)]
        elif Sequence[str] in get_args(kind):
            flag = Annotated[list[str] | None, _flag(metavar, f"{option.doc} Repeatable.")]
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=flag)


def grouped(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each record among the parameters as flags, and pass them as one."""
    groups: dict[str, Any] = {}
    parameters: list[inspect.Parameter] = []
    for name, parameter in inspect.signature(command).parameters.items():
        if is_typeddict(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += _declared_flags(parameter.annotation)
        elif isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            parameters += inspect.signature(parameter.annotation).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def flat(**values: Any) -> None:
        for name, group in groups.items():
            own = {field: values.pop(field) for field in group.__annotations__}
            values[name] = group(**{field: x for field, x in own.items() if x is not None})
        command(**values)

    keywords = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    flat.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    flat.__annotations__ = {each.name: each.annotation for each in parameters}
    return flat
