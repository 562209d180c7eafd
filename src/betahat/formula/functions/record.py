"""The record that describes a formula function, and a call matched to it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

from betahat.base.arrays import Bools, Floats
from betahat.base.errors import FormulaError
from betahat.base.levels import Label, are_labelled
from betahat.engine.quantiles import Learner, Values
from betahat.formula.nodes import Call, Expr
from betahat.sources.batch import Column, Field

_Learned = TypeVar("_Learned")

# When a function's value is missing:
#   "spreads"  exactly where an operand is
#   "adds"     there, and for some other values, as outside the breaks of cut()
#   "decides"  only where an operand is, but not in all such rows, as with TRUE | NA
#   "never"    nowhere, as with is.na()
Missing: TypeAlias = Literal["spreads", "adds", "decides", "never"]


class Parameter(NamedTuple):
    """A constant argument: a description of its valid values, and a test for them."""

    wanted: str
    accepts: Callable[[Any], bool]
    default: Any = None
    skippable: bool = False  # a positional argument that it rejects goes to the next parameter


class ColumnSpace(NamedTuple):
    """The space that a variable's columns span, in a form that does not depend on the spelling."""

    parts: list[Hashable]  # (x, k) stands for the kth power of x
    shifted: bool  # the parts are spanned only together with an intercept


class InverseStep(NamedTuple):
    """One step of an inverse transform: the operand is curve(rate * z) + shift, for the value z."""

    curve: Literal["line", "exp", "square"]
    rate: float = 1.0
    shift: float = 0.0


class Learning(NamedTuple, Generic[_Learned]):
    """How a function learns from its first operand, as poly() and scale() do.

    The result is an array or a named tuple of numbers. It is stored as one flat array, from which
    `restore` rebuilds it.
    """

    # None if it only `remembers` the operand's levels, which are found as a factor's are.
    learn: Callable[["Bound", Values], Learner[_Learned]] | None
    restore: Callable[[Floats], _Learned]
    needed: Callable[["Bound"], bool] = lambda call: True


@dataclass(frozen=True, eq=False)
class Bound:
    """A call with its arguments matched to its function's parameters."""

    expr: Call
    function: "Function"
    operands: tuple[Expr, ...]  # the arguments that have a value in each row
    settings: Mapping[str, Any]  # the others, with defaults filled in
    learned: Any = None

    @property
    def text(self) -> str:
        """The call as it is named in terms and messages."""
        return self.expr.text

    @property
    def missing(self) -> Missing:
        """The rule for missing values."""
        rule = self.function.missing
        return rule(self) if callable(rule) else rule

    @property
    def summaries(self) -> list[Call]:
        """The calls among the settings, such as median(x), that must be learned first."""
        return [
            x for value in self.settings.values() for x in as_tuple(value) if isinstance(x, Call)
        ]

    @property
    def learning(self) -> Learning[Any] | None:
        """What must be learned before the call can be computed, if anything."""
        learning = self.function.learning
        return learning if learning and learning.needed(self) else None


def number(call: Bound, *fields: Field) -> Field:
    """Give the type of a function from numbers to numbers."""
    for operand, own in zip(call.operands, fields, strict=True):
        if own.kind == "text" and are_labelled(own.declared):
            raise FormulaError(
                f"{call.text} needs numbers, but {operand.text} holds labelled codes. "
                f"For the codes themselves, write as.numeric({operand.source})."
            )
        if own.kind == "text":
            raise FormulaError(
                f"{call.text} needs numbers, but {operand.text} holds text or categories. "
                f'Use it as a term by itself, or compare it: I({operand.source} == "label").'
            )
    width = next((own.width for own in fields if own.width is not None), None)
    return Field("number", single=any(own.single for own in fields), width=width)


@dataclass(frozen=True, eq=False)
class Function:
    """A function or operator of the formula language."""

    # Takes the call and each operand's value. Rows lie along the last axis, and a constant has one.
    compute: Callable[..., Column]
    # Takes the call and each operand's field. Gives the type and width of the result, or refuses.
    result: Callable[..., Field] = number

    # Its arguments, in R's order: operands, then parameters.
    operands: tuple[str, ...] = ("x",)
    optional: int = 0  # how many of the last operands may be left out
    variadic: bool = False  # it takes any number of operands
    parameters: Mapping[str, Parameter] = field(default_factory=dict)
    problem: Callable[[Bound], str | None] = lambda call: None  # checks the arguments jointly
    inverse: str | None = None  # the operator that marks an operand as subtracted, or a divisor
    matrices: bool = False  # an operand may have several columns

    learning: Learning[Any] | None = None
    # What it stores from its first operand's field when fitted. Later calls see it as `learned`.
    remembers: Callable[[Field], tuple[float, ...]] | None = None
    summary: bool = False  # its value is the number that it learns, as for mean()
    missing: Missing | Callable[[Bound], Missing] = "spreads"
    sees_gaps: bool = False  # it sees missing values as they were before any imputation
    # Given the first operand, marks the rows in which each other one is used, as for ifelse(). In
    # the other rows they may be undefined.
    uses: Callable[[Column], Sequence[Bools]] | None = None

    # It compares its operands, so those computed from float32 columns are given as float32.
    compares: bool = False
    # Takes the call and each operand's field, and raises if it makes no sense to fit. It is not
    # applied to new rows, which may hold a numeric level as text.
    check_fit: Callable[..., None] | None = None

    # Inverts it, for a transformed response. Takes the call and the values of its constant
    # operands, with None for the one that varies.
    invert: Callable[[Bound, Sequence[float | None]], InverseStep | None] | None = None

    # For factors.
    as_labels: bool = False  # its operands serve only as labels
    wraps: Callable[[Bound], bool] = lambda call: False  # it leaves values as they are, as I() does
    # Orders the levels, from the call, the labels that occur and the levels of crossed operands.
    order: Callable[[Bound, list[Label], list[list[Label]]], list[Label]] | None = None
    crosses: bool = False  # its levels are combinations of its operands' levels

    # For nesting and marginal effects.
    span: Callable[[Bound, int], ColumnSpace] | None = None  # from the call and its width
    condition: bool = False  # it is true or false, and a small step in a number may flip it
    jumps: bool = False  # it is a number that moves in steps, as floor() does
    steep: bool = False  # its slope may grow without bound near zero


FLAG = Parameter("TRUE or FALSE", lambda value: isinstance(value, bool), False)


def whole(least: int, most: int, default: int | None = None) -> Parameter:
    """Describe a parameter that is a whole number."""
    return Parameter(
        f"a whole number from {least:,} to {most:,}",
        lambda value: isinstance(value, float) and value.is_integer() and least <= value <= most,
        default,
    )


def as_tuple(setting: Any) -> tuple[Any, ...]:
    """Treat a single value as a list of one, as R does."""
    return setting if isinstance(setting, tuple) else (setting,)
