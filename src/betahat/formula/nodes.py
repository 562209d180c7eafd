"""Expression trees, and how they are written."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import TypeAlias

from betahat.base.levels import label_text
from betahat.formula.syntax import INFIX, PREFIX, is_plain_name

TRUTHS = {"TRUE": "TRUE", "True": "TRUE", "FALSE": "FALSE", "False": "FALSE"}
# Bare words that an option accepts, without brackets or quotes.
WORDS = ("Inf", "contr.poly", "contr.sum", "contr.treatment")
# Names that stand for a value where the data has no such column; pi() and NA() always do.
CONSTANTS = ("pi", "NA")
_UNSPACED = (":", "%%", "%/%")
_TIGHTEST = max(INFIX.values()) + 1


@dataclass(frozen=True)
class Name:
    """A column."""

    name: str

    @property
    def text(self) -> str:
        """The form used in the names of terms."""
        return self.name

    @property
    def source(self) -> str:
        """The form that parses back to this."""
        plain = is_plain_name(self.name) and self.name not in TRUTHS
        return self.name if plain else _quote(self.name, "`")


@dataclass(frozen=True)
class Number:
    """A number. It is never negative: -2 is a call of "-"."""

    value: float  # an int if it is a whole number that float64 would round

    @property
    def source(self) -> str:
        """The form that parses back to this."""
        return label_text(self.value)

    text = source


@dataclass(frozen=True)
class Text:
    """Quoted text."""

    value: str

    @property
    def source(self) -> str:
        """The form that parses back to this."""
        return _quote(self.value, '"')

    text = source


@dataclass(frozen=True)
class Call:
    """A function or operator with its arguments. TRUE and FALSE are calls with none.

    "+", "*", "&" and "|" take two or more arguments, so that a long chain stays flat. "-" and "/"
    take one, its negative and its reciprocal: `a - b` is `+(a, -(b))`, and `a/b` is `*(a, /(b))`.
    """

    function: str = field(compare=False)
    args: tuple["Expr", ...] = field(compare=False, repr=False)
    options: tuple[tuple[str, "Expr"], ...] = field(default=(), compare=False, repr=False)
    # The text that parses back to this tree. Comparisons and hashes use only this.
    source: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", _write(self, attrgetter("source")))

    def __reduce__(self) -> tuple[object, ...]:
        # Pickling a deep tree node by node would overflow the stack.
        return _rebuild, ([_flatten(part) for part in walk(self)],)

    @property
    def text(self) -> str:
        """The form used in the names of terms."""
        if self.function in CONSTANTS:
            return self.function
        if not any(f"{name}()" in self.source for name in CONSTANTS):
            return self.source
        return _write(self, lambda part: part.text if isinstance(part, Call) else part.source)


Expr: TypeAlias = Name | Number | Text | Call
_Flat: TypeAlias = Name | Number | Text | tuple[str, int, list[str]]


def walk(expr: Expr) -> Iterator[Expr]:
    """Yield an expression and all that is inside it, in the order written."""
    pending = [expr]
    while pending:
        part = pending.pop()
        yield part
        if isinstance(part, Call):
            pending.extend(reversed([*part.args, *(value for _, value in part.options)]))


def columns_of(expr: Expr) -> tuple[str, ...]:
    """List the distinct columns that an expression reads, in the order written."""
    if isinstance(expr, Name):
        return (expr.name,)
    return tuple(dict.fromkeys(part.name for part in walk(expr) if isinstance(part, Name)))


def with_constants(expr: Expr, names: Collection[str]) -> Expr:
    """Take `names` as constants and not columns, unless that would leave no column."""
    if set(columns_of(expr)) <= set(names):
        return expr
    parts = (Call(p.name, ()) if isinstance(p, Name) and p.name in names else p for p in walk(expr))
    return _rebuild(list(map(_flatten, parts)))


def _flatten(part: Expr) -> _Flat:
    if isinstance(part, Call):
        return part.function, len(part.args), [name for name, _ in part.options]
    return part


def _rebuild(parts: list[_Flat]) -> Expr:
    built: list[Expr] = []
    for part in reversed(parts):
        if isinstance(part, tuple):
            function, count, names = part
            args = tuple(built.pop() for _ in range(count))
            built.append(Call(function, args, tuple((name, built.pop()) for name in names)))
        else:
            built.append(part)
    return built[0]


def _quote(text: str, mark: str) -> str:
    return mark + text.replace("\\", "\\\\").replace(mark, "\\" + mark) + mark


def _bracket(spell: Callable[[Expr], str], expr: Expr, above: int) -> str:
    """Write an operand, in brackets unless it binds more tightly than `above`."""
    level = _TIGHTEST
    if isinstance(expr, Call):
        level = PREFIX.get(expr.function, level) if len(expr.args) == 1 else level
        level = INFIX.get(expr.function, level) if len(expr.args) > 1 else level
    return spell(expr) if level > above else f"({spell(expr)})"


def _write(call: Call, spell: Callable[[Expr], str]) -> str:
    function, args = call.function, call.args
    bracket = partial(_bracket, spell)
    if function in TRUTHS or function in WORDS:
        return function
    if function in PREFIX and len(args) == 1:
        return function + bracket(args[0], PREFIX[function] - 1)
    if function not in INFIX:
        options = [f"{name} = {spell(value)}" for name, value in call.options]
        return f"{function}({', '.join([*map(spell, args), *options])})"
    level = INFIX[function]
    if function == "/":
        return "1/" + bracket(args[0], level)
    if function == "^":
        return f"{bracket(args[0], level)}^{bracket(args[1], PREFIX['-'] - 1)}"
    pieces = [bracket(args[0], level)]
    for arg in args[1:]:
        if isinstance(arg, Call) and (function, arg.function) in (("+", "-"), ("*", "/")):
            pieces += [" - " if function == "+" else "/", bracket(arg.args[0], level)]
        else:
            pieces += [function if function in _UNSPACED else f" {function} ", bracket(arg, level)]
    return "".join(pieces)
