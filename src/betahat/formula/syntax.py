"""Tokenise a formula into a syntax tree with R's precedence. `parser` interprets the tree."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from betahat.base import limits
from betahat.base.errors import FormulaError, LimitError

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
INFIX = {
    "|": 1,
    "&": 2,
    **dict.fromkeys(COMPARISONS, 4),
    **dict.fromkeys("+-", 5),
    **dict.fromkeys("*/", 6),
    **dict.fromkeys(("%in%", "%%", "%/%"), 7),
    ":": 8,
    "^": 10,
}
PREFIX = {"!": 3, "-": 9, "+": 9}

_SPELLINGS = {"**": "^", "&&": "&", "||": "|"}
_TOKEN = re.compile(
    r"""(?P<space>\s+)
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
      | (?P<name>(?:[\w.]|[^\x00-\x7f\s])+)
      | (?P<quoted>`(?:[^`\\]|\\.)*`)
      | (?P<text>"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')
      | (?P<symbol>\*\*|&&|\|\||%in%|%%|%/%|[=!<>]=|[-+*/:^~(),=<>!&|])
      | (?P<stray>.)""",
    re.VERBOSE | re.DOTALL,
)
BACKTICKS = "A column name with spaces or symbols goes in backticks, as in `unit price`."


class Token(NamedTuple):
    """A word or symbol, and where it starts. A symbol's kind is the symbol itself."""

    kind: str
    text: str
    at: int
    formula: str

    @property
    def is_doubled(self) -> bool:
        """Whether a symbol is written twice, as || is."""
        return self.formula.startswith(2 * self.text, self.at)

    def error(self, problem: str) -> FormulaError:
        """Make an error that shows the formula around this token, with a caret under it."""
        text, at = self.formula, self.at
        start = max(0, at - 50)
        before = ("..." if start else "") + text[start:at]
        after = text[at : at + 30] + ("..." if len(text) > at + 30 else "")
        shown = "".join(letter if letter.isprintable() else " " for letter in before + after)
        return FormulaError(f"{problem}\n    {shown}\n    {' ' * len(before)}^")


class Node(NamedTuple):
    """A piece of syntax. A chain is a run of operators of one precedence, so it stays flat."""

    kind: str  # number, name, quoted, text; or call, option, prefix, chain
    token: Token
    children: tuple["Node", ...] = ()
    operators: tuple[Token, ...] = ()  # between the children of a chain
    height: int = 0
    bracketed: bool = False


def is_plain_name(name: str) -> bool:
    """Say whether a name can be written without backticks."""
    return name.replace(".", "_").isidentifier() and not re.match(r"\.[0-9]|\.$", name)


def _too_deep() -> LimitError:
    return LimitError(
        f"The formula is nested too deeply: the limit is {limits.FORMULA_BRACKETS} brackets, or "
        f"{limits.FORMULA_HEIGHT} operators and functions, inside one another. "
        "Compute the inner part as a column first."
    )


def _tokens(text: str) -> Iterator[Token]:
    depth = 0
    for match in _TOKEN.finditer(text):
        kind, word, at = str(match.lastgroup), match.group(), match.start()
        if kind == "symbol":
            kind = word = _SPELLINGS.get(word, word)
            depth += (word == "(") - (word == ")")
            if depth > limits.FORMULA_BRACKETS:
                raise _too_deep()
        elif kind in ("quoted", "text"):
            word = re.sub(r"""\\([\\`'"])""", r"\1", word[1:-1])
        token = Token(kind, word, at, text)
        if kind == "stray" and word in "`'\"":
            raise token.error(f"This {word} is never closed.")
        if kind == "stray" or (kind == "name" and word != "." and not is_plain_name(word)):
            raise token.error(f"{word[:40]!r} has no meaning in a formula. {BACKTICKS}")
        if kind != "space":
            yield token
    yield Token("end", "", len(text), text)


def _branch(kind: str, token: Token, children: list[Node], *operators: Token) -> Node:
    height = 1 + max((child.height for child in children), default=0)
    # Remainders do not stay flat: each is nested in the next.
    height += sum(operator.kind in ("%%", "%/%") for operator in operators[1:])
    if height > limits.FORMULA_HEIGHT:
        raise _too_deep()
    return Node(kind, token, tuple(children), operators, height)


class Reader:
    """Reads expressions from a text, left to right."""

    def __init__(self, text: str) -> None:
        if len(text) > limits.FORMULA_CHARACTERS:
            raise LimitError(
                f"The formula has {len(text):,} characters; the limit is "
                f"{limits.FORMULA_CHARACTERS:,}. Write '.' for all the other columns."
            )
        self._unread = list(_tokens(text))[::-1]

    @property
    def ahead(self) -> Token:
        """The next token."""
        return self._unread[-1]

    def expect(self, kind: str, problem: str) -> None:
        """Consume a token of this kind, or raise. `problem` is the message if the text ends."""
        token = self.ahead
        if token.kind == kind:
            self._unread.pop()
            return
        if token.kind in ("name", "number", "quoted", "text", "("):
            problem = f"An operator such as + is missing here. {BACKTICKS}"
        elif token.kind == "=":
            problem = "'=' cannot go here. Write ~ after the response, and == to compare."
        elif token.kind == ")":
            problem = "This bracket was never opened."
        elif token.kind != "end":
            problem = f"{token.text!r} cannot go here."
        raise token.error(problem)

    def expression(self, above: int = 0, depth: int = 0) -> Node:
        """Parse operators that bind more tightly than `above`, by precedence climbing."""
        if depth > limits.FORMULA_HEIGHT:
            raise _too_deep()
        left = self._operand(depth + 1)
        while (level := INFIX.get(self.ahead.kind, 0)) > above:
            operands, operators = [left], []
            while INFIX.get(self.ahead.kind) == level:
                operators.append(self._unread.pop())
                # Powers alone group from the right.
                operands.append(self.expression(level - (level == INFIX["^"]), depth + 1))
            left = _branch("chain", operators[0], operands, *operators)
        return left

    def _operand(self, depth: int) -> Node:
        token = self._unread.pop()
        if token.kind in PREFIX:
            return _branch("prefix", token, [self.expression(PREFIX[token.kind], depth)])
        if token.kind == "(":
            inside = self.expression(0, depth)
            self.expect(")", "A closing bracket is missing.")
            return inside._replace(bracketed=True)
        if token.kind == "name" and self.ahead.kind == "(":
            return _branch("call", token, self._arguments(depth))
        if token.kind in ("name", "number", "quoted", "text"):
            return Node(token.kind, token)
        found = "the text ends" if token.kind == "end" else f"there is {token.text!r}"
        raise token.error(f"A column or a number belongs here, but {found}.")

    def _arguments(self, depth: int) -> list[Node]:
        self._unread.pop()
        arguments: list[Node] = []
        while self.ahead.kind != ")" or arguments:
            if self.ahead.kind == "name" and self._unread[-2].kind == "=":
                name, _ = self._unread.pop(), self._unread.pop()
                arguments.append(_branch("option", name, [self.expression(0, depth)]))
            else:
                arguments.append(self.expression(0, depth))
            if self.ahead.kind != ",":
                break
            self._unread.pop()
        self.expect(")", "A closing bracket is missing.")
        return arguments
