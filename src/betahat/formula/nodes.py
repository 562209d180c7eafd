"""Expression trees, and how they are written."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from betahat.formula.syntax import INFIX, PREFIX, is_plain_name
from betahat.levels import label_text

TRUTHS = {"TRUE": "TRUE", "True": "TRUE", "FALSE": "FALSE", "False": "FALSE"}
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

    value: float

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
    # Parses back to this tree, so it stands in for the tree in comparisons and hashes.
    source: str = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "source", _write(self))

    def __reduce__(self) -> tuple[object, ...]:
        # Pickling a deep tree node by node would overflow the stack.
        return _rebuild, ([_flatten(part) for part in walk(self)],)

    @property
    def text(self) -> str:
        """The form used in the names of terms."""
        return self.source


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
    return tuple(dict.fromkeys(part.name for part in walk(expr) if isinstance(part, Name)))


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


def _bracket(expr: Expr, above: int) -> str:
    """Write an operand, in brackets unless it binds more tightly than `above`."""
    level = _TIGHTEST
    if isinstance(expr, Call):
        level = PREFIX.get(expr.function, level) if len(expr.args) == 1 else level
        level = INFIX.get(expr.function, level) if len(expr.args) > 1 else level
    return expr.source if level > above else f"({expr.source})"


def _write(call: Call) -> str:
    function, args = call.function, call.args
    if function in TRUTHS:
        return function
    if function in PREFIX and len(args) == 1:
        return function + _bracket(args[0], PREFIX[function] - 1)
    if function not in INFIX:
        options = [f"{name} = {value.source}" for name, value in call.options]
        return f"{function}({', '.join([*(arg.source for arg in args), *options])})"
    level = INFIX[function]
    if function == "/":
        return "1/" + _bracket(args[0], level)
    if function == "^":
        return f"{_bracket(args[0], level)}^{_bracket(args[1], PREFIX['-'] - 1)}"
    pieces = [_bracket(args[0], level)]
    for arg in args[1:]:
        if isinstance(arg, Call) and (function, arg.function) in (("+", "-"), ("*", "/")):
            pieces += [" - " if function == "+" else "/", _bracket(arg.args[0], level)]
        else:
            pieces += [f" {function} ", _bracket(arg, level)]
    return "".join(pieces)
